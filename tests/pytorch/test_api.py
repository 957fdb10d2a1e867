import collections
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

import opblame
from opblame import api
from opblame.converters.pytorch import capturing
from opblame.verifier.graph.structure import Axis
from opblame.verifier.sources.program import Program
from tests.upstream.exporters import WRONG

Pair = collections.namedtuple("Pair", "pooled scaled")


class Pooling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))
        self.wrong = WRONG.module()

    def forward(self, image, scale, offset):
        self.calls.add_(1)
        pooled = self.wrong(image.sin())
        return Pair(pooled.neg(), image * scale + offset)


def product_model():
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20]> g (float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, w) }'
    )
    weight = np.random.default_rng(0).standard_normal((32, 32), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


def test_a_module_is_verified_and_left_as_it_was():
    module, image = Pooling(), torch.linspace(0, 1, 16).reshape(1, 1, 4, 4)
    report = opblame.verify(module, (image, 2, image), "onnxruntime")
    assert [(f.stage, f.nodes) for f in report.findings if f.severity == "error"] == [("export", [WRONG.node])]
    assert (module.training, module.calls.item()) == (True, 0)


def test_axes_that_differ_between_sets_are_dynamic(space, tmp_path):
    sets = [{"offset": torch.ones(1), "scale": 2, "image": np.ones((n, 1, 4, 4), np.float32)} for n in (1, 3)]
    program = capturing.capture(Pooling(), sets, {"image": [[2, 1, 4, 8]]})
    capturing.save(program, tmp_path / "model.pt2")
    inputs = {declared.name: declared for declared in Program(space, tmp_path / "model.pt2").graph.inputs}
    assert [isinstance(dim, Axis) for dim in inputs["image"].dims] == [True, False, False, True]
    assert {name: array.shape for name, array in capturing.flatten(program, sets[0]).items()} == {
        "image": (1, 1, 4, 4),
        "offset": (1,),
    }
    with pytest.raises(opblame.InputError, match="scale was fixed at 2, but 3"):
        opblame.verify(program, sets[0] | {"scale": 3})


def test_a_large_proto_goes_through_external_data_unchanged(monkeypatch, tmp_path):
    monkeypatch.setattr(api, "MOST_INLINE_BYTES", 0)
    model = product_model()
    path = api._as_file(model, tmp_path / "model.onnx")
    assert model == product_model()
    assert path.stat().st_size < 1000
    loaded = onnx.load(path)
    loaded.graph.initializer[0].ClearField("data_location")
    assert loaded == model


def test_a_proto_is_verified_without_importing_torch(tmp_path):
    onnx.save(product_model(), tmp_path / "model.onnx")
    script = """
import sys, numpy, onnx, opblame
inputs = [numpy.ones((2, 32), "f"), {"x": numpy.ones((3, 32), "f")}]
report = opblame.verify(onnx.load("model.onnx"), inputs, ["onnxruntime"])
print(report.verdict, len(report.samples), "torch" in sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout == "pass 2 False\n", result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2],), "model must be a path.*not a list"),
        ((Pooling(),), "Pooling can only be exported on inputs"),
        ((Pooling(), torch.ones(2)), "Can't export Pooling.*scale"),
        ((product_model(), None, "tvm"), "no such target"),
    ],
)
def test_bad_usage_says_what_is_wrong(arguments, message):
    with pytest.raises(opblame.InputError, match=message):
        opblame.verify(*arguments)
