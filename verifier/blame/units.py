"""Checks each unit alone, on right inputs. An error then can't spread, and one build finds all independent faults."""

from collections.abc import Callable
from dataclasses import replace

from opblame.converters.process.runtime import Failure, Run
from opblame.verifier.blame.inquiry import Deviation, Inquiry
from opblame.verifier.blame.subject import STATIC, Comparison, Mismatch, Subject
from opblame.verifier.execution.runner import has_all
from opblame.verifier.graph.structure import Node, Piece, with_inner
from opblame.verifier.judging.ambiguity import is_all_open
from opblame.verifier.judging.comparator import is_drowned
from opblame.verifier.judging.visits import LOOPS
from opblame.verifier.results.obligations import Proof
from opblame.verifier.schema.reasons import Gap, Reason

AT_FAULT = Gap(Reason.AT_FAULT)
UNKNOWN_RESULTS = (Reason.NO_REFERENCE, Reason.REJECTED, Reason.AFTER_FAULT)
NEIGHBOURHOODS = ((1, 0), (0, 1), (1, 1), (2, 2))
"""How many steps before a unit and after it."""


def check_units(inquiry: Inquiry) -> None:
    subject = inquiry.subject
    _set_aside_unchecked(inquiry)
    _set_aside_known(inquiry)
    guilty = inquiry.guilty
    suspects: dict[Piece, tuple[Run, Comparison]] = {}
    failures: dict[Piece, Failure] = {}
    for unit, outcome in subject.alone([unit for unit in inquiry.units if unit not in inquiry.proofs]):
        if isinstance(outcome, Failure):
            failures[unit] = outcome
        elif missing := [name for name in unit.outputs if name not in outcome.outputs]:
            gap = subject.excuse(unit, outcome, guilty) or Gap(Reason.NOT_EVALUATED, outcome.why_missing(missing[0]))
            inquiry.proofs[unit] = Proof(gap=gap)
        elif (comparison := subject.compare(unit, outcome)).difference.agrees:
            _conclude(inquiry, unit, outcome, comparison, guilty)
        else:
            suspects[unit] = outcome, comparison
    subject.consult(list(suspects))
    for unit in filter(suspects.__contains__, inquiry.units):
        _conclude(inquiry, unit, *suspects.pop(unit), guilty)
    _settle_failures(inquiry, failures, guilty)
    units = {node: unit for unit in inquiry.units for node in subject.nodes(unit)}
    for warning in subject.warnings(inquiry.results):
        inquiry.report(warning, [units[node] for node in warning.nodes if warning.harms and node in units])


def _set_aside_unchecked(inquiry: Inquiry) -> None:
    subject = inquiry.subject
    for piece, gap in subject.unchecked().items():
        inquiry.proofs[piece] = Proof(gap=gap)
        if gap.reason in UNKNOWN_RESULTS:
            inquiry.unknown.update(piece.nodes[-1:])
        # With no reference for an op, all that can be learnt is whether the target builds it.
        if gap.reason == Reason.NO_REFERENCE and piece.outputs and isinstance(inquiry.whole, Failure):
            outcome = subject.together(piece, STATIC, subject.values)
            if isinstance(outcome, Failure) and outcome.phase != "run":
                inquiry.proofs[piece] = Proof(gap=AT_FAULT)
                inquiry.report(subject.accuse(piece, outcome), [piece])


def _set_aside_known(inquiry: Inquiry) -> None:
    """A unit that is known to be wrong alone is not run again. One of a known group is, as it might be both."""
    finding_on = {node: finding for finding in inquiry.known for node in finding.nodes}
    members: dict[object, list[Piece]] = {}
    for unit in inquiry.units if finding_on else ():
        nodes = inquiry.subject.nodes(unit)
        for finding in {finding_on[node] for node in nodes if node in finding_on}:
            if finding.variant:
                members.setdefault(finding, []).append(unit)
            else:
                inquiry.deviations.append(Deviation((unit,), finding))
                if set(nodes) <= set(finding.nodes):
                    inquiry.proofs[unit] = Proof(gap=AT_FAULT)
    inquiry.deviations += [Deviation(tuple(members[each]), each) for each in inquiry.known if each in members]


def _conclude(inquiry: Inquiry, unit: Piece, run: Run, comparison: Comparison, guilty: set[Node]) -> None:
    comparison = inquiry.subject.review(unit, run, comparison, guilty)
    difference, gap, masks = comparison.difference, comparison.gap, comparison.masks
    inquiry.masks |= masks
    for warning in comparison.warnings:
        inquiry.report(warning, [unit] if warning.harms or not difference.agrees else [])
    if difference.agrees:
        if not gap and all(is_all_open(name, masks) for name in unit.outputs):
            gap = Gap(Reason.RANDOM)
        elif not (gap or masks) and difference.score == 1 and _is_chaotic(inquiry.subject, unit, run):
            gap = Gap(Reason.CHAOTIC)
        inquiry.proofs[unit] = Proof(gap=gap) if gap else Proof(difference)
        if not masks:
            inquiry.settled.add(unit)
    elif gap:
        inquiry.proofs[unit] = Proof(difference if comparison.warnings else None, gap)
        if gap.reason == Reason.DISPUTED:
            inquiry.unknown.update(unit.nodes[-1:])
    else:
        finding = inquiry.subject.accuse(unit, Mismatch(run, difference))
        inquiry.proofs[unit] = Proof(difference, AT_FAULT)
        inquiry.report(finding, [unit])
        guilty.update(finding.nodes if finding.severity == "error" else ())


def _is_chaotic(subject: Subject, unit: Piece, run: Run) -> bool:
    """Whether what was excused as a loop's rounding is as large as its result. A wrong trip count would be too."""
    pairs = [(subject.values[name], run.outputs[name]) for name in unit.outputs]
    return any(node.op in LOOPS for node in with_inner(unit.nodes)) and any(is_drowned(*pair) for pair in pairs)


def _settle_failures(inquiry: Inquiry, failures: dict[Piece, Failure], guilty: set[Node]) -> None:
    subject = inquiry.subject
    if not subject.composed:
        _retry_with_neighbours(inquiry, failures, guilty)
    for unit in filter(failures.__contains__, inquiry.units):
        if gap := subject.excuse(unit, failures[unit], guilty):
            inquiry.proofs[unit] = Proof(gap=gap)
        elif inquiry.builds:
            inquiry.proofs[unit] = Proof(gap=Gap(Reason.ONLY_IN_MODEL, subject.title))
            inquiry.settled.add(unit)  # It may still be part of a group that is wrong.
        else:
            finding = subject.accuse(unit, failures[unit])
            inquiry.proofs[unit] = Proof(gap=AT_FAULT)
            inquiry.report(finding, [unit])
            guilty.update(finding.nodes)


def _retry_with_neighbours(inquiry: Inquiry, failures: dict[Piece, Failure], guilty: set[Node]) -> None:
    """Some ops are only valid beside another, such as a quantiser beside its dequantiser."""
    subject, joiner = inquiry.subject, inquiry.joiner
    for before, after in NEIGHBOURHOODS if subject.variants else ():
        joined = {}
        for unit, failure in failures.items():
            if inquiry.builds or (failure.phase in ("build", "run") and before < 2):
                near = {*_steps_from(joiner.before, unit, before), *_steps_from(joiner.after, unit, after)}
                if near := {each for each in near if each in inquiry.settled or each in failures}:
                    joined[unit] = joiner.join(sorted({unit, *near}, key=lambda each: each.nodes[-1].index))
        outcomes = dict(subject.alone(list(dict.fromkeys(joined.values())))) if joined else {}
        for unit, piece in joined.items():
            if has_all(run := outcomes[piece], piece):
                comparison = subject.compare(piece, run)
                if comparison.difference.agrees and not comparison.masks:
                    _conclude(inquiry, unit, replace(run, warnings=[]), comparison, guilty)
                    del failures[unit]


def _steps_from(step: Callable[[Piece], list[Piece]], unit: Piece, steps: int) -> set[Piece]:
    return {found for near in step(unit) for found in (near, *_steps_from(step, near, steps - 1))} if steps else set()
