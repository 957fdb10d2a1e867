"""Puts the source's nodes and weights back where a converted file is wrong, and keeps the rest of it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
from onnx import defs, helper, version_converter

from opblame.converters.onnx_nodes import nested
from opblame.verifier.blame.matching import Skeleton
from opblame.verifier.blame.regions import Regions
from opblame.verifier.blame.settling import settle_regions
from opblame.verifier.fixing.editing import Names, Patch, drawn, drop, graft, localised, rename_tensors, renamed
from opblame.verifier.fixing.files import opset_of
from opblame.verifier.fixing.rounds import Round
from opblame.verifier.graph import floats
from opblame.verifier.graph.bodies import functions_called
from opblame.verifier.graph.structure import DType, Graph, Node, Piece, in_order
from opblame.verifier.judging.references import References
from opblame.verifier.numerics.arrangements import Shape
from opblame.verifier.results.findings import Finding
from opblame.verifier.schema.fix import Change
from opblame.verifier.sources.conversion import Conversion
from opblame.verifier.sources.interface import declared_order

WIDEST = 3
"""After so many tries, an output is computed from the inputs as the source does it."""


def rewire(conversion: Conversion, draft: onnx.ModelProto) -> list[Change]:
    """Makes the file take and give what its names and declared shapes say."""
    graph, names, summaries = draft.graph, Names(draft), []
    ours = {value.name: value for value in conversion.source.inputs}
    declared = {
        each.name: declared_order(ours[conversion.inputs[each.name]], each) for each in conversion.derived.inputs
    }
    for name, order in conversion.orders.items():
        if declared.get(name) != order and (name in declared or not any(declared.values())):
            inner, is_input = names.fresh(f"{name}/turned"), name in declared
            _rename_inside(graph, {name: inner})
            perm = order if is_input else _inverse(order)
            turn = helper.make_node(
                "Transpose", [name if is_input else inner], [inner if is_input else name], inner, perm=perm
            )
            graph.node.insert(0 if is_input else len(graph.node), turn)
            summaries.append(f"{name} is transposed to the model's layout")
    for actual, named, values in (
        (conversion.inputs, conversion.named_inputs, graph.input),
        (conversion.outputs, conversion.named_outputs, graph.output),
    ):
        places = {twin: name for name, twin in named.items()}
        if moves := {name: places[twin] for name, twin in actual.items() if places.get(twin, name) != name}:
            types = {moves[value.name]: value.type.SerializeToString() for value in values if value.name in moves}
            _rename_inside(graph, moves)
            for value in (value for value in values if value.name in types):
                value.type.ParseFromString(types[value.name])
            summaries.append(f"{', '.join(moves)} are put in their places")
    return [Change(kind="restore", rewrites=["rewire"], summary=summary) for summary in summaries]


def _rename_inside(graph: onnx.GraphProto, names: dict[str, str]) -> None:
    ends = [(value, value.name) for value in (*graph.input, *graph.output)]
    drop(graph.value_info, names)
    rename_tensors(graph, names)
    for value, name in ends:
        value.name = name


def _inverse(order: Shape) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@dataclass
class Restoring:
    round: Round
    conversion: Conversion
    """From an ONNX graph to the file."""
    draft: onnx.ModelProto
    names: Names = field(init=False)

    def __post_init__(self) -> None:
        self.source, self.derived, self.names = self.conversion.source, self.conversion.derived, Names(self.draft)
        self._copies: dict[str, str] = {}

    def run(self, findings: Sequence[Finding], source_feeds: Mapping[str, str], width: int) -> list[Change]:
        """Edits the draft. With `width`, the regions reach so many steps further to both sides."""
        regions = self._regions(findings[0], source_feeds)
        blamed = (node for finding in findings for node in (*finding.nodes, *finding.derived))
        wrong = {[*node.holders, node][0] for node in blamed} & set(self.derived.nodes)
        if not wrong:
            wrong = {node for piece in regions.failing() for node in piece.nodes}
        ends = self.conversion.inputs | self.conversion.outputs
        anchors = self._usable(regions) if wrong and width < WIDEST else dict(ends)
        for _ in range(width):
            near = {name for unit in self._units(anchors, wrong) for name in (*unit.inputs, *unit.outputs)}
            anchors = {name: twin for name, twin in anchors.items() if name in ends or name not in near}
        lacking = [name for name in self.source.outputs if name not in self.conversion.outputs.values()]
        units = self._units(anchors, wrong) if wrong else [] if lacking else self._wrong_outputs(anchors)
        orders = {
            name: way.order
            for name, way in regions.matcher.arrangements.items()
            if way.order != tuple(sorted(way.order))
        }
        changes, whole = [], Patch()
        for unit in [*units, *(Piece((), (self._add_output(name, anchors),)) for name in lacking)]:
            patch, nodes = self._restored(unit, anchors, orders)
            whole = whole.then(patch)
            weights = {*self.derived.weights, *(weight.name for weight in patch.weights)}
            changes.append(
                Change(
                    kind="restore",
                    rewrites=["restore"],
                    summary="put back as the model has it",
                    nodes=[node.path for node in nodes],
                    ops=[node.op for node in nodes],
                    before=drawn([node.proto for node in unit.nodes], weights),
                    after=drawn(patch.nodes, weights),
                    added=len(patch.nodes),
                )
            )
        graft(self.draft.graph, whole)
        stale = self.derived.tainted(node for unit in units for node in unit.nodes)
        drop(self.draft.graph.value_info, stale)
        if any(finding.kind == "shape" for finding in findings):
            self._declare_as_source(stale - orders.keys())
        return changes

    def _regions(self, finding: Finding, source_feeds: Mapping[str, str]) -> Regions:
        space, sample = self.round.space, self.round.samples_for(finding)[0]
        given = space.store(sample.arrays)
        source = References(space, self.source, {name: given[own] for name, own in source_feeds.items()}, False, False)
        derived = References(space, self.derived, self.round.feeds(sample, self.derived), False, False)
        skeletons = Skeleton(self.source, space.folder), Skeleton(self.derived, space.folder)
        return settle_regions(self.conversion, skeletons, source, derived, self.conversion.hints)

    def _usable(self, regions: Regions) -> dict[str, str]:
        """The anchors that hold the source's tensor as it is or transposed. One that no input decides may be baked."""

        def is_usable(name: str, twin: str) -> bool:
            way = regions.matcher.arrangements.get(name)
            is_turned = not way or (
                way.split == regions.source[twin].shape and way.shape == tuple(way.split[at] for at in way.order)
            )
            is_typed = _alike(regions.source[twin].dtype, self.derived.dtype(name))
            return is_turned and is_typed and name not in regions.grids and name not in self.derived.static

        usable = {name: twin for name, twin in regions.anchors.items() if is_usable(name, twin)}
        return usable | self.conversion.inputs | self.conversion.outputs

    def _units(self, anchors: Mapping[str, str], wrong: Collection[Node]) -> list[Piece]:
        return [
            unit
            for unit in self.derived.units(anchors)
            if any(node in wrong for node in unit.nodes) and unit.nodes[-1] in self.derived.live
        ]

    def _wrong_outputs(self, anchors: Mapping[str, str]) -> list[Piece]:
        right = {row.name for row in self.round.report.outputs} - {
            row.name for row in self.round.report.outputs if not row.agrees
        }
        wrong = [name for name, twin in self.conversion.outputs.items() if not right & {name, twin}]
        return [self.derived.closure([name], anchors) for name in wrong]

    def _add_output(self, twin: str, anchors: dict[str, str]) -> str:
        name = self.names.fresh(twin)
        if name != twin and twin in self.derived.producer:
            rename_tensors(self.draft.graph, {twin: name})  # The inner tensor makes way.
            self._copies[twin] = name
            name = twin
        self.draft.graph.output.insert(
            self.source.outputs.index(twin), helper.make_value_info(name, self.source.declared[twin])
        )
        return name

    def _restored(
        self, unit: Piece, anchors: Mapping[str, str], orders: Mapping[str, Shape]
    ) -> tuple[Patch, tuple[Node, ...]]:
        """It reads only tensors that come before the unit, so that no cycle can arise."""
        twins = {name: anchors.get(name, name) for name in unit.outputs}
        last = unit.nodes[-1].index if unit.nodes else len(self.derived.nodes)
        earlier = [n for n in anchors if n not in self.derived.producer or self.derived.producer[n].index < last]
        known = {anchors[name]: name for name in (*earlier, *unit.inputs) if name in anchors and name not in twins}
        known = {
            twin: name for twin, name in known.items() if twin not in twins.values() or twin not in self.source.producer
        }
        piece = self.source.closure(twins.values(), known)
        nodes, weights, local = list[onnx.NodeProto](), [], dict[str, str]()

        def adapted(name: str, have: Graph, want: Graph, pair: tuple[str, str], order: Sequence[int] | None) -> str:
            old, new = have.dtype(pair[0]), want.dtype(pair[1])
            if want is self.derived and old and not _alike(old, new):
                self._declare_type(pair[1], new := old)
            steps: list[tuple[str, dict[str, Any]]] = []
            steps += [("Cast", {"to": helper.np_dtype_to_tensor_dtype(new)})] if old and new and old != new else []
            for op, attributes in [*steps, *([("Transpose", {"perm": order})] if order else [])]:
                made = self.names.fresh(f"{pair[0]}/{op}")
                nodes.append(helper.make_node(op, [name], [made], made, **attributes))
                name = made
            return name

        for name in dict.fromkeys(
            [*piece.inputs, *(twin for twin in twins.values() if twin not in self.source.producer)]
        ):
            if name in self.source.weights:
                weights.append(onnx.TensorProto())
                weights[-1].CopyFrom(self.source.weights[name])
                weights[-1].name = local[name] = self.names.fresh(name)
            elif own := known.get(name):
                order = _inverse(orders[own]) if own in orders else None
                local[name] = adapted(self._copies.get(own, own), self.derived, self.source, (own, name), order)
            else:
                local[name] = self._add_input(name)
        local |= {name: self.names.fresh(f"{name}/restored") for node in piece.nodes for name in node.outputs}
        for node in piece.nodes:
            nodes.append(renamed(localised(node.proto, self.names), local))
            nodes[-1].name = (
                node.proto.name if any(each.name == node.name for each in unit.nodes) else self.names.fresh(node.name)
            )
        finals: dict[str, str] = {}
        for name, twin in twins.items():
            made = adapted(local[twin], self.source, self.derived, (twin, name), orders.get(name))
            if made in finals or not any(made in node.output for node in nodes):
                nodes.append(helper.make_node("Identity", [made], [name], self.names.fresh(f"{name}/Identity")))
            else:
                finals[made] = name
        patch = self._at_own_opset(Patch([renamed(node, finals) for node in nodes], weights), list(twins))
        self._add_functions(piece.nodes)
        return patch, in_order(
            node for node in piece.nodes if not self.source.static.issuperset(node.outputs)
        ) or piece.nodes

    def _declare_type(self, name: str, dtype: DType) -> None:
        for value in (value for value in self.draft.graph.output if value.name == name):
            value.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(dtype)

    def _add_input(self, name: str) -> str:
        if all(value.name != name for value in self.draft.graph.input):
            self.draft.graph.input.append(helper.make_value_info(name, self.source.types[name]))
        return name

    def _at_own_opset(self, patch: Patch, outputs: list[str]) -> Patch:
        theirs, ours = opset_of(self.source.shell), opset_of(self.draft)
        ops = {inner.op_type for node in patch.nodes for inner in nested(node) if not inner.domain}
        if all(_since(op, theirs) == _since(op, ours) for op in ops):
            return patch
        if ours < theirs:
            self.draft.CopyFrom(version_converter.convert_version(self.draft, theirs))
            return patch
        reads = {name for node in patch.nodes for name in node.input if name} - patch.defined
        inputs = [
            helper.make_value_info(name, self.derived.types.get(name, onnx.TypeProto())) for name in sorted(reads)
        ]
        graph = helper.make_graph(
            patch.nodes, "region", inputs, list(map(helper.make_empty_tensor_value_info, outputs)), patch.weights
        )
        model = helper.make_model(graph, opset_imports=self.source.shell.opset_import)
        graph = version_converter.convert_version(model, ours).graph
        made = sorted(Patch(list(graph.node), list(graph.initializer)).defined - patch.defined)
        rename_tensors(graph, {name: self.names.fresh(f"{outputs[0]}/{name}") for name in made})
        return Patch(list(graph.node), list(graph.initializer))

    def _add_functions(self, nodes: Sequence[Node]) -> None:
        """A function that the file has too is replaced, for all its calls."""
        functions = functions_called(self.source, (node.proto for node in nodes))
        for function in functions:
            key = function.domain, function.name, function.overload
            own = next((each for each in self.draft.functions if (each.domain, each.name, each.overload) == key), None)
            (self.draft.functions.add() if own is None else own).CopyFrom(function)
        imported = {entry.domain for entry in self.draft.opset_import} | {"", "ai.onnx"}
        self.draft.opset_import.extend(each for each in self.source.shell.opset_import if each.domain not in imported)

    def _declare_as_source(self, names: Collection[str]) -> None:
        for value in self.draft.graph.output:
            twin = self.conversion.outputs.get(value.name)
            if twin and value.name in names and not self.conversion.batches and value.type.HasField("tensor_type"):
                own, theirs = value.type.tensor_type, self.source.declared[twin].tensor_type
                sizes = [
                    [dim.dim_value if dim.HasField("dim_value") else None for dim in each.shape.dim]
                    for each in (own, theirs)
                ]
                if theirs.HasField("shape") and sizes[0] != sizes[1]:
                    own.shape.CopyFrom(theirs.shape)


def _alike(own: DType, other: DType | None) -> bool:
    """A converter may choose another float type. Any other change of type may be the fault."""
    return other is None or own == other or (floats.is_float(own) and floats.is_float(other))


def _since(op: str, opset: int) -> int:
    try:
        return defs.get_schema(op, opset).since_version
    except defs.SchemaError:
        return 0
