"""Settles the obligations inside nodes: branches, the bodies of loops, and local functions.

A body that ran was compared with the node that holds it, as far as values reached its nodes. One that did not is
localised on the values that it captures. What is found in it is put down to the outermost node.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from opblame.converters.process.tensors import Values
from opblame.verifier.blame.inquiry import Inquiry
from opblame.verifier.blame.subject import Reach, Subject
from opblame.verifier.graph import ops
from opblame.verifier.graph.structure import BRANCHES, Body, Node
from opblame.verifier.judging.references import References
from opblame.verifier.judging.visits import Visit, Visits
from opblame.verifier.results.obligations import About, Branch, Output, Proof, inside, within
from opblame.verifier.results.target_results import SampleResults
from opblame.verifier.schema.reasons import Effect, Gap, Reason

UNTAKEN = Proof(gap=Gap(Reason.UNTAKEN))
ABOUT_AMBIGUITY = (Reason.RANDOM, Reason.BESIDE_RANDOM)


def check_bodies(inquiry: Inquiry, inquire: Callable[[Subject], Inquiry]) -> None:
    subject, fates = inquiry.subject, inquiry.fates()
    for node, taken in subject.branching():
        if fate := fates.get(node):
            inquiry.results.proofs += [
                (Branch(node, BRANCHES[taken]), fate),
                (Branch(node, BRANCHES[not taken]), UNTAKEN),
            ]
    _Descent(inquiry.results, inquire).into(subject.enclosing(), subject, fates, forced=False)


@dataclass
class _Descent:
    results: SampleResults
    inquire: Callable[[Subject], Inquiry]

    def into(
        self,
        enclosing: Iterable[tuple[Node, References]],
        subject: Subject | None,
        fates: Mapping[Node, Proof],
        forced: bool,
    ) -> None:
        """`forced` says that no input takes the body that these nodes are in."""
        for node, references in enclosing:
            fate = fates.get(node)
            if fate and (fate.compares or (fate.gap and fate.gap.reason in ABOUT_AMBIGUITY)):
                workload = Visits(references.space, node, references.values).workload()
                workload.run(partial(self._visit, references, subject, fate, forced))
            elif fate:
                self._enter(within(node), Proof(gap=fate.gap), forced)

    def _visit(
        self, outer: References, subject: Subject | None, fate: Proof, forced: bool, visit: Visit
    ) -> Values | None:
        body, forced = visit.body, forced or not visit.taken
        branch = Branch(body.holder, body.name)
        was_compared = visit.taken and fate.compares
        if visit.unreachable:
            self._enter([branch, *inside(body)], Proof(gap=Gap(Reason.UNREACHABLE)), forced)
            return None
        if was_compared and _surely_reaches_all(visit):
            self._enter([branch, *inside(body)], fate, forced)
            return None
        references = outer.of(body, visit.feeds) if visit.feeds is not None else None
        if references is None or references.trace.refusals:
            self._without_values(body, fate if was_compared else None, visit.taken, forced)
            return None

        nested = [(node, references) for node in body.live if node.bodies]
        inner = subject.inside(visit, references) if subject and (nested or not was_compared) else None
        if was_compared:
            reach = Reach(body, references.values)
            for node in body.live:
                self._enter([node], Proof(gap=gap) if (gap := reach.gap(node)) else fate, forced)
            self._enter([branch], fate, forced)
            nested = list(inner.enclosing()) if inner else nested
            self.into(nested, inner, dict.fromkeys((node for node, _ in nested), fate), forced)
        elif inner:
            self._localise(inner, body, forced)
        else:
            self._without_values(body, None, visit.taken, forced)
        return references.values

    def _without_values(self, body: Body, fate: Proof | None, taken: bool, forced: bool) -> None:
        """The body can't be cut out. With a `fate`, it ran, but which branches it took inside is not known."""
        unseen = Proof(gap=Gap(Reason.BESIDE_RANDOM)) if taken else UNTAKEN
        self._enter([Branch(body.holder, body.name), *body.live], fate or unseen, forced)
        for node in body.live:
            for inner in node.bodies:
                always_runs = not (node.condition or node.op == "Loop")
                self._without_values(inner, fate if always_runs else None, taken and always_runs, forced)

    def _localise(self, inner: Subject, body: Body, forced: bool) -> None:
        inquiry, branch = self.inquire(inner), Branch(body.holder, body.name)
        results = inquiry.results
        for finding in results.findings:
            place = f"In the {body.name} of {body.holder.path}{', which these inputs do not take' if forced else ''}"
            nodes = finding.nodes or (body.holder,)
            self.results.findings.append(replace(finding, nodes=nodes, message=f"{place}: {finding.message}"))
        for about, proof in results.proofs:
            if not isinstance(about, Output):
                self._enter([about], proof, forced)
        # Every output of the body must be settled, so the one that says least stands for it.
        gaps = [*results.obstacles, *(p.gap for about, p in results.proofs if isinstance(about, Output) and p.gap)]
        proofs = [Proof(gap=gap) for gap in gaps if gap.effect != Effect.SETTLED]
        self._enter([branch], [*proofs, *(p for about, p in results.proofs if isinstance(about, Output))][0], forced)
        self.into(inner.enclosing(), inner, inquiry.fates(), forced)

    def _enter(self, abouts: Iterable[About], proof: Proof, forced: bool) -> None:
        # A body may rightly fail on values that the model keeps from it, and a sample that takes it makes up for that.
        if forced and proof.gap and proof.gap.effect != Effect.SETTLED:
            proof = UNTAKEN
        self.results.proofs += [(about, proof) for about in abouts]


def _surely_reaches_all(visit: Visit) -> bool:
    """Spares a trace of the many small functions in which nothing can be empty, or be left out."""
    body = visit.body
    may_be_empty = any(node.op in ops.DATA_SIZED | ops.CUTTING or node.bodies for node in body.live)
    return not may_be_empty and all(tensor.size for tensor in (visit.feeds or {}).values())
