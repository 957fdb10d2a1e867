"""Faults of ONNX Runtime, OpenVINO, TensorRT's parser and `onnx.reference`, each in the smallest model that has it."""

from dataclasses import dataclass, field

import numpy as np

from tests.models import normal, parse, save


@dataclass
class Case:
    target: str
    graph: str
    inputs: dict
    nodes: list
    stage: str
    kind: str = "values"
    remedy: str = ""
    severity: str = "error"
    weights: dict = field(default_factory=dict)
    opset: int = 22
    says: str = ""
    """Part of the finding's message."""

    def model(self):
        return parse(self.graph, self.opset, **self.weights)


CASES = {
    "a fusion that changes the result": Case(
        "onnxruntime",
        """g (int32[3] a, int32[3] b) => (int32[3] y) <int32 one = {1}> {
            n = Neg(a) d = Div(one, n) m = Mul(d, b) y = Neg(m)
        }""",
        {"a": np.int32([2, 3, 1]), "b": np.int32([8, 9, 5])},
        ["d", "m"],
        "optimize",
        remedy="DivMulFusion",
    ),
    "a fusion that throws": Case(
        "onnxruntime",
        """g (int32[3] x) => (int32[3] y) <int32 lo = {-1}, int32 hi = {5}> {
            n = Neg(x) r = Relu(n) c = Clip(r, lo, hi) y = Neg(c)
        }""",
        {"x": np.int32([-9, 3, -1])},
        ["r", "c"],
        "optimize",
        "crash",
        "FuseReluClip",
    ),
    "a node dropped only between others": Case(
        "onnxruntime",
        "g (double[2] x) => (double[2] y) <double tiny = {1e-100}> { r = Relu(x) a = Add(r, tiny) y = Log(a) }",
        {"x": np.float64([-1, 2])},
        ["a"],
        "optimize",
        remedy="NoopElimination",
    ),
    "a rounding skipped on purpose": Case(
        "onnxruntime",
        "g (float[8] x) => (float[8] y) { h = Cast<to = 10>(x) a = Abs(h) f = Cast<to = 1>(a) y = Sin(f) }",
        {"x": 2048 * normal(8)},
        ["h", "a", "f"],
        "optimize",
        severity="warning",
    ),
    "an op refused at run time": Case(
        "onnxruntime",
        """g (float[1,1,7] x) => (float[1,1,7] y) {
            c = Conv<auto_pad = "SAME_UPPER", dilations = [2]>(x, w) y = Neg(c)
        }""",
        {"x": normal(1, 1, 7)},
        ["c"],
        "execute",
        "unsupported",
        weights={"w": normal(1, 1, 3)},
    ),
    "a wrong shape, which only another runtime can show": Case(
        "onnxruntime",
        """g (float[1,1,7] x) => (float[1,1,7] y) {
            y = MaxPool<auto_pad = "SAME_UPPER", dilations = [2], kernel_shape = [3]>(x)
        }""",
        {"x": normal(1, 1, 7)},
        ["y"],
        "execute",
        "shape",
        opset=18,
    ),
    "an op with no translation": Case(
        "openvino",
        "g (float[2,2] x) => (float y) { t = Tanh(x) d = Det(t) y = Neg(d) }",
        {"x": normal(2, 2)},
        ["d"],
        "convert",
        "unsupported",
    ),
    "a crash": Case(
        "openvino",
        "g (float[0,2,3] x) => (float[0,3] y) <int64 at = {0}> { t = Tanh(x) s = Gather<axis = 1>(t, at) y = Neg(s) }",
        {"x": normal(0, 2, 3)},
        ["s"],
        "convert",
        "crash",
    ),
    "integers computed in 32 bits": Case(
        "openvino",
        "g (int64[3] x) => (int64[3] y) <int64 axis = {0}> { s = CumSum(x, axis) y = Neg(s) }",
        {"x": np.int64([2**30] * 3)},
        ["s"],
        "execute",
    ),
    "a softmax that is none": Case(
        "openvino",
        """g (float[3,3] x) => (float[3,3] y) <int64[1] last = {1}> {
            e = Exp(x) s = ReduceSum<keepdims = 0>(e, last) d = Div(e, s) y = Neg(d)
        }""",
        {"x": normal(3, 3)},
        ["e", "s", "d"],
        "optimize",
    ),
    "a wrong default in the parser": Case(
        "tensorrt-network",
        "g (float[4,4] x) => (float[4,4] y) { scores = Tanh(x) mask = Trilu(scores) y = Softmax(mask) }",
        {"x": normal(4, 4)},
        ["mask"],
        "convert",
    ),
    "a wrong shape from the parser": Case(
        "tensorrt-network",
        """g (float[1,1,2,2] x) => (float[1,1,1,1] y) {
            p = MaxPool<kernel_shape = [1, 1], strides = [2, 2], ceil_mode = 1>(x) y = Sin(p)
        }""",
        {"x": normal(1, 1, 2, 2)},
        ["p"],
        "convert",
        "shape",
    ),
}


OUTVOTED_REFERENCE = Case(
    "onnxruntime",
    """g (float[1,1,5] x) => (float[1,1,3] y) {
        y = AveragePool<kernel_shape = [2], strides = [2], auto_pad = "VALID", ceil_mode = 1>(x)
    }""",  # The specification's formula gives two windows. Its shape inference and both runtimes give three.
    {"x": normal(1, 1, 5)},
    ["y"],
    "execute",
    "shape",
    severity="warning",
    says="onnx.reference",
)
DOUBLES_AS_FLOATS = Case(
    "tensorrt-network",
    "g (double[4] x) => (double[4] y) { s = Sin(x) y = Exp(s) }",
    {"x": np.arange(4.0)},
    ["s", "y"],
    "convert",
    "dtype",
)
ONLY_ON_A_PROBE = Case(
    "openvino",
    "g (float[6] x) => (float[6] y) { s = Softplus(x) y = Log(s) }",
    None,
    ["s"],
    "execute",
    severity="warning",
)
PARSER_REFUSALS = Case(
    "tensorrt-network",
    """g (float[1,1,4,4] x) => (float[1,1] d, int64[4,n] z, float[1,1,4,4] m) {
        p = MaxPool<kernel_shape = [2, 2], dilations = [2, 2]>(x) t = Tanh(p) d = Det(t) z = NonZero(t) m = Trilu(x)
    }""",
    {"x": normal(1, 1, 4, 4)},
    ["d", "m", "p", "z"],
    "convert",
    opset=18,
)
"""Three ops that the parser refuses, and Trilu, which it gets wrong."""

TWO_FUSIONS = """g (int32[3] a, int32[3] b) => (int32[3] y) <int32 one = {1}, int32 lo = {-1}, int32 hi = {5}> {
    n = Neg(a) d = Div(one, n) m = Mul(d, b) s = Sub(m, a) r = Relu(s) c = Clip(r, lo, hi) y = Neg(c)
}"""
"""The first two cases in one graph."""
INTEGERS = {"a": np.int32([-2, -3, 1]), "b": np.int32([8, 9, 5])}


def trilu(folder):
    """Fails on TensorRT at "mask"."""
    return save(folder, "trilu.onnx", CASES["a wrong default in the parser"].model())
