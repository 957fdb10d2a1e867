"""Finds a rewrite of a few nodes that equals them on the references, and that the targets get right."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce

from opblame.verifier.execution.deployment import Profile
from opblame.verifier.execution.runner import Runner
from opblame.verifier.fixing.editing import Names, Patch
from opblame.verifier.fixing.excerpt import Excerpt, Traced
from opblame.verifier.fixing.identities import CATALOGUE, Cost
from opblame.verifier.fixing.proof import Objection, Proof
from opblame.verifier.graph.structure import Node, in_order
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.fix import Attempt
from opblame.verifier.schema.options import Options

REACHES = (0, 1, 3, 10)
"""How many steps of neighbours are taken in, until the fault shows."""
DEEPEST = 3
"""How often what a rewrite has made may be rewritten in turn."""
MOST_TRIALS = 200
"""For one fault. A count, and not a time, so that the result does not depend on the machine."""
DETAIL_CHARACTERS = 200


@dataclass(frozen=True)
class Fault:
    traced: Traced
    core: Sequence[Node]
    """The nodes that show it."""
    others: Collection[Node] = ()
    """Those at fault in other ways, which are kept out of the trial."""
    used: tuple[str, ...] = ()
    """Rewrites that are not to be tried."""
    is_fusion: bool = False
    only: Collection[Node] = ()
    """The nodes to rewrite, if not any of the core."""
    profile: Profile | None = None
    """The range of the model's inputs, if only a build for that shows it."""
    depth: int = 0
    """How many rewrites it lies inside of."""


@dataclass
class Search:
    """For one fault."""

    targets: Sequence[Runner]
    options: Options
    names: Names
    first: Collection[str] = ()
    """The rewrites that have mended other nodes of the model."""
    attempts: list[Attempt] = field(default_factory=list)
    _trials: int = 0

    def mend(self, fault: Fault) -> Patch | None:
        traced, core, depth = fault.traced, fault.core, fault.depth
        if not (proof := self._reproduce(fault)):
            return Patch() if depth else None
        original, paths = proof.original, [node.path for node in core]
        near = [node for node in traced.around(core, 0, fault.others) if node in core or not _is_static(traced, node)]
        own = {node.name for node in fault.only or near}
        nodes = [node for node in original.graph.nodes if node.name in own]

        def note(patch: Patch, objection: Objection) -> None:
            if not depth:
                detail, name = objection.detail[:DETAIL_CHARACTERS], ", ".join(patch.rewrites)
                self.attempts.append(Attempt(nodes=paths, rewrite=name, setback=objection.setback, detail=detail))

        promising: list[tuple[Patch, Excerpt]] = []
        for patch in self._candidates(original, nodes, fault.is_fusion, fault.used):
            if self._trials >= MOST_TRIALS:
                break
            self._trials += 1
            try:
                patch, rewritten = _folded(original, patch)
                objection = proof.at_first_sight(rewritten)
            except InputError as error:  # It is past a limit.
                objection = Objection("not_checked", str(error))
            if not objection and (objection := proof.on_targets(rewritten)):
                is_new = Cost.RESTATES < CATALOGUE[patch.rewrites[0]].cost < Cost.SEPARATES and not objection.is_of_type
                promising += [(patch, rewritten)] if is_new and not (fault.is_fusion and len(core) > 1) else []
            if not (objection := objection or proof.on_references(rewritten)):
                return patch
            note(patch, objection)
        for patch, rewritten in promising if depth < DEEPEST else ():
            if self._trials < MOST_TRIALS and (whole := self._deepen(proof, patch, rewritten, fault)):
                rewritten = original.patched(whole)
                if not (objection := proof.on_targets(rewritten) or proof.on_references(rewritten)):
                    return whole
                note(whole, objection)
        return None

    def _deepen(self, proof: Proof, patch: Patch, rewritten: Excerpt, fault: Fault) -> Patch | None:
        """With each op in it that a target fails on mended too."""
        suspects = proof.suspects(rewritten)
        if not suspects or proof.on_references(rewritten):
            return None
        guilty, used = {node for unit in suspects for node in unit.nodes}, (*fault.used, patch.rewrites[0])
        for unit in suspects:
            # A function's body may hold another op that has one.
            is_same_op = not {node.op for node in fault.core}.isdisjoint(node.op for node in unit.nodes)
            inner = Fault(
                rewritten.traced,
                unit.nodes,
                guilty.difference(unit.nodes),
                used if is_same_op else (),
                depth=fault.depth + 1,
            )
            if not (further := self.mend(inner)):
                return None
            patch = patch.then(further)
        return patch

    def _reproduce(self, fault: Fault) -> Proof | None:
        """An optimiser spares the ends of a graph, so a fusion is never tried without its neighbours."""
        traced, reaches = fault.traced, REACHES[:1] if fault.depth else REACHES[1:] if fault.is_fusion else REACHES
        core = fault.core
        if fault.profile:  # Only the model's own inputs have a known range.
            core, reaches = traced.graph.closure((name for node in core for name in node.outputs), ()).nodes, (0,)
        for nodes in dict.fromkeys(traced.around(core, reach, fault.others) for reach in reaches):
            excerpt = traced.cut(nodes)
            if excerpt.feeds and excerpt.model.graph.output and not excerpt.references.trace.refusals:
                proof = Proof(excerpt, self.targets, self.options, fault.profile and _of(fault.profile, excerpt))
                if proof.on_targets(excerpt):
                    return proof
        return None

    def _candidates(
        self, excerpt: Excerpt, nodes: Sequence[Node], is_fusion: bool, used: Collection[str]
    ) -> Iterator[Patch]:
        def rank(name: str) -> tuple[bool, bool, Cost]:
            cost = CATALOGUE[name].cost
            return name not in self.first, not (is_fusion and len(nodes) > 1 and cost == Cost.SEPARATES), cost

        for name in sorted((name for name in CATALOGUE if name not in used), key=rank):
            identity = CATALOGUE[name]
            made = (
                identity.apply(excerpt.traced, node, self.names) for node in in_order(nodes) if identity.is_for(node)
            )
            patches = [patch for patch in made if patch]
            yield from patches if is_fusion or len(patches) == 1 else ()
            if len(patches) > 1:
                yield reduce(Patch.then, patches)


def _of(profile: Profile, excerpt: Excerpt) -> Profile:
    low, best, high = ({name: end[name] for name in end if name in excerpt.feeds[0]} for end in profile.ends.values())
    return Profile(low, best, high, tuple(name for name in profile.by_value if name in best))


def _is_static(traced: Traced, node: Node) -> bool:
    return traced.graph.static.issuperset(node.outputs)


def _folded(original: Excerpt, patch: Patch) -> tuple[Patch, Excerpt]:
    rewritten = original.patched(patch)
    if not (folding := rewritten.folding(patch, original.graph.producer)).weights:
        return patch, rewritten
    return patch.then(folding), original.patched(patch.then(folding))
