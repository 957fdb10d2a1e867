"""Takes a size that is baked into a graph from the shape of an input again."""

import math
from dataclasses import dataclass

import numpy as np
import onnx

from opblame.converters.backend import Array
from opblame.converters.process.runtime import Run
from opblame.converters.process.tensors import Values
from opblame.verifier.blame.baked import SIZES_AT, Cure, array_of, diagnose
from opblame.verifier.execution.runner import Runner
from opblame.verifier.fixing.builder import Builder, Size, UnfitError, Value, require
from opblame.verifier.fixing.editing import Names, Patch, drawn, graft
from opblame.verifier.fixing.excerpt import Traced
from opblame.verifier.fixing.rounds import Round
from opblame.verifier.graph.onnx_graph import make_graph
from opblame.verifier.graph.structure import Graph, Node
from opblame.verifier.graph.weights import weight_array
from opblame.verifier.inputs import Sample
from opblame.verifier.inputs.resizing import FreeAxis, resized, stretched
from opblame.verifier.judging.references import REFERENCES, References
from opblame.verifier.results.findings import Finding
from opblame.verifier.schema.fix import Change
from opblame.verifier.stages.screening import is_close

FACTOR = 3
"""By which an axis grows on trial."""


def is_baked(finding: Finding) -> bool:
    evidence = finding.evidence
    return bool(finding.kind == "shape" and finding.nodes and evidence and evidence.untouched and not evidence.expected)


@dataclass
class Unbaking:
    round: Round
    draft: onnx.ModelProto
    doubts: list[str]
    """It adds why an axis was left."""

    def run(self) -> list[Change]:
        """Edits the draft, for the first axis that it can free."""
        base = self.round.checked.verification.sizes.base
        for axis in base.axes if base else ():
            assert base
            try:
                if changes := self._free(base.sample, axis):
                    return changes
            except UnfitError:
                continue
        return []

    def _free(self, sample: Sample, axis: FreeAxis) -> list[Change]:
        graph, space = self.round.graph, self.round.space
        larger = resized(self.round.conversions.inputs, sample.arrays, {axis: FACTOR * axis.value})
        working, failing = (self.round.feeds(each, graph) for each in (sample, Sample("", "generated", larger)))
        cures = diagnose(self._runner(graph), working, failing, (axis.value, FACTOR * axis.value), axis.is_batch).cures
        grown = [
            (name, at)
            for name, tensor in working.items()
            for at, size in enumerate(tensor.shape)
            if (size, failing[name].shape[at]) == (axis.value, FACTOR * axis.value)
        ]
        require(cures and grown and not any(cure.node.body for cure in cures))
        traced = Traced(space, graph, [References(space, graph, working, False, False).values])
        if not self.round.conversions.converted and (doubt := self._doubt(axis, cures)):
            self.doubts += [doubt] * (doubt not in self.doubts)
            raise UnfitError
        names, whole, changes = Names(self.draft), Patch(), []
        for node in dict.fromkeys(cure.node for cure in cures):
            b = Builder(traced, node, names)
            inputs, length = list(b.inputs), b.Gather(b.Shape(b.tensor(grown[0][0])), np.array([grown[0][1]]))
            for cure in (cure for cure in cures if cure.node is node):
                old = array_of(self._runner(graph), traced.traces[0], node.operand(cure.position))
                computed = None if node.operand(cure.position) in graph.constant else inputs[cure.position]
                inputs[cure.position] = _operand(b, cure, old, length, axis.value, computed)
            whole = whole.then(patch := b.patch(b.again(*inputs), "unbake"))
            weights = {*graph.weights, *b.weights}
            changes.append(
                Change(
                    kind="size",
                    rewrites=["unbake"],
                    summary=f"it takes {axis.name} from the shape of {grown[0][0]}",
                    nodes=[node.path],
                    ops=[node.op],
                    before=drawn([node.proto], weights),
                    after=drawn(patch.nodes, weights),
                    added=len(patch.nodes),
                )
            )
        freed = onnx.ModelProto()
        freed.CopyFrom(self.draft)
        graft(freed.graph, whole)
        del freed.graph.value_info[:]
        self._prove(freed, working, failing, axis)
        self.draft.CopyFrom(freed)
        return changes

    def _doubt(self, axis: FreeAxis, cures: list[Cure]) -> str:
        """With no source to compare with at other sizes, a wrong choice would pass."""
        if guess := next((cure.node for cure in cures if cure.is_guess), None):
            return f"{axis.name} was left baked in, since nothing says which of the sizes of {guess.path} it is."
        if self._divides_by(axis.value, [each.node for each in cures]):
            return f"{axis.name} was left baked in, since a later op divides by {axis.value}, which may be that size."
        return ""

    def _divides_by(self, size: int, cured: list[Node]) -> bool:
        """Such a number may be the size, as in a mean. No error would show that, and nothing says what is right."""
        graph, folder = self.round.graph, self.round.space.folder
        factors = {"Div": size, "Mul": 1 / size}
        return size > 1 and any(
            math.prod(weight.dims) == 1
            and np.allclose(weight_array(weight, folder).astype(float), factors[node.op], 1e-3)
            for node in graph.descendants(cured)
            if node.op in factors
            for weight in filter(None, map(graph.weights.get, node.inputs))
        )

    def _prove(self, freed: onnx.ModelProto, working: Values, failing: Values, axis: FreeAxis) -> None:
        """It must give what it gave, and for a batch of repeated rows, those results repeated."""
        graph = make_graph(freed, self.round.space.write_model(freed.SerializeToString()))
        old, new, large = (
            self._runner(each).run_untouched(feeds)
            for each, feeds in ((self.round.graph, working), (graph, working), (graph, failing))
        )
        if not (isinstance(old, Run) and isinstance(new, Run) and isinstance(large, Run)):
            raise UnfitError
        for value in freed.graph.output:
            before, after = old.outputs[value.name], large.outputs[value.name]
            require(is_close(before, new.outputs[value.name], graph.dtypes))
            if axis.is_batch and before.shape != after.shape:
                repeated = self.round.space.store({"": stretched(before.array(), after.shape)})[""]
                require(is_close(repeated, after, graph.dtypes))
            for dim, was, now in zip(value.type.tensor_type.shape.dim, before.shape, after.shape, strict=False):
                if was != now and dim.HasField("dim_value"):
                    dim.dim_param = axis.symbols[0] if was == axis.value else f"{value.name}_{axis.symbols[0]}"

    def _runner(self, graph: Graph) -> Runner:
        space = self.round.space
        return Runner(space, space.runtime(REFERENCES[0]), graph, wide=True, limited=True)


def _operand(b: Builder, cure: Cure, old: Array, length: Value, baked: int, computed: Value | None) -> Value:
    """`computed` is the operand, where it is no constant. Its other sizes may then be free already."""

    def size(was: int, now: int, at: int | None = None) -> Size:
        if now == was and computed is not None and at is not None:
            return b.Gather(computed.to(np.dtype(np.int64)), np.array([at]))
        if now in (was, -1):
            return now
        require(now == FACTOR * was and not was % baked)
        return length if was == baked else length * (was // baked)

    if SIZES_AT.get(cure.node.op) == cure.position:
        require(old.dtype.kind == "i")
        olds, news = old.reshape(-1).tolist(), cure.operand.reshape(-1).tolist()
        sizes = b.vector(list(map(size, olds, news, range(old.size)))).to(old.dtype)
        return sizes if old.ndim else sizes.squeeze(0)
    # A table that was folded at the traced size, and only repeats itself along it.
    first = old[tuple(slice(1 if was != now else None) for was, now in zip(old.shape, cure.operand.shape, strict=True))]
    require((old == first).all())
    return b.constant(first).expand(*map(size, old.shape, cure.operand.shape))
