"""Files whose ops take and give codes, as ONNX Runtime's quantiser writes them."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

from benchmarks.planting import scramble_names
from opblame.verifier.numerics.fidelity import gain
from tests.models import normal, parse, save
from tests.verifier.checks import blamed, verify

SAMPLE = {"x": normal(16, 4, 8, 8)}
TEXT = """g (float[16,4,8,8] x) => (float[16,10] y) {
    first = Conv <pads = [1,1,1,1]> (x, k1) relu = Relu(first) pool = MaxPool <kernel_shape = [2,2]> (relu)
    second = Conv <pads = [1,1,1,1]> (pool, k2) join = Add(second, pool) gate = Sigmoid(join) gated = Mul(gate, join)
    leaky = LeakyRelu(gated) both = Concat <axis = 1> (leaky, pool) mean = AveragePool <kernel_shape = [2,2]> (both)
    all = GlobalAveragePool(mean) flat = Flatten(all) y = Gemm(flat, w, b) }"""


class Reader:
    def __init__(self, scale):
        self.samples = iter([{"x": SAMPLE["x"] * np.float32(scale)}])

    def get_next(self):
        return next(self.samples, None)


def files(folder, form, calibration=1):
    weights = {"k1": normal(8, 4, 3, 3) / 6, "k2": normal(8, 8, 3, 3, seed=1) / 8, "w": normal(16, 10), "b": normal(10)}
    model = parse(TEXT, **weights)
    for node in model.graph.node:
        node.name = node.output[0]
    source, kinds = save(folder, "model.onnx", model), quantization.QuantType
    form = quantization.QuantFormat[form]
    quantization.quantize_static(
        source, folder / "int8.onnx", Reader(calibration), form, activation_type=kinds.QUInt8, weight_type=kinds.QUInt8
    )
    return source, onnx.load(folder / "int8.onnx")


def test_a_healthy_file_passes_with_a_figure_for_each_op(tmp_path):
    source, converted = files(tmp_path, "QOperator")
    report = verify(source, SAMPLE, converted=converted)
    assert (report.verdict, blamed(report)) == ("pass", [])
    figures = {row.node: row.noise_db for row in report.ops if row.target == "onnx"}
    assert all(figures[name] > 20 for name in ("first", "second", "join", "gate", "gated", "both", "all", "y"))
    assert len(set(figures.values())) > 6


@pytest.mark.parametrize("renamed", [False, True])
@pytest.mark.parametrize("form", ["QOperator", "QDQ"])
def test_a_weight_scale_that_is_off_is_an_error_on_its_op(form, renamed, tmp_path):
    source, converted = files(tmp_path, form)
    scale = next(each for each in converted.graph.initializer if each.name == "k2_scale")
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) * np.float32(0.85), scale.name))
    if renamed:
        scramble_names(converted)
    report = verify(source, SAMPLE, converted=converted)
    assert blamed(report) == [["second"]]
    assert "A scale is wrong" in report.findings[0].message


def test_a_range_that_clips_the_data_is_named(tmp_path):
    source, converted = files(tmp_path, "QOperator", calibration=0.25)
    report = verify(source, SAMPLE, converted=converted)
    assert any("clips values" in finding.message for finding in report.findings)
    assert not any("A scale is wrong" in finding.message for finding in report.findings)


def test_a_wrong_scale_shows_in_one_row_of_ten_classes():
    want = normal(1, 10)
    assert gain(want, want * 1.15 + normal(1, 10, seed=1) / 100) == pytest.approx(1.15, abs=0.01)
    assert not any(gain(want, want + normal(1, 10, seed=seed) / 4) for seed in range(1, 500))
