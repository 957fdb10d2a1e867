"""Builds the example models: `python examples/models.py FOLDER`. Nothing is downloaded."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper


@dataclass(frozen=True)
class Example:
    model: Path
    inputs: list[Path]
    targets: list[str]
    about: str


def build_all(folder: Path) -> list[Example]:
    folder.mkdir(parents=True, exist_ok=True)
    both = ["onnxruntime", "tensorrt-network"]
    return [
        Example(classifier(folder), [], both, "a healthy image classifier"),
        Example(attention(folder), [], both, "TensorRT's parser keeps the wrong triangle of a causal mask"),
        Example(moments(folder), [], ["onnxruntime"], "ONNX Runtime fuses a fourth-moment norm into LayerNorm"),
        Example(*entropy(folder), ["onnxruntime"], "PyTorch's exporter drops a + 1e-8"),
    ]


def classifier(folder: Path) -> Path:
    graph = """classifier (float[batch, 3, 16, 16] image) => (float[batch, 10] probabilities) {
        [conv] features = Conv<pads = [1, 1, 1, 1]>(image, kernel)
        [relu] active = Relu(features)
        [pool] pooled = GlobalAveragePool(active)
        [flatten] flat = Flatten(pooled)
        [head] logits = Gemm(flat, weight, bias)
        [softmax] probabilities = Softmax(logits)
    }"""
    return _save(folder / "classifier.onnx", graph, kernel=(8, 3, 3, 3), weight=(8, 10), bias=(10,))


def attention(folder: Path) -> Path:
    graph = """attention (float[6, 16] x) => (float[6, 16] y) <int64 one = {1}, int64[2] size = {6, 6}> {
        [query] q = MatMul(x, wq)
        [key] k = MatMul(x, wk)
        [flip] kt = Transpose(k)
        [scores] s = MatMul(q, kt)
        [fill] minus = ConstantOfShape<value = float[1] {-10000}>(size)
        [mask] future = Trilu(minus, one)
        [hide] masked = Add(s, future)
        [softmax] p = Softmax(masked)
        [mix] y = MatMul(p, x)
    }"""
    return _save(folder / "attention.onnx", graph, wq=(16, 16), wk=(16, 16))


def moments(folder: Path) -> Path:
    graph = """moments (float[batch, 16] x) => (float[batch, 16] y) <float four = {4}, float eps = {1e-5}> {
        [project] h = MatMul(x, weight)
        [mean] m = ReduceMean<axes = [-1]>(h)
        [centre] c = Sub(h, m)
        [fourth] p = Pow(c, four)
        [moment] v = ReduceMean<axes = [-1]>(p)
        [guard] g = Add(v, eps)
        [root] r = Sqrt(g)
        [divide] n = Div(c, r)
        [scale] s = Mul(n, gain)
        [shift] t = Add(s, bias)
        [squash] y = Tanh(t)
    }"""
    return _save(folder / "moments.onnx", graph, weight=(16, 16), gain=(16,), bias=(16,))


def entropy(folder: Path) -> tuple[Path, list[Path]]:
    import torch

    class Entropy(torch.nn.Module):
        def forward(self, counts: torch.Tensor) -> torch.Tensor:
            p = counts / counts.sum(-1, keepdim=True)
            return -(p * torch.log(p + 1e-8)).sum(-1)

    counts = np.array([[3, 0, 1, 4], [1, 1, 2, 0]], np.float32)
    torch.export.save(torch.export.export(Entropy(), (torch.from_numpy(counts),)), folder / "entropy.pt2")
    np.savez(folder / "entropy.npz", counts=counts)
    return folder / "entropy.pt2", [folder / "entropy.npz"]


def _save(path: Path, graph: str, **shapes: tuple[int, ...]) -> Path:
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 17]> {graph}')
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        model.graph.initializer.append(numpy_helper.from_array(random.normal(0, 0.3, shape).astype(np.float32), name))
    onnx.save(model, path)
    return path


if __name__ == "__main__":
    for example in build_all(Path(sys.argv[1] if len(sys.argv) > 1 else "models")):
        print(f"{example.model}: {example.about}")
