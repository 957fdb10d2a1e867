"""Faults in the rows of a lookup table that no sample reads."""

import numpy as np
import onnxruntime
import pytest
import torch

import opblame
from tests.models import normal, parse

TABLE = normal(3000, 8)
IDS = np.int64([[0, 5, 17]])
LOOKUP = "g (int64[b,s] x) => (float[b,s,8] y) {{ {} y = Tanh(e) }}"
PLAIN = "e = Gather(table, x)"
STEP = np.float32(np.abs(TABLE).max() / 127)
FORMS = {
    "float32": (PLAIN, lambda table: table),
    "float16": ("h = Gather(table, x) e = Cast<to = 1>(h)", np.float16),
    "int8": ("h = Gather(table, x) e = DequantizeLinear(h, step)", lambda table: np.int8(np.rint(table / STEP))),
}


def spoilt(rows):
    table = TABLE.copy()
    table[rows] = 0
    return table


def check(converted):
    return opblame.verify(parse(LOOKUP.format(PLAIN), table=TABLE), IDS, "onnxruntime", converted=converted)


@pytest.mark.parametrize("form", FORMS)
def test_a_wrong_row_is_an_error_and_a_rounded_table_is_none(form):
    nodes, store = FORMS[form]
    right, wrong = (check(parse(LOOKUP.format(nodes), table=store(each), step=STEP)) for each in (TABLE, spoilt(2345)))
    assert right.verdict == "pass"
    (finding,) = wrong.findings
    assert (wrong.verdict, finding.nodes) == ("fail", ["e"])
    assert "1 of its 3000 entries along axis 0, which other inputs read: 2345" in finding.message


def test_a_table_that_is_mostly_lost_is_an_error():
    assert check(parse(LOOKUP.format(PLAIN), table=spoilt(slice(100, None)))).verdict == "fail"


def test_a_table_in_another_order_is_no_fault():
    converted = parse(LOOKUP.format("i = Sub(last, x) e = Gather(table, i)"), table=TABLE[::-1], last=np.int64(2999))
    assert check(converted).verdict == "pass"


def test_the_late_positions_are_put_back(tmp_path):
    text = "g (float[s,8] x) => (float[s,8] y) { n = Shape<end = 1>(x) p = Slice(table, zero, n) y = Add(x, p) }"
    model, converted = (parse(text, table=each, zero=np.int64([0])) for each in (TABLE, spoilt(slice(2900, None))))
    fix = opblame.fix(model, normal(4, 8), "onnxruntime", converted=converted, output=tmp_path / "fixed.onnx")
    assert (fix.before.verdict, fix.verdict) == ("fail", "pass")
    (y,) = onnxruntime.InferenceSession(tmp_path / "fixed.onnx").run(None, {"x": np.zeros_like(TABLE)})
    np.testing.assert_array_equal(y, TABLE)


@pytest.mark.slow
def test_a_modules_table_is_compared_too():
    module = torch.nn.Sequential(torch.nn.Embedding.from_pretrained(torch.tensor(TABLE)), torch.nn.Tanh())
    converted = parse(LOOKUP.format(PLAIN), table=spoilt(2345))
    report = opblame.verify(module.eval(), (torch.tensor(IDS),), "onnxruntime", converted=converted)
    assert [finding.nodes for finding in report.findings if finding.severity == "error"] == [["embedding"]]
