"""`--precision int8`, and what tells a wrong quantisation from a coarse one."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import opblame
from opblame.converters.process import tensors
from opblame.verifier.judging.detectors import Pairs
from opblame.verifier.stages.qualities import Qualities
from tests.models import normal, parse, save
from tests.verifier.checks import blamed, verify
from tests.verifier.test_qoperator import SAMPLE, files

MLP = """g (float[16,64] x) => (float[16,32] y) {
    first = MatMul(x, w1) act = Tanh(first) side = MatMul(act, w2) small = Mul(side, tenth)
    main = MatMul(act, w3) y = Add(main, small) }"""
ROWS = {"x": normal(16, 64)}


def mlp(folder, opset=21):
    weights = {"w1": normal(64, 64) / 8, "w2": normal(64, 32, seed=1) / 8, "w3": normal(64, 32, seed=2) / 8}
    return save(folder, "mlp.onnx", parse(MLP, opset, tenth=np.float32(0.01), **weights))


def change(model, name, how):
    weight = next(each for each in model.graph.initializer if each.name == name)
    weight.CopyFrom(numpy_helper.from_array(np.array(how(numpy_helper.to_array(weight))), name))


def figures(report):
    return {row.node: row.noise_db for row in report.ops if row.target == "onnx" and row.noise_db is not None}


@pytest.mark.parametrize("opset", [11, 21])
def test_int8_is_calibrated_on_the_inputs_and_tensorrt_takes_it(opset, tmp_path):
    report = opblame.verify(mlp(tmp_path, opset), ROWS, ["onnxruntime", "tensorrt-network"], precision="int8")
    assert (report.verdict, report.precision) == ("pass", "int8")
    assert figures(report).keys() == {"first", "side", "main"}
    assert all(30 < db < 50 for db in figures(report).values())


def test_int8_of_a_convolutional_network(tmp_path):
    source, _ = files(tmp_path, "QDQ")
    report = opblame.verify(source, SAMPLE, ["onnxruntime", "tensorrt-network"], precision="int8", keep_fp32=["first"])
    assert report.verdict == "pass"
    assert figures(report).keys() == {"second", "y"}


def test_int8_names_the_product_that_an_outlier_ruins(tmp_path):
    text = "g (float[16,64] x) => (float[16,8] y) { loud = Mul(x, gain) lost = MatMul(loud, w) y = MatMul(lost, v) }"
    gain, w = np.ones(64, np.float32), normal(64, 16)
    gain[0], w[0] = 1000, 0
    model = save(tmp_path, "m.onnx", parse(text, gain=gain, w=w, v=normal(16, 8)))
    assert blamed(verify(model, ROWS, precision="int8")) == [["lost"]]
    assert verify(model, ROWS, precision="int8", keep_fp32="lost").verdict == "pass"


def test_int8_needs_data_and_a_product(tmp_path):
    with pytest.raises(opblame.InputError, match="calibrates on your data"):
        verify(mlp(tmp_path), precision="int8")
    plain = save(tmp_path, "plain.onnx", parse("g (float[16,64] x) => (float[16,64] y) { y = Tanh(x) }"))
    assert verify(plain, ROWS, precision="int8").verdict == "incomplete"


class Reader:
    def __init__(self):
        self.samples = iter([ROWS])

    def get_next(self):
        return next(self.samples, None)


def quantised(source, form):
    """The file, and the name of the codes of the weight `w2`."""
    out = source.with_name("low.onnx")
    if form == "dynamic":
        quantization.quantize_dynamic(source, out)
    elif form.startswith("int4"):
        level = 4 if form == "int4 by int8" else None
        quantiser = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=not level, accuracy_level=level)
        quantiser.process()
        return quantiser.model.model, "w2_Q4"
    elif form == "fp8":
        model = onnx.load(source)
        for name in ("w1", "w2", "w3"):
            change(model, name, lambda w: (w * 512).astype(onnx.helper.tensor_dtype_to_np_dtype(17)))
            next(each for each in model.graph.initializer if each.name == name).name = f"{name}_quantized"
            model.graph.node.insert(0, onnx.helper.make_node("DequantizeLinear", [f"{name}_quantized", "step"], [name]))
        model.graph.initializer.append(numpy_helper.from_array(np.array(1 / 512, np.float32), "step"))
        return model, "w2_quantized"
    else:
        settings = {"activation_type": quantization.QuantType.QUInt8, "op_types_to_quantize": ["MatMul"]}
        quantization.quantize_static(source, out, Reader(), quantization.QuantFormat[form], **settings)
    return onnx.load(out), "w2_quantized"


FORMS = ["QDQ", "QOperator", "dynamic", "int4", "int4 by int8", "fp8"]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gets_a_figure_for_each_product(form, tmp_path):
    source = mlp(tmp_path)
    report = verify(source, ROWS, converted=quantised(source, form)[0])
    assert report.verdict == "pass"
    assert all(15 < figures(report)[name] < 50 for name in ("first", "side", "main"))


@pytest.mark.parametrize("form", FORMS)
def test_rolled_columns_are_an_error_though_the_outputs_hardly_show_them(form, tmp_path):
    source = mlp(tmp_path)
    converted, codes = quantised(source, form)
    change(converted, codes, lambda w: np.roll(w, 1, 0 if "int4" in form else 1))
    report = verify(source, ROWS, converted=converted)
    assert blamed(report) == [["side"]]
    assert "though its scales allow" in report.findings[0].message


def test_a_scale_that_is_only_coarse_is_lost_precision(tmp_path):
    source = mlp(tmp_path)
    converted, codes = quantised(source, "QDQ")
    change(converted, codes, lambda w: np.rint(w / 50).astype(np.int8))
    change(converted, "w2_scale", lambda scale: scale * np.float32(50))
    report = verify(source, ROWS, converted=converted)
    assert (report.verdict, ["side"] in blamed(report, "warning")) == ("pass", True)


def test_one_scale_for_boxes_and_scores_is_named(tmp_path):
    text = """g (float[16,64] x) => (float[16,128] y) {
        boxes = Mul(x, size) scores = Sigmoid(x) both = Concat <axis = 1> (boxes, scores) %s }"""
    weights = {"size": np.float32(200), "step": np.float32(6), "zero": np.int8(0)}
    source = save(tmp_path, "m.onnx", parse((text % "").replace("both =", "y ="), **weights))
    rounded = "codes = QuantizeLinear(both, step, zero) y = DequantizeLinear(codes, step, zero)"
    report = verify(source, ROWS, converted=parse(text % rounded, **weights))
    assert blamed(report) == [["y"]]
    assert "One scale serves boxes" in report.findings[0].message


def test_a_target_that_ruins_a_sound_file_is_at_fault(tmp_path):
    def pairs(noise) -> Pairs:
        stored = tensors.store(
            tmp_path, {"want": normal(16, 32), "got": normal(16, 32) + noise * normal(16, 32, seed=1)}
        )
        return {"y": (stored["want"], stored["got"])}

    qualities = Qualities()
    for target, noise in (("onnx", 0.01), ("same", 0.02), ("noisy", 0.3), ("ruined", 1)):
        qualities.add(target, "s", pairs(noise), None)
    found = [qualities.worsened(target, {}) for target in ("same", "noisy", "ruined")]
    assert [each and each.severity for each in found] == [None, "warning", "error"]


def test_onnx_runtimes_fused_forms_have_a_second_reference(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(fused := tmp_path / "fused.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    quantization.quantize_dynamic(mlp(tmp_path), tmp_path / "low.onnx", weight_type=quantization.QuantType.QUInt8)
    onnxruntime.InferenceSession(tmp_path / "low.onnx", options)
    assert {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"} <= {node.op_type for node in onnx.load(fused).graph.node}
    assert verify(fused, ROWS).verdict == "pass"


@pytest.mark.parametrize("symmetric", [True, False])
def test_an_embedding_in_int4(symmetric, tmp_path):
    source = parse("g (int64[5] x) => (float[5,64] y) { y = Gather(table, x) }", 21, table=normal(20, 64))
    settings = {"block_size": 32, "is_symmetric": symmetric, "op_types_to_quantize": ("Gather",)}
    quantiser = MatMulNBitsQuantizer(onnx.load(save(tmp_path, "m.onnx", source)), **settings)
    quantiser.process()
    report = verify(tmp_path / "m.onnx", {"x": np.arange(5)}, converted=quantiser.model.model)
    assert (report.verdict, 15 < figures(report)["y"] < 30) == ("pass", True)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_one_lost_column_and_a_zero_point_that_is_off_by_one_are_errors(form, tmp_path):
    source = mlp(tmp_path)
    for name, how in (
        ("w2_quantized", lambda w: w * (np.arange(32) != 3)),
        ("w2_zero_point", lambda zero: zero + np.int8(1)),
    ):
        converted, _ = quantised(source, form)
        change(converted, name, how)
        assert blamed(verify(source, ROWS, converted=converted)) == [["side"]]


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize(("right", "wrong"), [(normal(64) / 2, np.zeros(64)), (np.full(64, 20), np.full(64, 20.7))])
def test_a_constant_that_was_lost_or_moved_before_quantising_is_an_error(right, wrong, form, tmp_path):
    text = "g (float[16,64] x) => (float[16,64] y) { h = MatMul(x, w) moved = Add(h, b) y = MatMul(moved, w) }"
    source, other = (
        save(tmp_path, name, parse(text, w=normal(64, 64) / 8, b=np.float32(b)))
        for name, b in (("right.onnx", right), ("wrong.onnx", wrong))
    )
    settings = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8}
    for model, due in ((source, []), (other, [["moved"]])):
        quantization.quantize_static(model, tmp_path / "q.onnx", Reader(), quantization.QuantFormat[form], **settings)
        assert blamed(verify(source, ROWS, converted=tmp_path / "q.onnx")) == due
