"""A detector is judged by the boxes that it keeps, whatever their order and number."""

import numpy as np
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

from opblame.verifier.numerics.detections import Detections, box_column, match
from tests.models import parse, save
from tests.verifier.checks import blamed, verify

TEXT = """g (float[1,40,4] x, float[1,1,40] raw) => (%s) {
    %s
    kept = NonMaxSuppression(x, s, most, overlap, least) at = Gather <axis = 1> (kept, two)
    all = Squeeze(x, first) boxes = Gather(all, at) flat = Reshape(s, line) scores = Gather(flat, at) %s }"""
APART = "float[n,4] boxes, float[n] scores", ""
PACKED = "float[n,5] y", "column = Unsqueeze(scores, second) y = Concat <axis = 1> (boxes, column)"
EXACT = "s = Mul(raw, one)"
ROUNDED = "p = Mul(raw, one) q = QuantizeLinear(p, step) s = DequantizeLinear(q, step)"


def detector(form, scores, step=1 / 255):
    ints = {"most": [30], "two": 2, "first": [0], "second": [1], "line": [-1]}
    floats = {"overlap": [0.5], "least": [0.5], "one": 1, "step": step}
    weights = {k: np.array(v, np.int64) for k, v in ints.items()} | {k: np.float32(v) for k, v in floats.items()}
    return parse(TEXT % (form[0], scores, form[1]), **weights)


def sample(seed):
    """One score lies just over the threshold, and two are all but equal."""
    random = np.random.default_rng(seed)
    corners = np.stack(np.divmod(np.arange(40), 8), 1) * 50 + random.uniform(0, 9, (40, 2))
    raw = random.uniform(0, 1, 40)
    raw[:3] = 0.5001, 0.9001, 0.9002
    return {"x": np.float32([np.hstack([corners, corners + 30])]), "raw": np.float32([[raw]])}


def matched(report):
    return next(row.mean for row in report.metrics if (row.target, row.metric) == ("onnxruntime", "matched"))


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize("form", [APART, PACKED])
def test_a_sound_int8_detector_passes_though_its_list_changes(form, count, tmp_path):
    source, samples = save(tmp_path, "m.onnx", detector(form, EXACT)), list(map(sample, range(count)))
    report = verify(source, samples, converted=detector(form, ROUNDED, step=1 / 250))
    assert report.verdict == "pass"
    assert 0.9 < matched(report) < 1
    assert verify(source, samples, converted=detector(form, ROUNDED, 1 / 250), require="matched>=1").verdict == "fail"


@pytest.mark.parametrize("count", [1, 20])
def test_one_that_loses_its_boxes_fails(count, tmp_path):
    source, samples = save(tmp_path, "m.onnx", detector(APART, EXACT)), list(map(sample, range(count)))
    report = verify(source, samples, converted=detector(APART, ROUNDED, step=1 / 600))
    assert (report.verdict, matched(report)) == ("fail", 0)


@pytest.mark.parametrize("form", [APART, PACKED])
def test_fp16_may_drop_a_box_at_the_threshold_and_swap_two_that_tie(form, tmp_path):
    report = verify(save(tmp_path, "m.onnx", detector(form, EXACT)), sample(0), precision="fp16")
    assert report.verdict == "pass"


def test_a_match_needs_the_place_the_class_and_the_score():
    def one(box, score=0.9, key=1):
        return Detections(np.array([box], float), np.array([score]), np.array([[key]]))

    want = one([0, 0, 10, 10])
    others = one([1, 0, 11, 10]), one([6, 0, 16, 10]), one([0, 0, 10, 10], key=2), one([0, 0, 10, 10], score=0.3)
    assert [match(want, got).share for got in others] == [1, 0, 0, 0]


@pytest.mark.parametrize(
    ("row", "start"),
    [([1.5, 2.5, 8.5, 9.5, 0.9, 3], 0), ([0, 1.5, 2.5, 8.5, 9.5, 3, 0.9], 1), ([0, 3, 0.9, 0.1, 0.2, 0.7, 0.8], 3)],
)
def test_the_box_is_found_in_the_usual_rows(row, start):
    assert box_column(np.array([row])) == start


def test_a_fault_behind_the_suppression_is_the_only_error_in_fp16(tmp_path):
    moved = "float[n,4] y, float[n] scores", "y = Add(boxes, step)"
    source = save(tmp_path, "m.onnx", detector(moved, EXACT, step=0))
    converted = convert_float_to_float16(detector(moved, EXACT, step=3), keep_io_types=True)
    assert blamed(verify(source, sample(0), converted=converted)) == [["y"]]
