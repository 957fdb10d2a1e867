"""Ranges of shapes and refusals, with NVIDIA's real parser and builder."""

import shlex
import tomllib

import numpy as np
import pytest

from opblame.ci.gate import outcome_of
from opblame.cli import main
from opblame.converters.tensorrt.gpu import gpu_name
from opblame.verifier.execution.deployment import Profile
from opblame.verifier.graph.structure import Axis, Input
from opblame.verifier.inputs.ranges import Asked, Ranging
from opblame.verifier.pipeline import verify_files
from opblame.verifier.schema import trtexec
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import Options, make_options
from opblame.views import terminal
from tests.models import normal, parse, save
from tests.verifier.checks import assert_reproduces, blamed, verify

TARGET = "tensorrt-network"
SORT = "g (float[n] x) => (float[n] y) { a = Tanh(x) k = Shape(a) [sort] s, i = TopK(a, k) y = Neg(s) }"
ONE_HOT = """g (float[n, 3] x) => (float[] y) {
    best = ArgMax<keepdims = 0>(x) shape = Shape(x) length = Gather(shape, zero)
    hot = OneHot(best, length, off_on) y = MatMul(hot, x)
}"""
NUMBERS = {"zero": np.int64(0), "off_on": np.float32([0, 1])}
DETECTOR = """g (float[1, 6, 4] raw, float[1, 1, 6] scores) => (float[] y) {{
    boxes = {before}(raw) kept = NonMaxSuppression(boxes, scores, most)
    rows = Gather<axis = 1>(kept, two) found = Gather<axis = 1>(boxes, rows) {behind}
}}"""


def network(model, inputs=None, **options):
    return verify(model, inputs, TARGET, **options)


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("input:1x3x224x224,mask:1x8", {"input": [1, 3, 224, 224], "mask": [1, 8]}),
        ("'Input:0':2x3, onnx::Gather_1:4", {"Input:0": [2, 3], "onnx::Gather_1": [4]}),
        ("a:scalar,b:,past.*:1x0", {"a": [], "b": [], "past.*": [1, 0]}),
    ],
)
def test_shapes_are_read_and_written_as_trtexec_does(text, shapes):
    assert make_options(max_shapes=text).max_shapes == shapes
    assert trtexec.parse_shapes(trtexec.write_shapes(shapes)) == shapes


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_shapes": "x=3"}, "Can't read the shapes"),
        ({"max_shapes": "x:-1"}, "Can't read the shapes"),
        ({"max_shapes": "z:3"}, "no input named 'z'"),
        ({"max_shapes": "x:3x3"}, "its rank must be 1"),
        ({"min_shapes": "x:9", "max_shapes": "x:8"}, r"--min-shapes gives x \[9\], past the \[8\]"),
        ({"max_shapes": "x:4"}, "has x:5, which lies outside the range that you gave"),
    ],
)
def test_a_bad_range_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        network(parse(SORT), {"x": normal(5)}, **options)


@pytest.mark.parametrize("mask", ["past + seq", "total"])
def test_a_mask_follows_the_cache_and_other_inputs_their_twins(mask):
    dims = {"ids": ("seq",), "positions": ("?1",), "k.0": ("past",), "k.1": ("past",), "mask": (mask,)}
    inputs = [Input(name, np.dtype("f"), (1, *map(Axis, own))) for name, own in dims.items()]

    def sizes(seq, past):
        return {name: (1, size) for name, size in zip(dims, (seq, seq, past, past, seq + past), strict=True)}

    asked = Asked.of(inputs, Options(max_shapes="k.*:1x512,ids:1x64"))
    chosen = Ranging(inputs, asked, {}, [sizes(5, 0), sizes(1, 5)]).chosen()
    assert chosen.covered == Profile(sizes(1, 0), sizes(5, 0), sizes(64, 512))
    assert chosen.declared == Profile(sizes(5, 0), sizes(5, 0), sizes(64, 512))


def test_a_sort_passes_up_to_its_limit(tmp_path, capsys):
    path = str(save(tmp_path, "a sort.onnx", parse(SORT)))
    assert (
        main(["verify", path, "--target", TARGET, "--minShapes=x:1", "--optShapes=x:50", "--max-shapes", "x:3000"]) == 0
    )
    command = capsys.readouterr().out.partition("The same build: ")[2].splitlines()[0]
    assert shlex.split(command) == [
        "trtexec",
        "--onnx=a sort.onnx",
        "--minShapes=x:1",
        "--optShapes=x:50",
        "--maxShapes=x:3000",
    ]


def test_a_sort_fails_past_its_limit_and_the_range_that_builds_is_named(tmp_path):
    report = network(parse(SORT), {"x": normal(100)}, max_shapes="x:6000", repro=tmp_path)
    assert (report.verdict, blamed(report), len(report.findings)) == ("fail", [["sort"]], 1)
    assert "--max-shapes x:3840" in report.findings[0].advice
    assert report.targets[0].not_checked
    assert_reproduces(tmp_path, report.findings[0])


@pytest.mark.parametrize(
    ("options", "severity"), [({}, "warning"), ({"opt_shapes": "x:5x3"}, "warning"), ({"max_shapes": "x:9x3"}, "error")]
)
def test_a_range_that_is_refused_where_one_shape_builds(options, severity):
    report = network(parse(ONE_HOT, **NUMBERS), {"x": normal(5, 3)}, **options)
    assert (blamed(report, severity), len(report.findings)) == ([["hot"]], 1)
    assert (report.verdict, report.findings[0].caveat) == (("fail", None) if severity == "error" else ("pass", "range"))
    assert "It builds for n 5 " in report.findings[0].advice


def test_a_profile_that_is_inconsistent_names_its_node():
    model = parse("g (float[n, 1, w] x) => (float[] y) { a = Neg(x) y = Conv(a, k) }", k=normal(1, 1, 5))
    report = network(model, {"x": normal(2, 1, 9)}, min_shapes="x:1x1x2", max_shapes="x:4x1x20")
    assert blamed(report) == [["y"]]
    assert "can't run its minimum" in report.findings[0].message
    assert "n 1 to 4, w 4 to 20" in report.findings[0].advice


def test_two_faults_of_a_range_are_both_found():
    text = ONE_HOT.replace(
        "y = MatMul(hot, x)", "m = ReduceMax(hot, rows) k = Shape<start = 1>(m) [sort] y, i = TopK(m, k)"
    )
    report = network(parse(text, **NUMBERS, rows=np.int64([0])), {"x": normal(5, 3)}, max_shapes="x:4000x3")
    assert blamed(report) == [["hot"], ["sort"]]


def test_a_dynamic_axis_never_gets_one_size_and_the_engine_meets_all_samples():
    model = parse("g (float[n, w] x) => (float[n, w] y) { y = Softmax(x) }")
    report = network(model, [{"x": normal(1, width)} for width in range(3, 15)])
    (build,) = report.targets[0].profiles
    assert (build.min_shapes, build.max_shapes, build.declared) == ({"x": [1, 3]}, {"x": [2, 14]}, False)
    assert (report.verdict, report.findings, build.run_at) == ("pass", [], ["min", "opt", "max"])


def test_a_wrong_value_that_only_the_maximum_shows():
    """TensorRT keeps a last window that starts in the padding, which it has only at an odd width."""
    pool = "y = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1>(x)"
    model = parse(f"g (float[1, 1, w] x) => (float[] y) {{ {pool} }}", 22)
    reports = [network(model, {"x": normal(1, 1, 4)}, min_shapes="x:1x1x2", max_shapes=f"x:1x1x{w}") for w in (8, 9)]
    assert [blamed(report) for report in reports] == [[], [["y"]]]
    assert reports[1].findings[0].sample == "the maximum of the range"


def test_a_probe_does_not_answer_for_a_declared_end():
    pool = "y = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1>(x)"
    model = parse(f"g (float[1, 1, w] x) => (float[] y) {{ {pool} }}", 22)
    report = network(model, {"x": normal(1, 1, 4)}, min_shapes="x:1x1x1", max_shapes="x:1x1x8", edges=True)
    assert "float32[1,1,1]" in [each.tensors["x"] for each in report.samples if each.origin == "probe"]
    assert [(each.severity, each.sample) for each in report.findings] == [("error", "the minimum of the range")]


def test_a_waiver_for_a_range_that_is_refused_leaves_its_ends_open():
    model = parse("g (float[n, 4] x) => (float[] y) { r = Reshape(x, rows) y = Trilu(r) }", rows=np.int64([4, 4]))
    report = network(model, {"x": normal(4, 4)}, max_shapes="x:8x4")
    assert ["r"] in blamed(report)
    assert "the ends of the range were not run" in report.targets[-1].not_checked[0]


def test_the_range_of_a_converted_file_is_in_its_own_names_and_layout():
    model = parse(
        "g (float[n, h, 5, 3] image) => (float[n, 3] y) { y = ReduceMean<keepdims = 0>(image, a) }", a=np.int64([1, 2])
    )
    theirs = parse(
        "g (float[n, 3, h, 5] x) => (float[n, 3] y) { y = ReduceMean<keepdims = 0>(x, a) }", a=np.int64([2, 3])
    )
    report = network(model, {"image": normal(2, 7, 5, 3)}, converted=theirs, max_shapes="x:4x3x20x5")
    assert (report.verdict, report.samples[-1].tensors) == ("pass", {"image": "float32[4,20,5,3]"})
    assert report.targets[-1].profiles[0].command.startswith("trtexec --onnx=converted.onnx --minShapes=x:2x3x7x5")


def test_an_input_that_holds_a_shape_takes_a_range_of_values():
    model = parse("g (float[1, 1] x, int64[2] size) => (float[] y) { y = Expand(x, size) }")
    report = network(model, {"x": normal(1, 1), "size": np.int64([2, 3])}, min_shapes="size:1x1", max_shapes="size:4x9")
    assert (report.verdict, report.targets[0].profiles[0].run_at) == ("pass", ["min", "opt", "max"])


def detector(before="Abs", behind="y = Neg(found)"):
    return parse(DETECTOR.format(before=before, behind=behind), most=np.int64([4]), two=np.int64(2), **NUMBERS)


@pytest.mark.parametrize(
    ("model", "status", "node"),
    [
        (detector(), 0, ""),
        (detector(before="Trilu"), 1, "Trilu at boxes"),
        (detector(behind="y = Trilu(found)"), 1, "Trilu at y"),
        (detector(behind="n = Size(rows) y = OneHot(rows, n, off_on)"), 1, "OneHot at y"),
    ],
    ids=["sound", "wrong before", "wrong behind", "unbuildable behind"],
)
def test_the_printed_waiver_accepts_only_a_model_whose_rest_is_right(model, status, node, tmp_path, capsys):
    inputs = {"raw": normal(1, 6, 4), "scores": np.abs(normal(1, 1, 6))}
    np.savez(tmp_path / "in.npz", **inputs)
    report = network(model, inputs)
    text = terminal.render(outcome_of("m", report))
    assert "classic TensorRT documents as supported" in text
    waiver = "\n".join(text[text.index("[[waivers]]") :].splitlines()[:5])
    assert tomllib.loads(waiver)["waivers"][0]["ops"] == "NonMaxSuppression"
    (tmp_path / "w.toml").write_text(waiver)
    flags = ["--target", TARGET, "--config", str(tmp_path / "w.toml"), "--inputs", str(tmp_path / "in.npz")]
    assert main(["verify", str(save(tmp_path, "m.onnx", model)), *flags]) == status
    assert node in capsys.readouterr().out
    assert status or [(each.name, each.agrees) for each in report.outputs] == [("y", True)]


def test_the_range_is_built_around_an_op_that_is_refused():
    text = SORT.replace("a = Tanh(x)", "r = Reshape(x, square) [det] a = Det(r)")
    report = network(parse(text, square=np.int64([-1, 1, 1])), {"x": normal(5)}, max_shapes="x:4000")
    assert blamed(report) == [["det"], ["sort"]]


def test_refusals_with_one_cause_are_shown_as_one():
    layer = (
        "q{0}, s{0}, z{0} = DynamicQuantizeLinear(x{0}) m{0} = MatMulInteger(q{0}, w, z{0}) x{1} = Cast<to = 1>(m{0})"
    )
    layers = " ".join(layer.format(at, at + 1) for at in range(4))
    model = parse(f"g (float[2, 2] x0) => (float[2, 2] x4) {{ {layers} }}", w=np.int8([[1, 2], [3, 4]]))
    report = network(model, {"x0": normal(2, 2)})
    text = terminal.render(outcome_of("m", report))
    assert (len(report.findings), text.count("ERROR")) == (8, 2)
    words = (
        "8 errors with 2 causes",
        "MatMulInteger at 4 nodes: m0, m1, m2 and 1 more",
        "no dynamic quantisation",
        "QDQ",
    )
    assert all(each in text for each in words)


def test_an_engine_with_no_gpu_is_incomplete(tmp_path):
    if gpu_name():
        pytest.skip("needs a GPU to be absent")
    (tmp_path / "m.plan").write_bytes(b"ftrt" + bytes(20) + bytes([10, 3, 0, 30]) + bytes(99))
    report = verify_files(save(tmp_path, "m.onnx", parse(SORT)), Options(), engine=tmp_path / "m.plan")
    assert (report.verdict, report.targets[0].notes) == ("incomplete", ["m.plan was built by TensorRT 10.3.0.30."])
    assert "shows no GPU" in report.targets[0].not_checked[0]
