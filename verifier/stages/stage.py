"""What all stages share: results that grow from sample to sample, and one budget for searching."""

from collections.abc import Callable
from dataclasses import dataclass, field

from opblame.verifier.blame.inquiry import Inquiry
from opblame.verifier.blame.localise import check_ops, check_rest, open_inquiry
from opblame.verifier.blame.search import Budget
from opblame.verifier.blame.subject import Subject
from opblame.verifier.numerics.compare import Tolerance
from opblame.verifier.results.findings import Finding
from opblame.verifier.results.target_results import SampleResults, TargetResults
from opblame.verifier.schema.options import Options

Progress = Callable[[str], None]


def user_tolerance(options: Options) -> Tolerance | None:
    """What the user allows of the outputs, in place of the derived tolerance."""
    atol, rtol = options.atol, options.rtol
    return None if atol is None and rtol is None else Tolerance(relative=rtol or 0, absolute=atol or 0)


@dataclass
class Stage:
    results: TargetResults
    options: Options
    budget: Budget = field(init=False)
    _begun: Inquiry | None = field(init=False, default=None)

    def __post_init__(self) -> None:
        self.budget = Budget(self.options.search_seconds)

    @property
    def tolerance(self) -> Tolerance | None:
        return user_tolerance(self.options)

    def begin(self, subject: Subject) -> Inquiry:
        """Check each op. `localise` goes on from there."""
        self._begun = inquiry = open_inquiry(subject, self.budget, self.results.known(subject.probe))
        self.results.under_way, inquiry.on_step = inquiry, self.results.on_step
        check_ops(inquiry)
        return inquiry

    def localise(self, subject: Subject) -> SampleResults:
        inquiry = self._begun if self._begun and self._begun.subject is subject else self.begin(subject)
        self._begun = None
        return check_rest(inquiry, self.results.known(subject.probe), self.results.obligations.compared)

    def news(self, found: SampleResults, probe: bool) -> list[Finding]:
        """The findings that no earlier sample has shown, which alone are worth looking for a remedy."""
        known = {node for finding in self.results.known(probe) for node in finding.nodes}
        return [finding for finding in found.findings if not finding.nodes or not known.issuperset(finding.nodes)]
