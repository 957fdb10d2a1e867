"""A quantised graph in which some regions are the source's nodes again."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opblame.converters.onnx_nodes import reads
from opblame.converters.process.tensors import Values
from opblame.verifier.blame.matching import QDQ, Skeleton
from opblame.verifier.blame.regions import Regions
from opblame.verifier.blame.settling import settle_regions
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.fixing.editing import copy_of, needed, renamed
from opblame.verifier.graph import floats
from opblame.verifier.graph.onnx_graph import make_graph
from opblame.verifier.graph.structure import Graph, Piece
from opblame.verifier.judging.references import References
from opblame.verifier.rewrites.whole_models import empty_model
from opblame.verifier.sources.conversion import Conversion
from opblame.verifier.sources.conversions import feeds_across


def regions_of(space: Workspace, conversion: Conversion, feeds: Values) -> Regions:
    source = References(space, conversion.source, feeds, probe=False, tf32=False)
    derived = References(space, conversion.derived, feeds_across(space, conversion, feeds), probe=False, tf32=False)
    ours, theirs = (Skeleton(graph, space.folder) for graph in (conversion.source, conversion.derived))
    return settle_regions(conversion, (ours, theirs), source, derived, conversion.hints)


def can_return(regions: Regions, piece: Piece) -> bool:
    """Whether it is quantised, and has the source's layout and types at its edges."""
    edges = [name for name in (*piece.inputs, *piece.outputs) if name in regions.anchors]
    return (
        regions.is_quantised(piece)
        and bool(regions.source_nodes(piece))
        and regions.matcher.arrangements.keys().isdisjoint(edges)
        and all(name in regions.grids or regions.fed[name].dtype == regions.expected[name].dtype for name in edges)
    )


def hybrid(regions: Regions, in_floats: Collection[Piece]) -> Graph:
    """A quantiser behind a region stays for the quantised ops that read it. All others read the floats."""
    builder = _Builder(regions)
    for piece in regions.pieces:
        (builder.add_floats if piece in in_floats else builder.add_own)(piece)
    return builder.finish()


@dataclass
class _Builder:
    regions: Regions

    def __post_init__(self) -> None:
        self.source, self.derived = self.regions.conversion.source, self.regions.conversion.derived
        self.makers: dict[str, onnx.NodeProto] = {}
        """By the first tensor that each gives, in order."""
        self.weights = dict(self.derived.weights)
        self.floats: dict[str, str] = {}
        """For a tensor of the source, the one that holds it unrounded."""
        self.twins = {twin: name for name, twin in reversed(self.regions.anchors.items())}

    def add_own(self, piece: Piece) -> None:
        regions = self.regions
        unrounded = {
            name: self.floats[twin]
            for name in piece.inputs
            if (twin := regions.anchors.get(name)) in self.floats and not regions.is_quantised(piece)
            if name not in regions.matcher.arrangements
        }
        for node in piece.nodes:
            self._add(renamed(node.proto, unrounded), node.name)

    def add_floats(self, piece: Piece) -> None:
        regions = self.regions
        own = {regions.anchors[name]: name for name in piece.inputs if name in regions.anchors}
        direct = {regions.anchors[n]: n for n in piece.outputs if n not in regions.grids and not self._rounding(n)}
        for node in regions.source_nodes(piece):
            if node.outputs[0] not in self.floats:
                names = {name: self._read(name, own) for name in node.inputs}
                self.floats |= {name: direct.get(name, f"{name}:float") for name in node.outputs}
                self._add(renamed(node.proto, names | self.floats), node.name)
        for name in piece.outputs:
            value = self.floats[regions.anchors[name]]
            if name in regions.grids:
                self._add(helper.make_node(QDQ[0], [value, *self._grid(name)], [name]))
            elif pair := self._rounding(name):
                self._add(renamed(pair[0], {pair[0].input[0]: value}))
                self._add(copy_of(pair[1]))
            elif value != name:
                self._add(helper.make_node("Identity", [value], [name]))

    def finish(self) -> Graph:
        model, space = empty_model(self.derived), self.regions.space
        nodes = needed(list(self.makers.values()), self.derived.outputs)
        uses = Counter[str]()
        for node in nodes:
            uses[node.name] += 1
            node.name += f"_{uses[node.name]}" if uses[node.name] > 1 else ""
        model.graph.node.extend(nodes)
        read = {*self.derived.outputs, *(name for node in nodes for name in reads(node))}
        model.graph.initializer.extend(weight for name, weight in self.weights.items() if name in read)
        known = {entry.domain for entry in model.opset_import}
        model.opset_import.extend(entry for entry in self.source.shell.opset_import if entry.domain not in known)
        return make_graph(model, space.write_model(model.SerializeToString()))

    def _rounding(self, name: str) -> tuple[onnx.NodeProto, onnx.NodeProto] | None:
        """The quantiser and dequantiser that end in this tensor, unless it is an output."""
        last = self.derived.producer.get(name)
        first = last and self.derived.producer.get(last.operand(0))
        is_pair = first and last and (first.op, last.op) == QDQ and name not in self.derived.outputs
        is_fixed = is_pair and first and self.derived.weights.keys() >= set(first.inputs[1:])
        return (first.proto, last.proto) if first and last and is_fixed else None

    def _read(self, name: str, own: dict[str, str]) -> str:
        """The name here of a source's tensor."""
        if name in self.floats:
            return self.floats[name]
        if weight := self.source.weights.get(name):
            copy = self.weights.setdefault(f"{name}:float", onnx.TensorProto())
            copy.CopyFrom(weight)
            copy.name = f"{name}:float"
            return str(copy.name)
        twin = own.get(name) or self.twins[name]
        if twin not in self.regions.grids:
            return twin
        self._add(helper.make_node(QDQ[1], [twin, *self._grid(twin)], [f"{twin}:numbers"]))
        return f"{twin}:numbers"

    def _grid(self, name: str) -> list[str]:
        grid = self.regions.grids[name]
        arrays = {
            f"{name}:scale": np.array(grid.scale, floats.FLOAT32),
            f"{name}:zero": np.array(grid.zero, grid.dtype),
        }
        self.weights |= {key: numpy_helper.from_array(array, key) for key, array in arrays.items()}
        return list(arrays)

    def _add(self, node: onnx.NodeProto, name: str = "") -> None:
        first = next(filter(None, node.output))
        node.name = name or node.name or f"{first}:{node.op_type}"
        self.makers.setdefault(first, node)
