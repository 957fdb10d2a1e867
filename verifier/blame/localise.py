"""The one search for blame: the whole, each op on right inputs, groups, and the bodies of nodes."""

from collections.abc import Container, Sequence

from opblame.converters.process.runtime import Failure
from opblame.verifier.blame.bodies import check_bodies
from opblame.verifier.blame.groups import check_groups
from opblame.verifier.blame.inquiry import Inquiry
from opblame.verifier.blame.outputs import OutputCheck, explain_failure
from opblame.verifier.blame.search import Budget
from opblame.verifier.blame.subject import Subject
from opblame.verifier.blame.units import check_units
from opblame.verifier.graph.structure import Body
from opblame.verifier.results.findings import Finding
from opblame.verifier.results.obligations import About
from opblame.verifier.results.target_results import SampleResults


def localise(
    subject: Subject, budget: Budget, known: Sequence[Finding] = (), compared: Container[About] = ()
) -> SampleResults:
    """The findings on one sample, and what it proves. `known` and `compared` are of earlier samples."""
    level = subject.reach.graph if isinstance(subject.reach.graph, Body) else None
    here = [each for each in known if any(node.body is level for node in each.nodes) or not (each.nodes or level)]
    inquiry = _inquire(subject, budget, here)
    if not inquiry.results.obstacles:
        check_bodies(inquiry, lambda inner, found: localise(inner, budget, found, compared), known, compared)
    return inquiry.results


def _inquire(subject: Subject, budget: Budget, known: Sequence[Finding]) -> Inquiry:
    inquiry = Inquiry(subject, budget, known)
    if obstacle := subject.obstacle():
        inquiry.results.obstacles.append(obstacle)
        return inquiry
    check_units(inquiry)
    inquiry.results.whole = inquiry.whole
    if isinstance(inquiry.whole, Failure):
        explain_failure(inquiry, inquiry.whole)
    else:
        outputs = OutputCheck(inquiry, inquiry.whole)
        if not outputs.all_agree():
            check_groups(inquiry)
        outputs.conclude()
    subject.conclude(inquiry.results)
    inquiry.close()
    return inquiry
