"""ONNX Runtime's product of uint8 and int8, on this CPU and on an emulated one that has AVX2 and no VNNI."""

import platform
import sys

import numpy as np
import pytest
from onnxruntime import quantization

import opblame
from opblame.verifier.numerics.saturation import product_db
from tests.models import normal, parse, save
from tests.verifier.checks import blamed, verify

SAMPLE = {"x": np.abs(normal(1, 8, 8, 8)) + 3}
TEXTS = {
    "Conv": ("g (float[1,8,8,8] x) => (float[1,8,6,6] y) { y = Conv(x, w) }", (8, 8, 3, 3)),
    "MatMul": ("g (float[1,8,8,8] x) => (float[1,8,8,16] y) { y = MatMul(x, w) }", (8, 16)),
}
CASES = [("Conv", "QDQ"), ("Conv", "QOperator"), ("MatMul", "QDQ"), ("MatMul", "dynamic")]


class Reader:
    def __init__(self):
        self.samples = iter([SAMPLE])

    def get_next(self):
        return next(self.samples, None)


def pair(folder, op, form, **settings):
    text, shape = TEXTS[op]
    weights = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    source, converted = save(folder, "m.onnx", parse(text, w=weights)), folder / "int8.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(source, converted, **settings)
    else:
        settings["activation_type"] = quantization.QuantType.QUInt8
        quantization.quantize_static(source, converted, Reader(), quantization.QuantFormat[form], **settings)
    return source, converted


def check(folder, op, form, **settings):
    source, converted = pair(folder, op, form, **settings)
    return verify(source, SAMPLE, converted=converted)


@pytest.fixture
def without_vnni(tmp_path, monkeypatch):
    """Each child process runs on the emulated CPU."""
    if platform.machine() != "x86_64":
        pytest.skip("The emulator runs this machine's Python")
    emulated = tmp_path / "python"
    emulated.write_text(f'#!/bin/sh\nexec qemu-x86_64 -cpu Haswell "{sys.executable}" "$@"\n')
    emulated.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(emulated))


def test_only_neighbours_whose_sum_passes_16_bits_lose_anything():
    codes = np.full((1, 4), 255, np.uint8)
    assert product_db(codes, 0, np.array([[127], [1], [127], [1]], np.int8)) == 150
    lost = 2 * 255 * 127 - (2**15 - 1)
    expected = 20 * np.log10(255 * 256 / lost)
    assert product_db(codes, 0, np.array([[127], [127], [1], [1]], np.int8)) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize(("op", "form"), CASES)
def test_it_is_shown_or_foreseen_on_any_cpu(op, form, tmp_path):
    found = [each for each in check(tmp_path, op, form).findings if "without VNNI" in each.message]
    assert [each.nodes for each in found] == [["y"]]
    assert "x64quantprecision" in found[0].remedy + found[0].message


@pytest.mark.parametrize("settings", [{"reduce_range": True}, {"weight_type": quantization.QuantType.QUInt8}])
def test_weights_that_can_not_saturate_get_no_warning(settings, tmp_path):
    report = check(tmp_path, "Conv", "QDQ", **settings)
    assert (report.verdict, [each for each in report.findings if "VNNI" in each.message]) == ("pass", [])


@pytest.mark.slow
@pytest.mark.parametrize(("op", "form"), CASES)
def test_it_is_an_error_of_the_target_where_the_cpu_shows_it(op, form, tmp_path, without_vnni):
    report = check(tmp_path, op, form)
    assert blamed(report) == [["y"]]
    assert (report.findings[0].target, report.findings[0].rewrite.action) == ("onnxruntime", "session_option")
    assert all(row.noise_db > 30 for row in report.ops if row.target == "onnx")


@pytest.mark.slow
def test_fix_stores_the_weights_as_uint8(tmp_path, without_vnni):
    source, converted = pair(tmp_path, "Conv", "QDQ")
    fixed = opblame.fix(source, SAMPLE, ["onnxruntime"], converted=converted, output=tmp_path / "fixed.onnx")
    assert (fixed.verdict, [each.rewrites for each in fixed.changes]) == ("pass", [["unsigned_weights"]])
