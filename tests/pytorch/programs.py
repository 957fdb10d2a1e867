"""Small programs, and the means to run what they export."""

import numpy as np
import onnx
import onnxruntime
import torch

from tests.upstream.exporters import WRONG


class Mutating(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = torch.nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        hidden = self.dense(x)
        tail = hidden[:, 1:]
        hidden[:, 1] += 5
        hidden.relu_()
        with torch.no_grad():
            self.calls.add_(1)
            hidden[0].neg_()
        x.mul_(3)
        return hidden.sin() + self.calls, tail.cos(), x.sum()


class Structured(torch.nn.Module):
    """Containers, constants, dynamic sizes, subgraphs, half types, and outputs that are repeated or handed through."""

    def forward(self, input, extra, factor, *, half):
        top, where = input.max(1)
        with torch.no_grad():
            quiet = (top * factor).sin()
        with torch.autocast("cpu", torch.float16):
            product = input @ input.T
        branch = torch.cond(input.sum() > 0, torch.cos, torch.sin, (input,))
        flat = (extra["ids"][1:] + 0.5).reshape(input.shape[0] * 2, 1)
        return {
            "twice": [quiet, quiet],
            "none": None,
            "input": input,
            "rest": (where, product.float(), branch, flat, half.float(), input.shape[0]),
        }


class Optimizable(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(2, 3, 1)
        self.norm = torch.nn.BatchNorm2d(3)
        self.norm.running_var.fill_(4)
        self.wrong = WRONG.module()

    def forward(self, x):
        hidden = torch.nn.functional.dropout(self.norm(self.conv(x)), training=False)
        return self.wrong(hidden).tanh(), torch.nn.functional.silu(hidden) + torch.arange(4), torch.fft.fft(x).imag


def run_onnx(export, traced):
    """Each tensor that the export maps, by the program's name for it. ONNX Runtime can't return bfloat16."""
    model = onnx.load(export.path)
    names = [name for name, tensor in export.tensors.items() if traced[tensor].dtype.name != "bfloat16"]
    present = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in present)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds = {name: as_ort_value(traced[tensor].array().copy()) for name, tensor in export.inputs.items()}
    values = session.run_with_ort_values(names, feeds)
    return {export.tensors[name]: value.numpy().copy() for name, value in zip(names, values, strict=True)}


def as_ort_value(array):
    element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element_type)


def differing(values, traced):
    def same(actual, expected):
        return (actual.shape, actual.dtype) == (expected.shape, expected.dtype) and np.allclose(
            actual, expected, atol=1e-4
        )

    return {name for name, value in values.items() if not same(value, traced[name].array())}
