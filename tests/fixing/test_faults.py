"""Whole repairs. Each result is verified afresh, on other inputs."""

import onnx
import pytest

import opblame
from tests.fixing.faults import ON_TARGETS, PAIRS

QUICK = {"inside a branch", "a fusion that changes the result", "a baked batch", "a wrong fold under other names"}


def cases(table):
    return [pytest.param(row, id=name, marks=() if name in QUICK else pytest.mark.slow) for name, row in table.items()]


@pytest.mark.parametrize("case", cases(ON_TARGETS))
def test_a_targets_fault_is_mended(case, tmp_path):
    target, model, inputs = [*case, None][:3]
    model = model if model.graph.output[0].HasField("type") else onnx.shape_inference.infer_shapes(model)
    fix = opblame.fix(model, inputs, target, output=tmp_path / "fixed.onnx")
    assert (fix.before.verdict, fix.verdict) == ("fail", "pass"), str(fix)
    assert opblame.verify(tmp_path / "fixed.onnx", inputs, target, seed=9).verdict == "pass"


@pytest.mark.parametrize("case", cases(PAIRS))
def test_a_wrong_conversion_is_mended(case, tmp_path):
    model, converted = case
    fix = opblame.fix(model, None, "onnxruntime", converted=converted, output=tmp_path / "fixed.onnx")
    assert (fix.before.verdict, fix.verdict) == ("fail", "pass"), str(fix)
    assert opblame.verify(model, None, "onnxruntime", converted=tmp_path / "fixed.onnx", seed=9).verdict == "pass"
    fixed = onnx.load(tmp_path / "fixed.onnx").graph
    assert fixed.input == converted.graph.input
    replaced = {node.name for change in fix.changes for node in change.before}
    assert {node.name for node in converted.graph.node} - replaced <= {node.name for node in fixed.node}
    assert len(replaced) <= 3  # What an op reads that only shapes decide goes with it, as that may be baked.
