"""Live faults of the targets, each with its target and any inputs that it needs; and wrong conversions of a model."""

# ruff: noqa: E501
import numpy as np

from tests.fixing.identities import i64
from tests.models import normal, parse
from tests.upstream.runtimes import CASES

TENSORRT, OPENVINO, ORT = "tensorrt-network", "openvino", "onnxruntime"

ON_TARGETS = {
    "a function whose body holds another": (
        TENSORRT,
        parse("g (float[3,5] x) => (float y) { y = SoftmaxCrossEntropyLoss(x, k) }", k=i64(4, 0, 2)),
    ),
    "axes that are computed": (
        TENSORRT,
        parse(
            "g (float[n,3,4] x) => (float[n,3] y) { s = Shape<start = 1, end = 2>(x) a = Sub(s, one) y = ReduceSum<keepdims = 0>(x, a) }",
            one=i64(1),
        ),
    ),
    "ONNX Runtime's fused ops": (
        TENSORRT,
        parse(
            "g (float[n,3,8] x) => (float[n,3,8] y) { a = com.microsoft.Attention<num_heads = 2>(x, w, b) g = com.microsoft.BiasGelu(a, v) y = com.microsoft.SkipLayerNormalization(g, x, v, v) }",
            w=normal(8, 24) / 3,
            b=normal(24),
            v=normal(8),
        ),
    ),
    "uint8 inside the graph": (
        TENSORRT,
        parse(
            "g (int32[n,4] x) => (float[n,4] y) { b = Cast<to = 2>(x) t = Transpose(b) s = Add(t, t) u = Transpose(s) f = Cast<to = 1>(u) y = Sin(f) }"
        ),
    ),
    "a sequence": (
        TENSORRT,
        parse(
            "g (float[n,6] x) => (float[n,2] y) { s = SplitToSequence<axis = 1>(x, two) a = SequenceAt(s, z) b = SequenceAt(s, two) y = Mul(a, b) }",
            two=np.int64(2),
            z=np.int64(0),
        ),
    ),
    "a long TopK": (
        TENSORRT,
        parse("g (float[2,8400] x) => (float[2,5000] y, int64[2,5000] k) { y, k = TopK(x, n) }", n=i64(5000)),
    ),
    "a scatter that adds": (
        TENSORRT,
        parse(
            'g (float[6,4] x, int64[n,4] at, float[n,4] u) => (float[6,4] y) { y = ScatterElements<reduction = "add">(x, at, u) }'
        ),
    ),
    "an antialiased Resize": (
        TENSORRT,
        parse(
            'g (float[n,3,16,16] x) => (float[n,3,5,7] y) { s = Shape(x) l = Slice(s, z, two, z) c = Concat<axis = 0>(l, hw) y = Resize<mode = "linear", antialias = 1>(x,,, c) }',
            z=i64(0),
            two=i64(2),
            hw=i64(5, 7),
        ),
    ),
    "MaxPool's indices": (
        TENSORRT,
        parse(
            "g (float[n,2,6,6] x) => (float[n,2,3,3] y, int64[n,2,3,3] k) { y, k = MaxPool<kernel_shape = [2,2], strides = [2,2]>(x) }"
        ),
    ),
    "Attention with no kernel": (
        TENSORRT,
        parse("g (float[1,2,4,8] q) => (float[1,2,4,8] y) { y = Attention(q, q, q) }", 23),
    ),
    "one group": (
        TENSORRT,
        parse(
            "g (float[n,4,3,3] x) => (float[n,4,3,3] y) { y = GroupNormalization<num_groups = 1>(x, w, w) }",
            21,
            w=normal(4),
        ),
    ),
    "an odd power": (TENSORRT, parse("g (float[n,2,3,3] x) => (y) { y = GlobalLpPool<p = 1>(x) }", 22)),
    "a negative wrap": (
        TENSORRT,
        parse('g (float[n,5] x) => (y) { y = Pad<mode = "wrap">(x, p) }', 19, p=i64(0, 2, 0, -1)),
    ),
    "a mean of halves": (TENSORRT, parse("g (float16[n,5] x) => (y) { s = Sin(x) y = Mean(x, s, s) }")),
    "the softmax of a vector": (TENSORRT, parse("g (float[5] x) => (y) { s = Softmax(x) y = LogSoftmax(s) }")),
    "inside a branch": (
        TENSORRT,
        parse(
            "g (float[4,4] x, bool c) => (float[4,4] y) { y = If<then_branch = t()=>(float[4,4] a){s = Sin(x) a = Trilu(s) }, else_branch = e()=>(float[4,4] b){b = Cos(x) }>(c) }"
        ),
    ),
    "inside a function": (
        TENSORRT,
        parse(
            'g (float[4,4] x) => (float[4,4] y) { a = local.F(x) y = local.F(a) } <domain:"local", opset_import:["":18]> F(a)=>(b){s = Sin(a) b = Trilu(s) }'
        ),
    ),
    "inside a loop": (
        OPENVINO,
        parse(
            "g (float[2,2] x) => (float[2,2] y) { y = Loop<body = b(int64 k, bool c, float[2,2] s)=>(bool d, float[2,2] t){d = Identity(c) e = Det(s) f = Tanh(e) t = Add(s, f) }>(n, go, x) }",
            n=np.int64(3),
            go=np.True_,
        ),
    ),
    "an opset that is too new": (ORT, parse("g (float[n,5] x) => (y) { s = Abs(x) l = Log1p(s) y = Sin(l) }", 29)),
    "peepholes": (
        OPENVINO,
        parse(
            "g (float[4,2,2] x) => (y) { y = LSTM<hidden_size = 3>(x, w, r,,,,, p) }",
            w=normal(1, 12, 2),
            r=normal(1, 12, 3),
            p=normal(1, 9),
        ),
    ),
    "exclude_outside": (
        OPENVINO,
        parse(
            'g (float[1,1,4,4] x) => (y) { y = Resize<mode = "cubic", exclude_outside = 1>(x,, s) }',
            s=np.float32([1, 1, 2, 2]),
        ),
    ),
    "SAME padding on a dynamic axis": (
        ORT,
        parse(
            'g (float[n,1,t] x) => (y) { y = Conv<dilations = [2], strides = [2], auto_pad = "SAME_UPPER">(x, w) }',
            w=normal(2, 1, 3),
        ),
    ),
    "a baked batch": (
        ORT,
        parse("g (float[batch,6] x) => (float[batch,2,3] y) { s = Sin(x) y = Reshape(s, k) }", k=i64(1, 2, 3)),
    ),
    "two axes of one name": (
        TENSORRT,
        parse("g (float[n,4] x, float[n,4] z) => (float[m,4] y) { y = Concat<axis = 0>(x, z) }"),
        {"x": normal(2, 4), "z": normal(3, 4)},
    ),
    "a fusion that changes the result": (
        ORT,
        CASES["a fusion that changes the result"].model(),
        CASES["a fusion that changes the result"].inputs,
    ),
    "int64 in 32 bits": (
        OPENVINO,
        parse(
            "g (int32[3] x) => (float[3] y) { w = Cast<to = 7>(x) s = CumSum(w, a) y = Cast<to = 1>(s) }", a=np.int64(0)
        ),
        {"x": np.int32([2**30] * 3)},
    ),
}

WEIGHTS = {"w": normal(4, 3, 3, 3), "b": normal(4), "v": np.abs(normal(4)) + 0.5}
TEXT = """g (float[n,3,6,6] x) => (float[n,4] y) {
    c = Conv<pads = [1, 1, 1, 1]>(x, w) bn = BatchNormalization(c, b, b, b, v) r = Relu(bn)
    p = GlobalAveragePool(r) f = Flatten(p) y = Softmax(f)
}"""
NET = parse(TEXT, **WEIGHTS)

PAIRS = {
    "a shape that is read again": (
        parse(
            "g (float[n,4] x) => (float[n,4] y) { s = Shape(x) a = Expand(k, s) b = Mul(x, k) c = Reshape(b, s) y = Add(a, c) }",
            k=normal(4),
        ),
        parse(
            "g (float[n,4] x) => (float[n,4] y) { s = Shape(x) a = Expand(k, s) b = Mul(x, k) c = Reshape(b, s) y = Sub(a, c) }",
            k=normal(4),
        ),
    ),
    "a flipped weight": (NET, parse(TEXT, **WEIGHTS | {"w": WEIGHTS["w"][:, :, ::-1]})),
    "a wrong fold under other names": (
        NET,
        parse(
            "g (float[n,3,6,6] in) => (float[n,4] out) { t1 = Conv<pads = [1,1,1,1]>(in, w, b) t2 = Relu(t1) t3 = ReduceMean<axes = [2,3], keepdims = 0>(t2) out = Softmax(t3) }",
            13,
            w=WEIGHTS["w"],
            b=WEIGHTS["b"],
        ),
    ),
    "two faults": (
        NET,
        parse(TEXT.replace("Relu(bn)", "Sigmoid(bn)").replace("Softmax(f)", "Softmax<axis=0>(f)"), **WEIGHTS),
    ),
    "another layout": (
        NET,
        parse(
            "g (float[n,6,6,3] x) => (float[n,4] y) { t = Transpose<perm = [0,3,1,2]>(x) c = Conv<pads = [1,1,1,1]>(t, w) bn = BatchNormalization(c, b, b, b, v) u = Transpose<perm = [0,2,3,1]>(bn) r = LeakyRelu<alpha = 0.2>(u) f = ReduceMean<axes = [1,2], keepdims = 0>(r) y = Softmax(f) }",
            13,
            **WEIGHTS,
        ),
    ),
    "an older opset": (
        parse("g (float[2,3,4] x) => (float[2,3,4] y) { t = Tanh(x) s = Softmax<axis = 1>(t) y = Sin(s) }"),
        parse("g (float[2,3,4] x) => (float[2,3,4] y) { t = Tanh(x) s = Softmax<axis = 1>(t) y = Sin(s) }", 11),
    ),
    "a newer opset": (
        parse("g (float[2,3,4] x) => (float[2,3,4] y) { t = Tanh(x) s = Softmax<axis = 1>(t) y = Sin(s) }", 11),
        parse("g (float[2,3,4] x) => (float[2,3,4] y) { t = Tanh(x) s = Softmax<axis = 1>(t) y = Sin(s) }", 18),
    ),
    "a baked size": (
        parse("g (float[n,6] x) => (float[n,2,3] y) { s = Sin(x) y = Reshape(s, k) }", k=i64(-1, 2, 3)),
        parse("g (float[n,6] x) => (float[n,2,3] y) { s = Sin(x) y = Reshape(s, k) }", k=i64(2, 2, 3)),
    ),
    "a missing output": (
        parse("g (float[n,6] x) => (float[n,6] y, float[n,6] z) { y = Sin(x) z = Cos(y) }"),
        parse("g (float[n,6] x) => (float[n,6] y) { y = Sin(x) }"),
    ),
    "a dropped op": (
        parse("g (float[n,6] x) => (float[n,6] y) { a = Sin(x) r = Relu(a) y = Add(r, x) }"),
        parse("g (float[n,6] x) => (float[n,6] y) { a = Sin(x) y = Add(a, x) }"),
    ),
    "swapped operands": (
        parse("g (float[n,6] x) => (float[n,6] y) { a = Sin(x) b = Cos(x) y = Sub(a, b) }"),
        parse("g (float[n,6] x) => (float[n,6] y) { a = Sin(x) b = Cos(x) y = Sub(b, a) }"),
    ),
    "a wrong shape": (
        parse("g (float[2,6] x) => (float[2] y) { a = Sin(x) r = ReduceSum<keepdims = 0>(a, k) y = Exp(r) }", k=i64(1)),
        parse("g (float[2,6] x) => (float[2,1] y) { a = Sin(x) r = ReduceSum(a, k) y = Exp(r) }", k=i64(1)),
    ),
    "a wrong type": (
        parse("g (int64[4] x) => (float[4] y) { a = Cast<to = 1>(x) y = Div(a, k) }", k=np.float32(3)),
        parse("g (int64[4] x) => (int64[4] y) { y = Div(x, k) }", k=np.int64(3)),
    ),
    "an invalid node": (
        parse("g (float[2,6] x) => (float[2,6] y) { a = Sin(x) r = Add(a, k) y = Exp(r) }", k=normal(6)),
        parse("g (float[2,6] x) => (float[2,6] y) { a = Sin(x) r = Add(a, k) y = Exp(r) }", k=normal(5)),
    ),
    "swapped inputs": (
        parse("g (float[2,6] x, float[2,6] z) => (float[2,6] y) { a = Sin(x) y = Sub(a, z) }"),
        parse("g (float[2,6] x, float[2,6] z) => (float[2,6] y) { a = Sin(z) y = Sub(a, x) }"),
    ),
}
