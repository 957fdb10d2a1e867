import pytest

from tests.models import normal
from tests.upstream.runtimes import (
    CASES,
    DOUBLES_AS_FLOATS,
    ONLY_ON_A_PROBE,
    OUTVOTED_REFERENCE,
    PARSER_REFUSALS,
    trilu,
)
from tests.verifier.checks import assert_reproduces, blamed, verify


def only_finding(case, **options):
    report = verify(case.model(), case.inputs, case.target, **options)
    (finding,) = report.findings
    assert (finding.severity, finding.nodes, finding.stage, finding.kind) == (
        case.severity,
        case.nodes,
        case.stage,
        case.kind,
    )
    assert case.remedy in finding.remedy
    assert case.says in finding.message
    assert report.verdict == ("fail" if case.severity == "error" else "pass")
    return finding


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_fault_is_named_and_reproduced(case, tmp_path):
    assert_reproduces(tmp_path, only_finding(case, repro=tmp_path))


def test_a_wrong_reference_is_outvoted():
    assert only_finding(OUTVOTED_REFERENCE).severity == "warning"


def test_tensorrt_computing_doubles_as_floats_is_one_finding():
    assert len(only_finding(DOUBLES_AS_FLOATS).nodes) > 1


def test_only_a_probe_shows_it_so_it_is_a_warning():
    case = ONLY_ON_A_PROBE
    report = verify(case.model(), target=case.target)
    assert report.verdict == "pass"
    (finding,) = [finding for finding in report.findings if set(case.nodes) <= set(finding.nodes)]
    assert finding.sample.startswith("probe")


def test_one_run_lists_every_op_that_tensorrt_refuses():
    case = PARSER_REFUSALS
    report = verify(case.model(), case.inputs, case.target)
    assert sorted(blamed(report)) == [[node] for node in case.nodes]
    assert next(finding.layers for finding in report.findings if finding.kind == case.kind)


def test_a_fault_of_the_parser_is_found_with_or_without_a_gpu(tmp_path):
    assert blamed(verify(trilu(tmp_path), {"x": normal(4, 4)}, "tensorrt")) == [["mask"]]
