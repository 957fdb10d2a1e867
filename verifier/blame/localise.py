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
    inquiry = open_inquiry(subject, budget, known)
    check_ops(inquiry)
    return check_rest(inquiry, known, compared)


def open_inquiry(subject: Subject, budget: Budget, known: Sequence[Finding]) -> Inquiry:
    """For a caller that takes the two steps itself, so as to check each op of several subjects before any group."""
    level = subject.reach.graph if isinstance(subject.reach.graph, Body) else None
    here = [each for each in known if any(node.body is level for node in each.nodes) or not (each.nodes or level)]
    return Inquiry(subject, budget, here)


def check_ops(inquiry: Inquiry) -> None:
    if obstacle := inquiry.subject.obstacle():
        inquiry.results.obstacles.append(obstacle)
        inquiry.is_closed = True
    else:
        check_units(inquiry)


def check_rest(inquiry: Inquiry, known: Sequence[Finding], compared: Container[About]) -> SampleResults:
    if inquiry.is_closed:
        return inquiry.results
    inquiry.results.whole = inquiry.whole
    inquiry.on_step("outputs")
    if isinstance(inquiry.whole, Failure):
        explain_failure(inquiry, inquiry.whole)
    else:
        outputs = OutputCheck(inquiry, inquiry.whole)
        if not outputs.all_agree():
            check_groups(inquiry)
        outputs.conclude()
    inquiry.subject.conclude(inquiry.results)
    inquiry.close()
    inquiry.on_step("ops")
    if not inquiry.results.obstacles:
        check_bodies(inquiry, lambda inner, found: localise(inner, inquiry.budget, found, compared), known, compared)
    return inquiry.results
