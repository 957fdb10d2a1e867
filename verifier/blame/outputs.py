"""Judges the untouched artifact. Only an error on one of its ancestors explains a wrong output."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property

from opblame.converters.process.runtime import Failure, Run
from opblame.converters.process.tensors import Tensor
from opblame.verifier.blame.groups import check_groups, is_right_in_stretches
from opblame.verifier.blame.inquiry import Inquiry
from opblame.verifier.blame.replay import replay
from opblame.verifier.blame.subject import Mismatch
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Body, Piece
from opblame.verifier.judging.ambiguity import is_all_open, overlay
from opblame.verifier.judging.comparator import is_drowned
from opblame.verifier.judging.noise import LARGE_PIECE
from opblame.verifier.numerics.compare import Difference, compare, largest_value, needed_tolerance
from opblame.verifier.results.findings import REFUSALS, Finding
from opblame.verifier.results.obligations import Output, Proof
from opblame.verifier.schema.reasons import Caveat, Effect, Gap, Reason
from opblame.verifier.schema.report import OutputResult

AT_FAULT = Gap(Reason.AT_FAULT)
BEHIND_UNCHECKED = Gap(Reason.BEHIND_UNCHECKED)


class OutputCheck:
    def __init__(self, inquiry: Inquiry, whole: Run) -> None:
        self.inquiry = inquiry
        self.subject = subject = inquiry.subject
        self.whole = whole
        self.masks = inquiry.spread_masks
        self.gaps: dict[str, Gap] = {}
        unknown = subject.graph.tainted(inquiry.unknown)
        for name in subject.outputs:
            if name in unknown:
                self.gaps[name] = BEHIND_UNCHECKED
            elif name not in subject.values or name not in whole.outputs:
                self.gaps[name] = Gap(Reason.NOT_EVALUATED, whole.why_missing(name))
        names = [name for name in subject.outputs if name not in self.gaps]
        self.differences = self._compare(names, subject.values, subject.tolerance is not None)
        self.wrong = [name for name in names if not self.differences[name].agrees]
        inquiry.wrong_outputs.update(self.wrong)

    def all_agree(self) -> bool:
        """In every element. Then no group of nodes can have a fault that matters on this sample."""
        return not (self.wrong or self.gaps or any(name in self.masks for name in self.differences))

    def conclude(self) -> None:
        """Once the groups have been searched."""
        inquiry, subject = self.inquiry, self.subject
        self._account_for_wrong()
        any_values = any(subject.values[name].size for name in self.differences)
        for name, label in subject.outputs.items():
            difference, gap = self.differences.get(name), self.gaps.get(name)
            if difference:
                self._record(name, label, difference)
            if not gap and is_all_open(name, self.masks):
                gap = self._of_random(name)
            elif not gap and difference and self._is_chaotic(name, difference):
                inquiry.results.chaotic.add(label)
                gap = None if self._is_right_in_parts else Gap(Reason.CHAOTIC)
            gap = gap or (subject.reach.gap_in([label]) if any_values else Gap(Reason.EMPTY))
            inquiry.results.proofs.append((Output(label), Proof(None if gap else difference, gap)))
        harmless = [finding for finding in inquiry.results.findings if finding.caveat == Caveat.HARMLESS_LOSS]
        for finding in harmless:
            finding.message += "; no output shows it"
        inquiry.within_tolerance = bool(subject.tolerance) and self.all_agree()
        for finding in inquiry.results.errors if inquiry.within_tolerance else ():
            finding.tolerate()

    @cached_property
    def _is_right_in_parts(self) -> bool:
        return is_right_in_stretches(self.inquiry)

    def _is_chaotic(self, name: str, difference: Difference) -> bool:
        """Whether a long way of ops has been excused an error as large as the output. A wrong fusion would be too."""
        subject = self.subject
        want, is_excused = subject.values[name], difference.score == 1 and not subject.tolerance
        if not (is_excused and floats.is_float(want.dtype)):
            return False
        return len(self._piece([name]).nodes) >= LARGE_PIECE and is_drowned(want, self._given(name))

    def _given(self, name: str) -> Tensor:
        """With the expected values in its open elements."""
        return overlay(self.subject.folder, self.subject.values, {name: self.whole.outputs[name]}, self.masks)[name]

    def _of_random(self, name: str) -> Gap:
        """It shows nothing itself, so the groups stand in for it. Those that hold an op at fault were not tried."""
        subject, inquiry = self.subject, self.inquiry
        if not subject.variants:
            return Gap(Reason.RANDOM)
        if not subject.composed and name in self._behind(inquiry.errors):
            return Gap(Reason.HIDDEN_BY_ERROR, "it is random, and can't show what the errors before it do")
        return BEHIND_UNCHECKED if inquiry.rest_doubt else Gap(Reason.RANDOM)

    def _compare(self, names: Collection[str], expected: Mapping[str, Tensor], own: bool) -> dict[str, Difference]:
        """With `own`, by the user's tolerance."""
        subject = self.subject
        run = replace(self.whole, outputs=overlay(subject.folder, expected, self.whole.outputs, self.masks))
        if own and subject.tolerance:
            return {name: compare(name, expected[name], run.outputs[name], subject.tolerance) for name in names}
        # Measuring the model's rounding noise takes several runs, which an output behind an error is not worth.
        hopeless = self._behind(self.inquiry.errors) if expected is subject.values else set()
        differences: dict[str, Difference] = {}
        for patient in (True, False):
            if some := [name for name in names if (name not in hopeless) == patient]:
                differences |= subject.compare_outputs(self._piece(some), run, expected, patient)
        return differences

    def _account_for_wrong(self) -> None:
        inquiry, wrong = self.inquiry, self.wrong
        warned = [each.finding for each in inquiry.deviations if not inquiry.is_error(each.finding)]
        if conceded := set(wrong) & self._behind(warned):
            piece = self._piece([name for name in wrong if name in conceded])
            if not self.subject.tolerance and self.subject.concedes(piece, self.whole, warned):
                self.gaps |= dict.fromkeys(conceded, Gap(Reason.ADMISSIBLE))
                inquiry.wrong_outputs -= conceded
        wrong = [name for name in wrong if name not in self.gaps]
        self._escalate([finding for finding in warned if finding.harms], wrong)
        after_error = self._behind(inquiry.errors)
        self.gaps |= self._hidden([name for name in wrong if name in after_error])
        in_doubt = after_error & self._behind(finding for finding in warned if finding.harms and finding.caveat)
        doubt = Gap(Reason.HIDDEN_BY_ERROR, "it is wrong behind both an error and a warning")
        self.gaps |= dict.fromkeys(in_doubt.intersection(wrong), doubt)
        after_warning = set() if self.subject.tolerance else self._behind(f for f in warned if not f.harms)
        admissible = [name for name in wrong if name not in self.gaps and name in after_warning]
        self.gaps |= dict.fromkeys(self._as_replayed(admissible), Gap(Reason.ADMISSIBLE))
        if unexplained := [name for name in wrong if name not in self.gaps]:
            worst = Difference.worst_of(self.differences[name] for name in unexplained)
            why = "wrong, though no part of the model is when cut out" if inquiry.units else "wrong"
            why = "beyond the tolerance that you set" if self.subject.tolerance else why
            worst = replace(worst, message=f"An output is {why}: {worst.message}")
            inquiry.report(finding := self.subject.accuse(None, Mismatch(self.whole, worst)))
            cause = "the op named may be only one of several causes" if finding.nodes else "no op was singled out"
            self.gaps |= dict.fromkeys(unexplained, Gap(Reason.HIDDEN_BY_ERROR, cause) if inquiry.units else AT_FAULT)

    def _escalate(self, warnings: list[Finding], wrong: list[str]) -> None:
        """Behind an error, only an output that is wrong in the very way that a warning says is put down to that."""
        after_error = self._behind(self.inquiry.errors) if warnings and wrong else set()
        for finding in warnings if wrong else ():
            behind = self._behind([finding])
            for name in filter(behind.__contains__, wrong):
                difference = self.differences[name]
                if difference.kind in finding.harms and (name not in after_error or difference.kind == finding.kind):
                    finding.escalate(f"At the output {self.subject.outputs[name]}: {difference.message}")

    def _hidden(self, names: list[str]) -> dict[str, Gap]:
        """Of outputs behind an error. Each stays open unless that error is shown to be all that is wrong with it."""
        inquiry = self.inquiry
        if self.subject.composed or inquiry.rest_doubt:
            return dict.fromkeys(names, inquiry.rest_doubt or AT_FAULT)
        explained = self._as_replayed(names)
        doubt = Gap(Reason.HIDDEN_BY_ERROR, "the errors found do not account for its values")
        return {name: AT_FAULT if name in explained else doubt for name in names}

    def _as_replayed(self, names: list[str]) -> list[str]:
        """Those of the outputs that the findings account for."""
        if self.subject.probe or not names:
            return names
        if not (predicted := replay(self.inquiry, names)):
            return []
        differences = self._compare(names, predicted, own=False)
        return [name for name in names if differences[name].agrees and not _is_wiped_out(predicted[name])]

    def _behind(self, findings: Iterable[Finding]) -> set[str]:
        chosen = set(findings)
        units = [unit for each in self.inquiry.deviations if each.finding in chosen for unit in each.units]
        nodes = (node for unit in units for node in unit.nodes[-1:])
        return self.subject.graph.tainted(nodes) | {name for unit in units for name in unit.outputs}

    def _piece(self, names: Iterable[str]) -> Piece:
        return self.subject.graph.closure(names, ())

    def _record(self, name: str, label: str, difference: Difference) -> None:
        if is_all_open(name, self.masks):
            return
        subject = self.subject
        want, got = subject.values[name], self._given(name)
        may_differ = subject.composed and floats.is_float(got.dtype)  # A conversion may change the precision.
        is_close_in_type = floats.is_float(want.dtype) and (want.dtype == got.dtype or may_differ)
        comparable = want.structure == got.structure and (difference.agrees or is_close_in_type)
        atol, rtol = needed_tolerance(want, got) if comparable else (None, None)
        row = OutputResult(target="", name=label, agrees=difference.agrees, atol_needed=atol, rtol_needed=rtol)
        if atol is not None and rtol is not None and not difference.agrees:
            row.zeros_pass += ["atol"] if float(atol) >= largest_value(want) else []
            row.zeros_pass += ["rtol"] if float(rtol) >= 1 else []
        self.inquiry.results.outputs.append(row)


def explain_failure(inquiry: Inquiry, failure: Failure) -> None:
    """The untouched artifact is refused or crashes."""
    subject, graph = inquiry.subject, inquiry.subject.graph
    # A refusal, or a wrong shape or type, makes later ops fail too.
    causes = (*REFUSALS, "shape", "dtype")
    victims = {node for finding in inquiry.errors if finding.kind in causes for node in finding.nodes}
    victims |= graph.descendants(victims)
    # What the target names though it took it alone is refused for its dynamic shapes, or no output needs it.
    for node in subject.named_in(failure):
        if node not in victims:
            victims |= {node, *graph.descendants([node])}
            finding = subject.accuse(None, replace(failure, nodes={node.name: failure.nodes[node.key or node.name]}))
            inquiry.report(replace(finding, nodes=(node,)), [unit for unit in inquiry.units if node in unit.nodes])
    check_groups(inquiry)
    explained = [finding for finding in inquiry.errors if finding.kind in causes]
    if not explained:
        inquiry.report(subject.accuse(None, replace(failure, nodes={})))

    # An op that the target lacks can be supplied, as by a plugin. Then it is enough that the rest is right together.
    refusals = [finding for finding in explained if finding.kind in REFUSALS]
    only_lacks_ops = refusals and all(
        each.kind == "unsupported" and each.nodes and not each.variant for each in refusals
    )
    gap = Gap(Reason.HIDDEN_BY_ERROR, "the untouched model gives no outputs")
    # An op that differs in a way that is allowed was left out of the groups, so nothing has shown it beside the rest.
    left_out = any(proof.gap and proof.gap.reason == Reason.ADMISSIBLE for proof in inquiry.proofs.values())
    gap = (inquiry.rest_doubt or AT_FAULT) if only_lacks_ops and not left_out else gap
    inquiry.wrong_outputs.update(subject.outputs if gap.effect != Effect.SETTLED else ())
    inquiry.results.proofs += [(Output(label), Proof(gap=gap)) for label in subject.outputs.values()]
    if gap == AT_FAULT and not subject.composed:
        _record_parts(inquiry, refusals)


def _record_parts(inquiry: Inquiry, refusals: list[Finding]) -> None:
    subject, results = inquiry.subject, inquiry.results
    for name, (got, difference) in inquiry.right_apart.items():
        label, want = subject.outputs[name], subject.values[name]
        atol, rtol = needed_tolerance(want, got) if want.structure == got.structure else (None, None)
        results.proofs.append((Output(label), Proof(difference)))
        results.outputs.append(OutputResult(target="", name=label, agrees=True, atol_needed=atol, rtol_needed=rtol))
    if inquiry.right_apart and not isinstance(subject.graph, Body):
        ops = ", ".join(dict.fromkeys(node.op for finding in refusals for node in finding.nodes))
        results.notes.append(f"Cut at {ops}, the rest was built, run on the reference's results there, and compared.")


def _is_wiped_out(tensor: Tensor) -> bool:
    """Whether an error has left one value in every place, such as NaN or 0, which would hide any other."""
    flat = tensor.array().reshape(-1)
    return flat.size > 1 and bool(((flat == flat[0]) | (flat != flat)).all())
