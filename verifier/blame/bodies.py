"""Takes the search into nodes: branches, the bodies of loops, and local functions.

Each body is localised as a model of its own, on the values that it captures. What is found there takes the place of
the finding on the node that holds it, if it accounts for that.
"""

from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from opblame.converters.process.tensors import Values
from opblame.verifier.blame.inquiry import Inquiry
from opblame.verifier.blame.subject import Reach, Subject
from opblame.verifier.graph.structure import BRANCHES, Body, Node
from opblame.verifier.judging.references import References
from opblame.verifier.judging.visits import Visit, Visits
from opblame.verifier.results.findings import REFUSALS, Finding
from opblame.verifier.results.obligations import About, Branch, Output, Proof, inside, within
from opblame.verifier.results.target_results import SampleResults
from opblame.verifier.schema.reasons import Caveat, Effect, Gap, Reason

Localise = Callable[[Subject, Sequence[Finding]], SampleResults]

TRIPS = 3
"""What a loop carries may be empty at first. A branch that only a later trip takes is checked as an untaken one."""
TRIPS_ONCE_FOUND = 32
MOST_TRIPS = 256
UNTAKEN = Proof(gap=Gap(Reason.UNTAKEN))
WITH_HOLDER = Proof(gap=Gap(Reason.WITH_HOLDER))
ABOUT_AMBIGUITY = (Reason.RANDOM, Reason.BESIDE_RANDOM, Reason.CHAOTIC)
ABOUT_VALUES = (Reason.EMPTY, Reason.ONLY_NAN, Reason.UNTAKEN)
SHARPENED = (Reason.AT_FAULT, Reason.ADMISSIBLE, Reason.DISPUTED, Reason.OWN_JUDGE, Reason.NO_REFERENCE)
"""Said of a whole node, though they may hold for one op in it."""


def check_bodies(inquiry: Inquiry, localise: Localise, known: Sequence[Finding], compared: Container[About]) -> None:
    """`known` and `compared` are of earlier samples, at any depth."""
    subject, results, fates = inquiry.subject, inquiry.results, inquiry.fates()
    for node, taken in subject.branching():
        if fate := fates.get(node):
            results.proofs += [(Branch(node, BRANCHES[taken]), fate), (Branch(node, BRANCHES[not taken]), UNTAKEN)]
    for node, references in subject.enclosing():
        charges = [each for each in results.findings if node in each.nodes and not each.variant]
        if not (fate := fates.get(node)) or (subject.probe and not charges):
            continue
        if fate.gap and fate.gap.reason not in (*SHARPENED, *ABOUT_AMBIGUITY):
            results.proofs += [(about, Proof(gap=fate.gap)) for about in within(node)]
        else:
            _Descent(inquiry, localise, known, compared, node, references, fate, charges).run()


@dataclass
class _Descent:
    """Into one node, on one sample."""

    inquiry: Inquiry
    localise: Localise
    known: Sequence[Finding]
    compared: Container[About]
    holder: Node
    references: References
    """Of the graph that the holder is in."""
    fate: Proof
    charges: list[Finding]
    """This sample's findings on the holder."""
    found: list[Finding] = field(default_factory=list)
    causes: list[Finding] = field(default_factory=list)
    """The findings inside, new or known, that may be why the holder is wrong."""
    doubts: list[tuple[About, Proof]] = field(default_factory=list)
    """What stays open if they are taken for all that is wrong with it."""
    is_unexplained: bool = False
    """A body's output is wrong, and no op in it was singled out."""

    def __post_init__(self) -> None:
        self.subject, self.results = self.inquiry.subject, self.inquiry.results
        self.is_wrong = any(charge.severity == "error" for charge in self.charges)
        self.is_refused = any(charge.kind in REFUSALS for charge in self.charges)
        self.is_blind = bool(self.subject.composed and self.fate.gap and self.fate.gap.reason in ABOUT_AMBIGUITY)
        """The holder's results say nothing of a conversion, so only each trip can."""

    def run(self) -> None:
        is_patient = (self.is_wrong or self.is_blind) and not (self.is_refused or self.subject.probe)
        trips = MOST_TRIPS if is_patient else TRIPS
        Visits(self.references.space, self.holder, self.references.values, trips).workload().run(self._visit)
        for charge in filter(self._is_accounted_for, self.charges):
            self.results.findings.remove(charge)
            self.results.proofs += self.doubts if charge.severity == "error" else []
        self.results.findings += self.found

    def _is_accounted_for(self, charge: Finding) -> bool:
        if charge.kind in REFUSALS:
            return charge.nodes == (self.holder,) and any(cause.kind in REFUSALS for cause in self.causes)
        causes = [cause for cause in self.causes if cause.severity == "error" or charge.caveat or self.subject.probe]
        is_likely = causes and charge.nodes == (self.holder,) and not self.is_unexplained
        return bool(is_likely) and self.subject.lies_inside(self.holder, charge)

    def _visit(self, visit: Visit) -> Values | None:
        body, budget = visit.body, self.inquiry.budget
        branch = Branch(self.holder, body.name)
        if visit.unreachable and not self.is_refused:
            self._enter([branch, *inside(body)], Proof(gap=Gap(Reason.UNREACHABLE)))
            return None
        is_needless = self.subject.probe or all(about in self.compared for about in (branch, *inside(body)))
        if not (visit.taken or self.is_refused) and is_needless:
            return None
        if visit.trip >= TRIPS and not visit.taken:
            return None
        if visit.trip >= TRIPS and (
            budget.spent or visit.trip + 1 >= (TRIPS_ONCE_FOUND if self.causes else MOST_TRIPS)
        ):
            self.doubts.append((branch, Proof(gap=Gap(Reason.HIDDEN_BY_ERROR, "its later trips were not searched"))))
            if self.is_blind:
                why = f"its results can't be compared, and only {visit.trip} of its trips were"
                self._enter([branch], Proof(gap=Gap(Reason.NOT_EVALUATED, why)))
            return None
        with budget.spending() if visit.trip >= TRIPS else nullcontext():
            references = _references_of(visit, self.references)
            ran = visit.taken and self.fate.compares
            is_sound = references and not (references.trace.refusals and (ran or not visit.taken))
            if references and is_sound and (inner := self.subject.inside(visit, references, self.is_refused)):
                known = [each for each in (*self.known, *self.found) if not (each.forced and visit.taken)]
                self._take_over(visit, self.localise(inner, known))
            elif ran:
                self.results.proofs += _through_holder(visit, references)
            elif self.fate.gap and self.fate.gap.reason not in ABOUT_AMBIGUITY:
                self._enter([branch, *inside(body)], Proof(gap=self.fate.gap))
            else:
                self._enter([branch, *inside(body)], Proof(gap=Gap(Reason.BESIDE_RANDOM)) if visit.taken else UNTAKEN)
        return references.values if references else None

    def _take_over(self, visit: Visit, results: SampleResults) -> None:
        body, branch = visit.body, Branch(self.holder, visit.body.name)
        unproved: set[About] = set()
        for finding in results.findings:
            self.is_unexplained |= visit.taken and not finding.nodes and finding.severity == "error"
            if self._weigh(visit, finding):
                unproved.update(finding.nodes)
            if finding.nodes or not (visit.taken and (self.is_wrong or self.fate.compares)):
                finding.nodes = finding.nodes or (self.holder,)
                self.found.append(finding)
        nodes = set(inside(body))
        earlier = (each for each in (*self.known, *self.found) if not nodes.isdisjoint(each.nodes))
        self.causes += [each for each in earlier if not each.forced and (visit.taken or each.kind in REFUSALS)]
        if visit.taken:
            self.results.noise_db |= results.noise_db
            self.results.headroom |= results.headroom
            judged = {about for about, proof in results.proofs if proof.difference}
            self.results.taken |= results.taken | set(filter(judged.__contains__, body.nodes))

        for about, proof in results.proofs:
            if not isinstance(about, Output):
                self._enter([about], UNTAKEN if about in unproved else self._standing(visit, proof))
        for gap in results.obstacles:
            self._enter(inside(body), self._standing(visit, Proof(gap=gap)))
        # Every output of the body must be settled, so the one that says least stands for it.
        outputs = [proof for about, proof in results.proofs if isinstance(about, Output)]
        gaps = [*results.obstacles, *(proof.gap for proof in outputs if proof.gap)]
        least = [*(Proof(gap=gap) for gap in gaps if gap.effect != Effect.SETTLED), *outputs][0]
        if visit.taken and (self.fate.compares or self.charges):
            self.doubts.append((branch, least))
            self._enter([branch], self.fate)
        else:
            self._enter([branch], self._standing(visit, least))

    def _weigh(self, visit: Visit, finding: Finding) -> bool:
        """A body's outputs are not the model's. Returns whether only an input that takes the body can tell more."""
        is_loss = finding.stage == "precision" and finding.severity == "error"
        if not visit.taken:
            finding.forced = bool(self.holder.condition) and finding.kind not in REFUSALS
            finding.message = f"In {visit.body.place}, which these inputs do not take: {finding.message}"
        if is_loss and not (visit.taken and self.is_wrong):
            finding.caveat = next((each.caveat for each in self.charges if each.caveat), Caveat.HARMLESS_LOSS)
        elif visit.taken and self.inquiry.within_tolerance and finding.severity == "error":
            finding.tolerate()
        return is_loss and not visit.taken

    def _standing(self, visit: Visit, proof: Proof) -> Proof:
        if not proof.gap or proof.gap.effect == Effect.SETTLED:
            return proof
        if not visit.taken:  # It may rightly fail on values that the model keeps from it.
            return UNTAKEN
        return WITH_HOLDER if self.fate.compares and proof.gap.reason not in ABOUT_VALUES else proof

    def _enter(self, abouts: Iterable[About], proof: Proof) -> None:
        self.results.proofs += [(about, proof) for about in abouts]


def _references_of(visit: Visit, outer: References) -> References | None:
    return outer.of(visit.body, visit.feeds) if visit.feeds is not None else None


def _through_holder(visit: Visit, references: References | None) -> list[tuple[About, Proof]]:
    """Of a body that can't be localised, but ran in a node that agrees. That holds as far as values reached."""
    body = visit.body
    if visit.unreachable or not visit.taken:
        proof = Proof(gap=Gap(Reason.UNREACHABLE)) if visit.unreachable else UNTAKEN
        return [(about, proof) for about in (Branch(body.holder, body.name), *inside(body))]
    if references is None or references.trace.refusals:
        return [*((about, UNTAKEN) for about in inside(body)), *((about, WITH_HOLDER) for about in _sure_to_run(body))]
    reach = Reach(body, references.values)
    proofs: list[tuple[About, Proof]] = [(Branch(body.holder, body.name), WITH_HOLDER)]
    proofs += [(node, Proof(gap=gap) if (gap := reach.gap(node)) else WITH_HOLDER) for node in body.live]

    def follow(inner: Visit) -> Values | None:
        theirs = _references_of(inner, references) if inner.taken else None
        proofs.extend(_through_holder(inner, theirs))
        return theirs.values if theirs else None

    for node in (node for node in body.live if node.bodies):
        Visits(references.space, node, references.values, TRIPS).workload().run(follow)
    return proofs


def _sure_to_run(body: Body) -> list[About]:
    nested = [inner for node in body.live if not (node.condition or node.op == "Loop") for inner in node.bodies]
    return [Branch(body.holder, body.name), *body.live, *(about for each in nested for about in _sure_to_run(each))]
