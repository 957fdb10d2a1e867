"""Looks among the units that are right alone for groups that are wrong together, until the rest is clean."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from opblame.converters.process.runtime import Failure
from opblame.verifier.blame.inquiry import Inquiry
from opblame.verifier.blame.search import Group, Search, shrink
from opblame.verifier.blame.subject import Mismatch, Symptom
from opblame.verifier.execution.runner import has_all
from opblame.verifier.graph.structure import Piece
from opblame.verifier.judging.ambiguity import is_all_open
from opblame.verifier.judging.comparator import is_drowned
from opblame.verifier.results.findings import Variant
from opblame.verifier.schema.reasons import Gap, Reason

OVERLAP = 8
"""The units that a stretch reaches into the next, so that a fusion lies whole in one."""
OUT_OF_TIME = ". The time for searching ran out, so fewer of these nodes may be enough (--search-seconds)"


def check_groups(inquiry: Inquiry) -> None:
    subject = inquiry.subject
    inquiry.on_step("groups")
    if not subject.variants:
        inquiry.rest_doubt = Gap(Reason.HIDDEN_BY_ERROR, f"{subject.title} can't run the rest of the model apart")
    # Open elements may spread over all that follows, so the units that leave some are first left out.
    # Only a target that fuses them can make them wrong together.
    partly_open = {
        unit
        for unit, proof in inquiry.proofs.items()
        if (proof.compares or proof.gap == Gap(Reason.RANDOM)) and subject.ambiguity.seeds(unit.nodes)
    }
    is_telling = partly_open and not subject.composed and not _shows_nothing(inquiry, inquiry.settled | partly_open)
    extras = (set[Piece](), partly_open) if is_telling else (set[Piece](),)
    for variant in subject.variants:
        for also, grave in product(extras, (True, False) if subject.rounds_elsewhere else (False,)):
            # A warning that has done no harm so far leaves its unit in the search, where it may.
            found = (each for each in inquiry.deviations if inquiry.is_error(each.finding) or each.finding.variant)
            chosen = (inquiry.settled | also).difference(*(each.units for each in found))
            if rest := [unit for unit in inquiry.units if unit in chosen and unit.nodes]:
                _GroupCheck(inquiry, variant, grave).run(rest)


def _shows_nothing(inquiry: Inquiry, units: set[Piece]) -> bool:
    """Whether they are only the untouched model again, in which nothing was found and no value can be compared."""
    if not inquiry.builds or inquiry.wrong_outputs or inquiry.deviations or not units.issuperset(inquiry.units):
        return False
    return all(is_all_open(name, inquiry.spread_masks) for name in inquiry.joiner.join(inquiry.units).outputs)


def is_right_in_stretches(inquiry: Inquiry) -> bool:
    """For a model that amplifies rounding. Overlapping parts of it, short enough not to, stand in for its outputs."""
    subject = inquiry.subject
    units = [unit for unit in inquiry.units if unit in inquiry.settled and unit.nodes]
    checks = (_GroupCheck(inquiry, variant, grave=False) for variant in subject.variants)
    return bool(units and subject.variants and subject.narrows) and all(
        check.in_stretches(part) for check in checks for part in _halves(units) or [units]
    )


def _halves(units: list[Piece]) -> list[list[Piece]]:
    middle = len(units) // 2
    return [units[: middle + OVERLAP], units[middle - OVERLAP :]] if len(units) > 3 * OVERLAP else []


@dataclass
class _GroupCheck:
    inquiry: Inquiry
    variant: Variant
    grave: bool
    """Pass over what other rounding explains, or the search would narrow a fault down to that."""

    def __post_init__(self) -> None:
        # A piece with dynamic axes may be refused only because it was cut out of what sets them.
        is_explained = self.variant.dynamic and bool(self.inquiry.errors)
        self._blames_failures = not (self.inquiry.builds or self.inquiry.subject.composed or is_explained)
        self._unproved: set[Piece] = set()
        """The pieces that gave no symptom because they gave no result."""

    def run(self, rest: list[Piece]) -> None:
        inquiry, joiner = self.inquiry, self.inquiry.joiner
        if not inquiry.subject.narrows:
            if inquiry.errors and (self._symptom(joiner.join(rest)) or self._unproved):
                inquiry.rest_doubt = Gap(Reason.HIDDEN_BY_ERROR, "the rest of the model is not right on its own")
            return
        search, found = Search(joiner, self._symptom, inquiry.budget), set[Piece]()
        for group in search.groups(rest):
            self._report(group)
            inquiry.on_step("groups")
            found.update(group.units)
            if not group.smallest or search.unfinished:
                break
        else:
            rest = [unit for unit in rest if unit not in found]
            # Where the untouched model runs, it tells of dynamic shapes itself, by whether a replay accounts for it.
            if rest and joiner.join(rest) in self._unproved and not (self.variant.dynamic and inquiry.builds):
                detail = f"{inquiry.subject.title} does not run the rest of the model apart"
                inquiry.rest_doubt = Gap(Reason.HIDDEN_BY_ERROR, detail)
            if not search.unfinished:
                return
        inquiry.rest_doubt = Gap(Reason.OUT_OF_TIME)
        inquiry.results.obstacles.append(inquiry.rest_doubt)

    def in_stretches(self, units: list[Piece]) -> bool:
        subject, piece = self.inquiry.subject, self.inquiry.joiner.join(units)
        self.inquiry.on_step("groups")
        if not has_all(outcome := subject.together(piece, self.variant, subject.values), piece):
            return False
        if (comparison := subject.compare(piece, outcome)).gap:
            return False
        if not comparison.difference.agrees:
            self.run(units)
            return False
        pairs = ((subject.values[name], outcome.outputs[name]) for name in piece.outputs)
        if comparison.difference.score < 1 or not any(is_drowned(*pair) for pair in pairs):
            return True
        return bool(halves := _halves(units)) and all(map(self.in_stretches, halves))

    def _symptom(self, piece: Piece, variant: Variant | None = None) -> Symptom | None:
        subject = self.inquiry.subject
        outcome = subject.together(piece, variant or self.variant, subject.values)
        if isinstance(outcome, Failure) and self._blames_failures:
            return outcome
        given = () if isinstance(outcome, Failure) else tuple(filter(outcome.outputs.__contains__, piece.outputs))
        if len(given) < len(piece.outputs):
            self._unproved.add(piece)
        if isinstance(outcome, Failure) or not given:
            return None
        comparison = subject.compare(replace(piece, outputs=given), outcome)
        if comparison.gap:
            self._unproved.add(piece)
        elif comparison.difference.agrees and not (comparison.masks or self.inquiry.builds):
            for name in filter(subject.outputs.__contains__, given):
                self.inquiry.right_apart.setdefault(name, (outcome.outputs[name], comparison.difference))
        if (
            comparison.gap
            or comparison.difference.agrees
            or (self.grave and subject.only_skips_rounding(piece, outcome))
        ):
            return None
        return Mismatch(outcome, comparison.difference)

    def _report(self, group: Group[Symptom]) -> None:
        inquiry = self.inquiry
        variant, group = self._without_bystanders(group)
        finding = inquiry.subject.accuse(group.piece, group.symptom, variant)
        lead = (
            "Each is right alone, but together" if len(group.units) > 1 else "It is right alone, but between other ops"
        )
        lead = "With dynamic shapes" if variant.dynamic else lead
        finding.message = f"{lead}{',' if isinstance(group.symptom, Failure) else ':'} {finding.message}"
        if not group.smallest:
            finding.message += OUT_OF_TIME
        finding.variant = variant
        # A shape that was wrong but harmless so far is the cause, and the ops that trip over it are its victims.
        causes = [
            each.finding
            for each in inquiry.deviations
            if finding.kind in ("shape", "unsupported") and each.finding.kind == "shape" and each.finding.harms
            if set(each.units) <= set(group.units)
        ]
        for cause in causes:
            cause.escalate(f"With {', '.join(node.name for node in finding.nodes)}: {finding.message}")
        if not causes:
            inquiry.report(finding, group.units)

    def _without_bystanders(self, group: Group[Symptom]) -> tuple[Variant, Group[Symptom]]:
        """Drop the nodes that are only needed because the fault needs some node there."""
        if not (self.inquiry.subject.spares_edges and group.smallest):
            return self.variant, group
        padded, joiner = replace(self.variant, padded=True), self.inquiry.joiner

        def symptom(units: Sequence[Piece]) -> Symptom | None:
            found = self._symptom(joiner.join(units), padded)
            return found if type(found) is type(group.symptom) else None

        units = tuple(shrink(group.units, lambda units: symptom(units) is not None))
        if len(units) < len(group.units) and (found := symptom(units)):
            return padded, Group(units, joiner.join(units), found, smallest=True)
        return self.variant, group
