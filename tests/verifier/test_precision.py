import numpy as np
import pytest

from tests.models import normal, parse
from tests.verifier.checks import assert_reproduces, blamed, verify
from tests.verifier.test_converted import IMAGES, network

NORM = """g ({0}[2,8] x) => ({0}[2,8] y) {{
    n = Neg(x) square = Mul(n, n) mean = ReduceMean<axes = [-1]>(square) root = Sqrt(mean)
    unit = Div(n, root) y = Tanh(unit)
}}"""
LARGE = 400 * normal(2, 8)


@pytest.mark.parametrize(
    ("precision", "target"),
    [
        ("fp16", "onnxruntime"),
        ("fp16", "tensorrt-network"),
        ("bf16", "onnxruntime"),
        ("bf16", "tensorrt-network"),
        ("tf32", "openvino"),
    ],
)
def test_a_healthy_model_passes(precision, target):
    report = verify(network(), IMAGES, target, precision=precision)
    assert (report.verdict, report.findings) == ("pass", [])
    assert next(output.atol_needed for output in report.outputs if output.target == "onnx") > 1e-4


def test_the_first_op_to_overflow_is_named_with_what_to_keep(tmp_path):
    report = verify(parse(NORM.format("float"), 17), {"x": LARGE}, precision="fp16", repro=tmp_path)
    (finding,) = report.findings
    assert (finding.severity, finding.stage, finding.nodes) == ("error", "precision", ["square"])
    assert "overflows" in finding.message
    assert finding.remedy.endswith("float32: square, mean, root")
    assert_reproduces(tmp_path, finding)


def test_bf16_has_the_range():
    assert verify(parse(NORM.format("float"), 17), {"x": LARGE}, precision="bf16").verdict == "pass"


def test_an_overflow_in_a_model_given_in_fp16(tmp_path):
    report = verify(parse(NORM.format("float16"), 17), {"x": LARGE.astype(np.float16)}, repro=tmp_path)
    assert blamed(report) == [["square"]]
    assert_reproduces(tmp_path, report.findings[0])


def test_an_overflow_that_reaches_no_output_is_a_warning():
    graph = "g (float[8] x) => (float[8] y) { square = Mul(x, x) y = Tanh(square) }"
    report = verify(parse(graph), {"x": 400 * normal(8)}, precision="fp16")
    assert (report.verdict, blamed(report, "warning")) == ("pass", [["square"]])


def test_an_epsilon_that_underflows_makes_a_nan():
    graph = "g (float[4] x) => (float[4] y) <float eps = {1e-12}> { a = Abs(x) guard = Add(a, eps) y = Div(x, guard) }"
    (finding,) = verify(parse(graph), {"x": np.float32([0, 1, 2, 3])}, precision="fp16").findings
    assert (finding.nodes, finding.kind) == (["y"], "nan")
    assert finding.remedy.endswith("float32: guard, y")


def test_a_mask_that_becomes_minus_infinity_is_no_fault():
    graph = """g (float[2,3] x) => (float[2,3] y) <float[3] mask = {0, 0, -3.4028235e38}> {
        hide = Add(x, mask) y = Softmax(hide)
    }"""
    report = verify(parse(graph), {"x": np.float32([[1, 2, -40], [0.5, 1, -50]])}, precision="fp16")
    assert (report.verdict, report.findings) == ("pass", [])


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_sample_that_the_model_rejects_is_no_fault_of_a_target(precision):
    model = parse("g (int64[2] ids) => (float[2, 4] y) { e = Gather(table, ids) y = Tanh(e) }", table=normal(10, 4))
    report = verify(model, [{"ids": np.int64([1, last])} for last in (2, 99)], precision=precision)
    assert (report.verdict, report.findings) == ("incomplete", [])
    assert [bool(sample.rejected) for sample in report.samples] == [False, True]
