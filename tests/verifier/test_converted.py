"""An ONNX file that the user made from the model."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import opblame
from benchmarks.planting import scramble_names
from tests.models import normal, parse, save
from tests.verifier.checks import assert_reproduces, blamed, statuses, verify

MISTAKES = {
    "types not promoted": (
        "g (int32[4] k, float[4] x) => (float[4] y) {{ t = Tanh(x) {} y = Sin(add) }}",
        "up = Cast<to = 1>(k) add = Add(up, t)",
        "down = Cast<to = 6>(t) sum = Add(k, down) add = Cast<to = 1>(sum)",
        {"k": np.arange(4, dtype=np.int32), "x": normal(4)},
        {"add", "up"},
    ),
    "indices narrowed": (
        "g (int64[3] at) => (float[3] y) {{ a = Abs(at) {} y = Sin(embed) }}",
        "embed = Gather(table, a)",
        "byte = Cast<to = 2>(a) wide = Cast<to = 7>(byte) embed = Gather(table, wide)",
        {"at": np.array([299, 3, 260])},
        {"embed"},
    ),
    "a wrong shape": (
        """g (float[1,3,0] x) => (float[n,0] y) <int64[2] right = {{3, 0}}, int64[3] wrong = {{0, 0, 0}}> {{
            t = Tanh(x) {} y = Neg(drop)
        }}""",
        "drop = Reshape<allowzero = 1>(t, right)",
        "drop = Reshape(t, wrong)",
        {"x": normal(1, 3, 0)},
        {"drop"},
    ),
    "an op left out": (
        "g (float[4] x) => (float[4] y) <float c = {{1.001}}> {{ t = Tanh(x) {} }}",
        "scale = Mul(t, c) y = Sin(scale)",
        "y = Sin(t)",
        {"x": normal(4)},
        {"scale"},
    ),
    "an index out of range": (
        "g (int64[3] at) => (float[3] y) <int64 c = {{300}}> {{ {} y = Sin(embed) }}",
        "embed = Gather(table, at)",
        "far = Add(at, c) embed = Gather(table, far)",
        {"at": np.array([9, 3, 2])},
        {"embed"},
    ),
    "a fault beside large values": (
        "g (float[4] x) => (float[8] y) <float k = {{64000}}> {{ b = Mul(x, k) {} y = Concat<axis = 0>(b, score) }}",
        "score = Sigmoid(x)",
        "score = HardSigmoid(x)",
        {"x": normal(4)},
        {"score"},
    ),
    "a fault before a quantiser": (
        "g (float[64] x) => (float[64] y) <float s = {{0.03}}, int8 z = {{0}}> {{ {} y = Neg(act) }}",
        "act = LeakyRelu<alpha = 0.1>(x)",
        "raw = LeakyRelu(x) q = QuantizeLinear(raw, s, z) act = DequantizeLinear(q, s, z)",
        {"x": normal(64)},
        {"act"},
    ),
    "dropout left on": (
        "g (float[64] x) => (float[64] y) <float ratio = {{0.5}}, bool on = {{1}}> {{ t = Tanh(x) {} y = Sin(drop) }}",
        "off = Not(on) drop = Dropout(t, ratio, off)",
        "drop = Dropout(t, ratio, on)",
        {"x": normal(64)},
        {"drop"},
    ),
    "a sum that became an overwrite": (
        "g (float[3] x) => (float[3] y) <int64[3] at = {{0, 0, 2}}> {{ t = Tanh(x) {} y = Sin(add) }}",
        'add = ScatterElements<reduction = "add">(x, at, t)',
        "add = ScatterElements(x, at, t)",
        {"x": normal(3)},
        {"add"},
    ),
    "a mask with the wrong sign": (
        """g (float[2,3] x) => (float[2,3] y) <float[3] mask = {{0, 0, -3.4028235e38}}> {{
            t = Tanh(x) {} y = Softmax(hide)
        }}""",
        "hide = Add(t, mask)",
        "hide = Sub(t, mask)",
        {"x": normal(2, 3)},
        {"hide"},
    ),
}


@pytest.mark.parametrize(("graph", "right", "wrong", "inputs", "guilty"), MISTAKES.values(), ids=MISTAKES)
def test_mistake_is_named_and_reproduced(graph, right, wrong, inputs, guilty, tmp_path):
    source, converted = (parse(graph.format(middle), table=normal(300)) for middle in (right, wrong))
    scramble_names(converted)
    report = verify(source, inputs, converted=save(tmp_path, "converted.onnx", converted), repro=tmp_path)
    (finding,) = [finding for finding in report.findings if finding.severity == "error"]
    assert finding.nodes
    assert set(finding.nodes) <= guilty
    assert finding.stage == "convert"
    assert_reproduces(tmp_path, finding)


def test_lengths_ignored_though_one_reference_ignores_them_too(tmp_path):
    graph = "g (float[4,3,1] x) => (float[4,1,3,2] y) {{ gru = GRU<hidden_size = 2>(x, w, r{}) y = Sin(gru) }}"
    weights = {"w": normal(1, 6, 1), "r": normal(1, 6, 2), "lengths": np.int32([2, 3, 1])}
    with_lengths, without = parse(graph.format(', "", lengths'), **weights), parse(graph.format(""), **weights)
    for source, converted in ((with_lengths, without), (without, with_lengths)):
        report = verify(source, {"x": normal(4, 3, 1)}, converted=save(tmp_path, "converted.onnx", converted))
        assert blamed(report) == [["gru"]]


def network(epsilon=1e-5, slope=0.5):
    graph = f"""g (float[n,3,8,8] x) => (float[n,4] y) <float eps = {{{epsilon:e}}}, float two = {{2}}> {{
        conv = Conv<pads = [1, 1, 1, 1]>(x, kernel)
        norm = BatchNormalization(conv, gain, bias, bias, gain)
        relu = Relu(norm)
        flat = Flatten(relu)
        dense = MatMul(flat, w1)
        mean = ReduceMean<axes = [-1]>(dense) centre = Sub(dense, mean) square = Pow(centre, two)
        var = ReduceMean<axes = [-1]>(square) guard = Add(var, eps) root = Sqrt(guard) unit = Div(centre, root)
        scaled = Mul(unit, gain2) shifted = Add(scaled, gain2)
        act = Elu<alpha = {slope}>(shifted)
        y = MatMul(act, w2)
    }}"""
    weights = {"kernel": normal(4, 3, 3, 3), "w1": normal(256, 16, seed=1) / 16, "w2": normal(16, 4, seed=2)}
    return parse(graph, 17, gain=normal(4) ** 2 + 1, bias=normal(4, seed=3), gain2=normal(16, seed=4), **weights)


IMAGES = {"x": normal(8, 3, 8, 8, seed=9)}


def fused(model, folder):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folder / "fused.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    model = onnx.load(folder / "fused.onnx")
    assert "BatchNormalization" not in {node.op_type for node in model.graph.node}
    scramble_names(model)
    return save(folder, "fused.onnx", model)


def test_a_fused_and_renamed_file_passes(tmp_path):
    report = verify(network(), converted=fused(network(), tmp_path))
    assert report.verdict == "pass"
    assert set(statuses(report, "onnx").values()) == {"agrees"}


def test_faults_in_a_fused_and_renamed_file(tmp_path):
    report = verify(network(), IMAGES, converted=fused(network(epsilon=1e-2, slope=0.6), tmp_path))
    named = {node for nodes in blamed(report) for node in nodes}
    assert (
        {"guard", "act"}
        <= named
        <= {"mean", "centre", "square", "var", "guard", "root", "unit", "scaled", "shifted", "act"}
    )


def in_fp16(model, folder):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = convert_float_to_float16(model, op_block_list=[])
    scramble_names(model)
    return save(folder, "half.onnx", model)


def test_an_fp16_file_passes_and_a_fault_in_it_does_not(tmp_path):
    report = verify(network(), IMAGES, converted=in_fp16(network(), tmp_path))
    assert (report.verdict, report.findings) == ("pass", [])
    assert blamed(verify(network(), IMAGES, converted=in_fp16(network(slope=0.6), tmp_path))) == [["act"]]


def in_int8(model, folder):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([IMAGES])

        def get_next(self):
            return next(self.batches, None)

    kinds = ["Conv", "MatMul", "Relu"]
    quantization.quantize_static(
        save(folder, "float.onnx", model), folder / "int8.onnx", Reader(), op_types_to_quantize=kinds
    )
    return onnx.load(folder / "int8.onnx")


def test_int8_ops_are_ranked_by_their_noise(tmp_path):
    model = in_int8(network(), tmp_path)
    report = verify(network(), IMAGES, converted=tmp_path / "int8.onnx")
    noise = {row.node: row.noise_db for row in report.ops if row.noise_db is not None}
    assert report.verdict == "pass"
    assert {"conv", "dense", "y"} <= noise.keys()
    assert min(noise.values()) > 20

    scale = next(weight for weight in model.graph.initializer if weight.name == "dense_scale")
    scale.CopyFrom(onnx.numpy_helper.from_array(np.float32(0.001)[...], scale.name))
    scramble_names(model)
    report = verify(network(), IMAGES, converted=save(tmp_path, "clipped.onnx", model))
    assert blamed(report) == [["dense"]]
    assert min((row.noise_db, row.node) for row in report.ops if row.noise_db is not None)[1] == "dense"


def test_a_size_baked_in_shows_at_another_size(tmp_path):
    graph = """g (float[n,4] x) => (float[m] y) <int64[1] any = {{-1}}, int64[1] four = {{4}}> {{
        flat = Reshape(x, {}) y = Sin(flat)
    }}"""
    converted = save(tmp_path, "converted.onnx", parse(graph.format("four")))
    assert blamed(verify(parse(graph.format("any")), converted=converted)) == [["flat"]]


def test_the_tolerance_reported_does_pass(tmp_path):
    converted = save(tmp_path, "converted.onnx", network(slope=0.51))
    report = verify(network(), IMAGES, converted=converted)
    needed = next(output.atol_needed for output in report.outputs if not output.agrees)
    assert report.verdict == "fail"
    assert verify(network(), IMAGES, converted=converted, atol=needed / 2).verdict == "fail"
    tolerated = verify(network(), IMAGES, converted=converted, atol=needed)
    assert (tolerated.verdict, blamed(tolerated, "warning")) == ("pass", [["act"]])


def test_a_missing_output_fails_and_other_inputs_are_refused(tmp_path):
    source = parse("g (float[2] x) => (float[2] a, float[2] b) { a = Sin(x) b = Cos(x) }")
    fewer = save(tmp_path, "fewer.onnx", parse("g (float[2] x) => (float[2] a) { a = Sin(x) }"))
    assert blamed(verify(source, {"x": normal(2)}, converted=fewer)) == [["b"]]
    more = save(tmp_path, "more.onnx", parse("g (float[2] p, float[2] q) => (float[2] a) { a = Add(p, q) }"))
    with pytest.raises(opblame.InputError, match=r"takes other inputs.*x: float32\[2\]"):
        verify(source, converted=more)


def test_one_scale_for_boxes_and_scores(tmp_path):
    graph = """g (float[4,8] x) => (float[4,16] y) <float k = {{640}}, float s = {{16}}, int8 z = {{0}}> {{
        boxes = Mul(x, k) scores = Sigmoid(x) {}
    }}"""
    source = parse(graph.format("y = Concat<axis = 1>(boxes, scores)"))
    tail = "c = Concat<axis = 1>(boxes, scores) q = QuantizeLinear(c, s, z) y = DequantizeLinear(q, s, z)"
    report = verify(source, {"x": normal(4, 8)}, converted=save(tmp_path, "int8.onnx", parse(graph.format(tail))))
    assert blamed(report) == [["y"]]


def test_lost_dynamic_axes_are_reported(tmp_path):
    source, fixed = (parse(f"g (float[{n},4] x) => (float[{n},4] y) {{ y = Sin(x) }}") for n in ("n", 1))
    converted = save(tmp_path, "fixed.onnx", fixed)
    (finding,) = verify(source, converted=converted).findings
    assert "takes x: float32[1,4] for x: float32[n,4]" in finding.message
    with pytest.raises(opblame.InputError, match="converted file has fixed its sizes"):
        verify(source, {"x": normal(3, 4)}, converted=converted)
