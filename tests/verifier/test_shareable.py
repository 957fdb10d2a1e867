"""A reproducer that is marked as safe to share holds none of the user's values, and still shows the fault."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from opblame.cli import main
from opblame.converters.scrambling import random_like
from tests.models import normal, parse, save
from tests.verifier.checks import assert_reproduces, verify

W, X = normal(4, 4, seed=1), normal(2, 4, seed=2)
HEAD = "g (float[2, 4] x) => (float[2, 4] y)"


def values_in(folder):
    arrays = [array for file in folder.glob("*.npz") for array in np.load(file).values()]
    arrays += map(numpy_helper.to_array, onnx.load(folder / "model.onnx").graph.initializer)
    return {float(value) for array in arrays for value in array.flat}


@pytest.mark.parametrize(
    "body",
    [
        "wrong = MatMul(x, w) y = Sin(wrong)",
        "refused = MatMul(x, w) y = Sin(refused)",
        "fused = MatMul(x, w) wrong_fused = Sin(fused) y = Neg(wrong_fused)",
    ],
)
def test_a_runtimes_fault_is_shown_on_random_values(body, tmp_path):
    [finding] = verify(parse(f"{HEAD} {{ {body} }}", w=W), {"x": X}, "planted", repro=tmp_path).findings
    folder = tmp_path / finding.reproducer
    assert finding.shareable
    assert values_in(folder).isdisjoint(map(float, [*W.flat, *X.flat, *(X @ W).flat]))
    readme = (folder / "README.txt").read_text()
    assert "Safe to share" in readme
    assert finding.worst is None or finding.message not in readme
    assert_reproduces(tmp_path, finding)


@pytest.mark.parametrize("name", ["wrong", "refused"])
def test_a_weight_of_a_real_size_is_replaced_too(name, tmp_path):
    w = normal(4, 1024, seed=1)
    model = parse(f"g (float[2, 4] x) => (float[2, 1024] {name}) {{ {name} = MatMul(x, w) }}", w=w)
    [finding] = verify(model, {"x": X}, "planted", repro=tmp_path).findings
    assert finding.shareable
    assert np.isin(list(values_in(tmp_path / finding.reproducer)), w).mean() < 0.01
    assert_reproduces(tmp_path, finding)


def test_so_is_a_converters(tmp_path):
    model, converted = (parse(f"{HEAD} {{ y = Gemm<transB = {turned}>(x, w) }}", w=W) for turned in (0, 1))
    [finding] = verify(model, {"x": X}, converted=converted, repro=tmp_path).findings
    assert finding.shareable
    assert values_in(tmp_path / finding.reproducer).isdisjoint(map(float, [*W.flat, *X.flat]))
    assert_reproduces(tmp_path, finding)


def test_a_fault_in_the_weights_keeps_them_and_is_not_published(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, weight in {"a.onnx": W, "b.onnx": W.T.copy()}.items():
        save(tmp_path, name, parse(f"{HEAD} {{ y = MatMul(x, w) }}", w=weight))
    command = ["verify", "a.onnx", "--converted=b.onnx", "--target=onnxruntime", "--json=out.json"]
    assert main([*command, "--repro=all"]) == 1
    [readme] = tmp_path.glob("all/*/README.txt")
    assert "NOT SAFE TO SHARE" in readme.read_text()
    assert main([*command, "--repro=safe", "--shareable-only"]) == 1
    report = json.loads((tmp_path / "out.json").read_text())
    assert not list(tmp_path.glob("safe/*"))
    assert (report["findings"][0]["reproducer"], "Left out: 1 reproducer" in report["notes"][-1]) == ("", True)


@pytest.mark.slow
def test_an_exporters_fault_is_shown_on_random_values(tmp_path):
    torch = pytest.importorskip("torch")

    class Pooling(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.avg_pool2d(x, 2, divisor_override=3)

    x = torch.tensor(normal(1, 1, 4, 4))
    [finding] = verify(Pooling(), x, repro=tmp_path).findings
    folder = tmp_path / finding.reproducer
    assert finding.shareable
    kept = [*np.load(folder / "inputs.npz").values(), *torch.export.load(folder / "model.pt2").example_inputs[0]]
    assert not any(np.isin(each, x).any() for each in kept)
    assert_reproduces(tmp_path, finding)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int4", "uint8", "int64", "bool", "complex64"])
def test_random_values_keep_type_shape_and_range(dtype):
    own = (np.arange(64).reshape(8, 8) % 7 + 1).astype(np.float32).astype(dtype)
    new = random_like(own, np.random.default_rng(0))
    assert (new.dtype, new.shape) == (own.dtype, own.shape)
    assert not np.array_equal(new, own)
    assert 0 <= new.astype(complex).real.min() <= new.astype(complex).real.max() <= 8
