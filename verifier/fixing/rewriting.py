"""Rewrites the ops that a target refuses or gets wrong, and the patterns that it fuses wrongly."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import onnx

from opblame.converters.process.tensors import Values
from opblame.verifier.execution.deployment import Profile
from opblame.verifier.fixing.editing import Names, Patch, drawn, graft, needed, scope_of
from opblame.verifier.fixing.excerpt import Traced
from opblame.verifier.fixing.identities import CATALOGUE
from opblame.verifier.fixing.rounds import Round
from opblame.verifier.fixing.search import Fault, Search
from opblame.verifier.graph.structure import Body, Graph, Node, in_order
from opblame.verifier.judging.references import References
from opblame.verifier.judging.visits import Visits
from opblame.verifier.results.findings import Finding
from opblame.verifier.schema.fix import Attempt, Change
from opblame.verifier.schema.report import ONNX
from opblame.verifier.stages.range_stage import RangeStage
from opblame.verifier.stages.stage import Progress

MOST_UNNAMED = 40
"""Where no node could be singled out, a graph of so many is taken for one pattern."""

History = dict[str, tuple[str, ...]]
"""By a node's name, the rewrites that are not to be tried on it: those that made it, and those that did harm."""


@dataclass
class Rewriting:
    """Of one round."""

    round: Round
    draft: onnx.ModelProto
    history: History
    hopeless: dict[tuple[str, ...], list[Attempt]]
    """What was tried in vain, in any round, by the paths of the nodes."""
    progress: Progress
    _patches: defaultdict[Graph, list[tuple[Node, Patch]]] = field(default_factory=lambda: defaultdict(list))
    _traces: dict[tuple[Graph, str], Values] = field(default_factory=dict)

    def run(self) -> list[Change]:
        """Edits the draft."""
        faults = [(target, each) for target, each in self.round.errors if target != ONNX and not each.requirement]
        guilty = {node for _, finding in faults for node in finding.nodes}
        names, changes, done = Names(self.draft), list[Change](), set[Node]()
        for _, finding in faults:
            for core in self._cores(finding):
                paths = tuple(node.path for node in core)
                if not done.isdisjoint([*core, *core[0].holders]):
                    break
                if paths not in self.hopeless and (patch := self._mend(finding, core, guilty, names, changes)):
                    done.update(core)
                    targets = [target for target, each in faults if not {*core, *finding.nodes}.isdisjoint(each.nodes)]
                    changes.append(self._change(finding, core, patch, targets))
                    break
        for graph in sorted(self._patches, key=lambda each: -len(self._patches[each][0][0].holders)):
            whole = Patch()
            for _, patch in self._patches[graph]:
                whole = whole.then(patch)
            scope = scope_of(self.draft, self._patches[graph][0][0])
            assert scope is not None
            graft(scope, whole)
        return changes

    def _cores(self, finding: Finding) -> Iterator[tuple[Node, ...]]:
        """The nodes to rewrite, failing that all that compute in their type, and last those that hold them."""
        graph = self.round.graph
        nodes = finding.nodes or (in_order(graph.live) if len(graph.live) <= MOST_UNNAMED else ())
        together = [nodes] if finding.variant or not finding.nodes else [(node,) for node in nodes]
        for core in together if nodes else ():
            if all(node.body is core[0].body for node in core) and scope_of(self.draft, core[0]) is not None:
                yield core
        if (
            nodes
            and len(nodes) < len(island := _island(nodes[0].body or graph, nodes)) <= MOST_UNNAMED
            and scope_of(self.draft, nodes[0]) is not None
        ):
            yield island
        for holder in reversed(nodes[0].holders) if nodes else ():
            if scope_of(self.draft, holder) is not None:
                yield (holder,)

    def _mend(
        self, finding: Finding, core: Sequence[Node], guilty: set[Node], names: Names, changes: list[Change]
    ) -> Patch | None:
        verification, graph = self.round.checked.verification, core[0].body or self.round.graph
        self.progress(f"Trying rewrites of {core[0].op} at {core[0].path}")
        samples = self.round.samples_for(finding)
        traces = [values for sample in samples if (values := self._trace(graph, sample.name))]
        if not traces:
            return None
        helped = [change.rewrites[0] for change in changes if change.ops == [node.op for node in core]]
        search = Search([stage.runner for stage in verification.runtimes], verification.options, names, helped)
        used = [name for node in core for name in self.history.get(node.name, ())]
        others = {each for node in guilty for each in (node, *node.holders)} - set(core)
        is_island = len(core) > 1 and bool(finding.nodes) and set(core) > set(finding.nodes)
        is_fusion = not is_island and (finding.stage == "optimize" or len(core) > 1)
        ends = [node for node in core if node.op == "Cast"] if is_island else []
        fault = Fault(
            Traced(self.round.space, graph, traces),
            core,
            others,
            tuple(used),
            is_fusion,
            ends,
            self._profile(finding, core),
        )
        if (is_island and not ends) or not (patch := search.mend(fault)):
            self.hopeless[tuple(node.path for node in core)] = search.attempts
            return None
        self._patches[graph].append((core[0], patch))
        heirs = [node for node in patch.nodes if any(node.op_type == old.op for old in core)]
        self.history.update({node.name: (*used, *patch.rewrites) for node in heirs})
        return patch

    def _profile(self, finding: Finding, core: Sequence[Node]) -> Profile | None:
        if finding.variant and finding.variant.dynamic and not core[0].body:
            for stage in self.round.checked.verification.runtimes:
                if isinstance(stage, RangeStage) and finding in stage.results.findings and stage.ranges:
                    return stage.ranges[0].declared or stage.ranges[0].covered
        return None

    def _trace(self, graph: Graph, sample: str) -> Values:
        """Empty where the sample does not reach a body."""
        if (graph, sample) not in self._traces:
            feeds: Values | None = None
            if not isinstance(graph, Body):
                feeds = self.round.feeds(
                    next(each for each in self.round.checked.samples if each.name == sample), graph
                )
            elif outer := self._trace(graph.outer, sample):
                visits = Visits(self.round.space, graph.holder, outer).first()
                feeds = next((visit.feeds for visit in visits if visit.body is graph), None)
            self._traces[graph, sample] = {}
            if feeds is not None:
                self._traces[graph, sample] = References(self.round.space, graph, feeds, False, False).values
        return self._traces[graph, sample]

    def _change(self, finding: Finding, core: Sequence[Node], patch: Patch, targets: list[str]) -> Change:
        graph = core[0].body or self.round.graph
        replaced = in_order(graph.producer[name] for name in patch.defined if name in graph.producer)
        added = needed(patch.nodes, graph.producer)
        weights = {*graph.weights, *(weight.name for weight in patch.weights)}
        untouched = [node.proto for node in core if node not in replaced]
        first, *later = (CATALOGUE[name].summary for name in patch.rewrites)
        return Change(
            kind="fusion" if finding.stage == "optimize" and finding.variant else "op",
            rewrites=list(patch.rewrites),
            summary=f"{first}, with ops of that rewritten in turn" if later else first,
            nodes=[node.path for node in replaced],
            ops=[node.op for node in replaced],
            targets=list(dict.fromkeys(targets)),
            before=drawn([node.proto for node in in_order([*core, *replaced])], weights),
            after=drawn([*(untouched if len(core) > 1 else []), *added], weights),
            added=len(added),
        )


def _island(graph: Graph, nodes: Sequence[Node]) -> tuple[Node, ...]:
    """The nodes that integers join to these, up to the casts at their ends."""
    found, pending = set(nodes), list(nodes)
    while pending:
        node = pending.pop()
        for name in (*node.inputs, *node.outputs):
            if name not in graph.static and (dtype := graph.dtype(name)) and dtype.kind in "iu":
                near = {*graph.consumers[name], graph.producer.get(name, node)} - found
                found |= near
                pending += near
    return in_order(found)
