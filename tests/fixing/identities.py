"""For each identity, models whose last node it rewrites. Inputs are generated."""

# ruff: noqa: E501
import numpy as np

from tests.models import normal


def row(text, opset=18, **weights):
    """`text` is `INPUTS => OUTPUTS: NODES`."""
    ends, nodes = text.split(": ", 1)
    inputs, outputs = ends.split(" => ")
    return f"g ({inputs}) => ({outputs}) {{ {nodes} }}", opset, weights


def unary(op, shape="n,5", kind="float", opset=18, **weights):
    return row(f"{kind}[{shape}] x => y: y = {op}" + ("" if "(" in op else "(x)"), opset, **weights)


def binary(op, kind="float", opset=18):
    return row(f"{kind}[n,4] x, {kind}[4] z => y: y = {op}(x, z)", opset)


def image(op, opset=19, shape="n,4,5,6", **weights):
    return unary(op, shape, opset=opset, **weights)


def i64(*values):
    return np.int64(values)


def u8(*shape):
    return np.random.default_rng(0).integers(0, 255, shape).astype(np.uint8)


ONE, TENTH, ZERO = np.float32(1), np.float32(0.1), np.uint8(120)
KERNEL = normal(6, 2, 3, 2)
BRANCHES = "then_branch = t () => (float[2,3] a) { a = Sin(x) }, else_branch = e () => (float[2,3] b) { b = Cos(x) }"
FUSED = "com.microsoft"


def recurrent(op, gates, attributes="", rest="", ways=1, **weights):
    sizes = {"w": normal(ways, gates * 3, 2), "r": normal(ways, gates * 3, 3) / 2}
    return row(f"float[4,2,2] x => y, h: y, h = {op}<hidden_size = 3{attributes}>(x, w, r{rest})", **sizes, **weights)


def scatter(op, indices, updates, attributes):
    return row(f"float[4,3] x, float[{updates}] u => y: y = {op}<{attributes}>(x, at, u)", at=np.int64(indices))


ROWS = {
    "state_defaults": [unary("Trilu"), unary("Transpose"), image("Conv<group = 2>(x, w)", w=KERNEL)],
    "fold_operands": [row("float[2,3] x => y: s = Shape(x) a = Sub(s, c) y = ReduceSum(x, a)", c=i64(2, 2))],
    "fold": [row("float[2,3] x => y: s = Size(x) y = HannWindow(s)")],
    "mirror_axis": [unary("Softmax<axis = 0>")],
    "name_reduced_axes": [unary("ReduceMax"), unary("ReduceMean<axes = [-1]>", opset=13)],
    "name_squeezed_axes": [unary("Squeeze", "3,1,2")],
    "state_slice": [unary("Slice(x, a, b)", a=i64(0, 1), b=i64(2, 4))],
    "along_last_axis": [unary("LogSoftmax<axis = 0>"), unary("CumSum(x, a)", a=np.int64(0))],
    "with_leading_axis": [unary("Softmax", "5"), unary("ArgMax<keepdims = 0>", "5")],
    "with_one_rank": [binary("PRelu")],
    "broadcast_first": [binary("Add"), row("float[3,1] x, float[4] z => y: y = Mul(x, z)")],
    "drop_unused_outputs": [row("float[1,1,4] x => y: y, at = MaxPool<kernel_shape = [2]>(x)")],
    "function_body": [unary("Softsign"), row("float[n,2,3,4] q => y: y = Attention<is_causal = 1>(q, q, q)", 23)],
    "inline_function": [
        (
            """g (float[n] x) => (y) { y = local.Leak<slope = 0.5>(x) }
            <domain: "local", opset_import: ["": 18]> Leak<slope>(a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""",
            18,
            {},
        )
    ],
    "inline_taken_branch": [
        row(f"float[2,3] x => y: s = Size(x) c = Equal(s, k) y = If<{BRANCHES}>(c)", k=np.int64(6))
    ],
    "branches_as_where": [row(f"float[2,3] x, bool c => y: y = If<{BRANCHES}>(c)")],
    "unroll_loop": [
        row(
            """float[2] x => y, all: y, all = Loop<body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t, float[2] u)
            { d = Identity(c) t = Add(s, x) u = Sin(t) }>(n, go, x)""",
            n=np.int64(3),
            go=np.True_,
        )
    ],
    "unroll_scan": [
        row(
            """float[2] s, float[3,2] x => y, all: y, all = Scan<num_scan_inputs = 1, scan_input_directions = [1],
            body = b (float[2] a, float[2] c) => (float[2] t, float[2] u) { t = Add(a, c) u = Neg(t) }>(s, x)"""
        )
    ],
    "without_sequence": [
        row("float[n,5] x => y: s = SplitToSequence<axis = 1>(x, k) y = SequenceAt(s, k)", k=np.int64(2)),
        row(
            "float[n] x => y: z = Neg(x) s = SequenceConstruct(x) t = SequenceInsert(s, z) y = ConcatFromSequence<axis = 1, new_axis = 1>(t)"
        ),
    ],
    "without_optional": [row("float[n] x => y: o = Optional(x) y = OptionalGetElement(o)")],
    "widen_floats": [binary("Mean", "float16")],
    "widen_to_int32": [binary("Mul", "uint8"), unary("Relu", kind="int8")],
    "widen_to_int64": [binary("Max", "int32")],
    "integers_as_floats": [binary("Sub", "int8")],
    "retype_indices": [unary("Gather<axis = 1>(x, at)", at=i64(-1, 2))],
    "cast_like_as_cast": [row("float[n] x, float16[1] z => y: y = CastLike(x, z)")],
    "cast_in_two_steps": [unary("Cast<to = 10>", kind="int8")],
    "cast_of_truth": [unary("Cast<to = 9>"), unary("Cast<to = 1>", kind="bool")],
    "by_formula": [
        *map(unary, "Softplus Mish Sigmoid Softsign Tanh Sinh Cosh Asinh Acosh Atanh Tan Asin Acos Erf".split()),  # noqa: SIM905
        *map(unary, "Reciprocal Sqrt Round Ceil Floor Abs Neg Relu Sign HardSwish".split()),  # noqa: SIM905
    ],
    "exponential_unit": [unary("Elu<alpha = 2.0>"), unary("Selu"), unary("Celu<alpha = 2.0>")],
    "gelu": [unary("Gelu", opset=20), unary('Gelu<approximate = "tanh">', opset=20)],
    "leak_as_choice": [binary("PRelu"), unary("LeakyRelu")],
    "hard_sigmoid": [unary("HardSigmoid")],
    "clip_as_extremes": [unary("Clip(x, a, b)", a=ONE, b=TENTH), unary("Clip<min = 0.5>", opset=9)],
    "extreme_as_choice": [binary("Max"), binary("Min", "int32")],
    "in_pairs": [binary("Mean"), unary("Max(x, x, a)", a=ONE)],
    "add_as_sum": [binary("Sub")],
    "add_as_opposite": [binary("Add", "int32")],
    "power_as_products": [unary("Pow(x, p)", p=np.float32(3))],
    "power_in_one_type": [unary("Pow(x, p)", p=np.int64(3))],
    "float_remainder": [binary("Mod<fmod = 1>")],
    "is_nan": [row("float[n] x => y: r = Sqrt(x) y = IsNaN(r)")],
    "is_inf": [row("float[n] x => y: r = Reciprocal(x) y = IsInf<detect_negative = 0>(r)")],
    "logic_on_integers": [binary("Xor", "bool"), binary("Or", "bool")],
    "mirror_comparison": [binary("GreaterOrEqual")],
    "equal_by_order": [binary("Equal", "int32")],
    "where_as_logic": [row("bool[n] c, bool[n] x, bool[n] z => y: y = Where(c, x, z)")],
    "without_dropout": [row("float[n] x => y, kept: y, kept = Dropout(x)")],
    "binarizer": [unary("ai.onnx.ml.Binarizer<threshold = 0.5>")],
    "scaler": [unary("ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>")],
    "integer_remainder": [unary("Mod(x, d)", kind="int32", d=np.int32([3, -3, 5, -7, 2]))],
    "divide_magnitudes": [unary("Div(x, d)", kind="int8", d=np.int8([3, -3, 5, -7, 2]))],
    "complement": [unary("BitwiseNot", kind="uint8"), unary("BitwiseNot", kind="int64")],
    "bit_by_bit": [binary("BitwiseAnd", "int32"), binary("BitwiseXor", "int64"), binary("BitwiseOr", "uint8")],
    "shift_as_arithmetic": [
        unary(f'BitShift<direction = "{way}">(x, k)', kind="uint8", k=np.uint8([0, 1, 3, 7, 2]))
        for way in ("LEFT", "RIGHT")
    ],
    "without_narrow_integers": [row("int32[n] x => y: b = Cast<to = 2>(x) s = Mul(b, b) y = Cast<to = 1>(s)")],
    "long_arithmetic": [
        row(
            "int32[5] x => y: i = Cast<to = 7>(x) p = Mul(i, k) s = CumSum(p, a) y = Cast<to = 1>(s)",
            a=np.int64(0),
            k=np.int64(-70001),
        )
    ],
    "reduce_by_formula": [
        unary(f"Reduce{op}<keepdims = 0>(x, a)", a=i64(-1))
        for op in ("L1", "SumSquare", "L2", "LogSumExp", "Mean", "Min")
    ],
    "reduce_by_halves": [unary("ReduceProd(x, a)", a=i64(1))],
    "reduce_nothing": [unary("ReduceMax(x, a)", "2,0", a=i64(1))],
    "scan_by_doubling": [unary("CumSum<exclusive = 1, reverse = 1>(x, a)", a=np.int64(1))],
    "scan_by_mask": [unary("CumSum<reverse = 1>(x, a)", a=np.int64(0))],
    "position_of_extreme": [unary("ArgMin<select_last_index = 1>")],
    "softmax_by_formula": [unary("Softmax", "2,3,4", opset=11), unary("LogSoftmax"), unary("Hardmax")],
    "top_in_parts": [row("float[n,2500] x => y, at: y, at = TopK(x, k)", k=i64(2100))],
    "top_by_ranks": [row("float[n,5] x => y, at: y, at = TopK<largest = 0>(x, k)", k=i64(3))],
    "layer_norm": [row("float[n,5] x => y, m, s: y, m, s = LayerNormalization(x, w, w)", w=normal(5))],
    "rms_norm": [unary("RMSNormalization(x, w)", opset=23, w=normal(5))],
    "group_norm": [
        image("InstanceNormalization(x, w, w)", w=normal(4)),
        image("GroupNormalization<num_groups = 2>(x, w, w)", 21, w=normal(4)),
    ],
    "batch_norm": [image("BatchNormalization(x, w, w, w, v)", w=normal(4), v=np.abs(normal(4)))],
    "mean_variance_norm": [image("MeanVarianceNormalization")],
    "lp_norm": [unary("LpNormalization<p = 1>")],
    "global_pool": [image("GlobalLpPool<p = 3>"), image("GlobalMaxPool")],
    "scaled_global_norm": [image("GlobalLpPool<p = 3>")],
    "reshape_to_known": [unary("Flatten", "n,2,3")],
    "transpose_by_swaps": [unary("Transpose<perm = [1, 2, 0]>", "n,2,3")],
    "triangle_as_mask": [unary("Trilu<upper = 0>(x, k)", k=np.int64(-1))],
    "eye_as_comparison": [unary("EyeLike<k = 1>")],
    "slice_as_gather": [unary("Slice(x, a, b, c, a)", a=i64(-1, -2), b=i64(-(2**63), 0), c=i64(0, 1))],
    "split_as_slices": [row("float[n,5] x => y, z: y, z = Split<axis = 1, num_outputs = 2>(x)")],
    "concat_in_pairs": [unary("Concat<axis = 1>(x, x, x)")],
    "tile_as_expand": [unary("Tile(x, r)", r=i64(2, 3))],
    "expand_as_choice": [unary("Expand(x, s)", s=i64(2, 1, 1))],
    "constant_as_expand": [row("float[n] x => y: s = Shape(x) y = ConstantOfShape(s)")],
    "pad_by_parts": [
        unary(f'Pad<mode = "{mode}">(x, p)', opset=19, p=i64(0, 2, 0, -1))
        for mode in ("constant", "edge", "reflect", "wrap")
    ],
    "blocks_as_transpose": [
        image('DepthToSpace<blocksize = 2, mode = "CRD">'),
        unary("SpaceToDepth<blocksize = 2>", "n,2,4,6"),
    ],
    "reverse_as_gather": [unary("ReverseSequence(x, k)", "4,2", k=i64(3, 1))],
    "range_as_count": [row("float[n,5] x => y: s = Size(x) y = Range(a, s, d)", a=np.int64(1), d=np.int64(3))],
    "centre_crop": [unary("CenterCropPad(x, s)", "3,6", s=i64(6, 3))],
    "indices_from_start": [unary("Gather(x, at)", at=i64(-1, 0))],
    "gather_as_slice": [unary("Gather<axis = 1>(x, at)", at=np.int64(-1))],
    "gather_as_nd": [unary("Gather<axis = 1>(x, at)", "n,5,2", at=np.int64([[-1, 2]]))],
    "features_as_gather": [unary("ai.onnx.ml.ArrayFeatureExtractor(x, at)", at=i64(3, 0))],
    "elements_as_gather": [unary("GatherElements<axis = 1>(x, at)", "3,5", at=np.int64([[-1, 2], [0, 4]]))],
    "tuples_as_gather": [unary("GatherND<batch_dims = 1>(x, at)", "2,3,4", at=np.int64([[-1], [1]]))],
    "elements_by_mask": [
        scatter("ScatterElements", [[0, -1, 2], [0, 1, 2]], "2,3", 'reduction = "max"'),
        scatter("ScatterElements", [[0, 2]], "1,2", "axis = 1"),
    ],
    "tuples_by_mask": [scatter("ScatterND", [[0, 1], [0, 1], [-1, 2]], "3", 'reduction = "mul"')],
    "tuples_by_product": [scatter("ScatterND", [[1], [1]], "2,3", 'reduction = "add"')],
    "cache_update": [
        row('float[2,4,3] x, float[2,2,3] u => y: y = TensorScatter<mode = "circular">(x, u, at)', 24, at=i64(3, 1))
    ],
    "one_hot_as_comparison": [
        row("int64[n] x => y: y = OneHot<axis = 0>(x, d, v)", d=np.int64(4), v=np.float32([2, 5]))
    ],
    "compress_as_gather": [unary("Compress<axis = 1>(x, c)", c=np.array([True, False, True]))],
    "non_zero_by_count": [row("float[n,3] x => y: r = Relu(x) y = NonZero(r)")],
    "unpool_as_scatter": [
        unary("MaxUnpool<kernel_shape = [2], strides = [2]>(x, at)", "1,1,2", at=np.int64([[[1, 2]]]))
    ],
    "explicit_padding": [
        image('Conv<auto_pad = "SAME_LOWER", group = 2, strides = [2, 1]>(x, w)', w=KERNEL),
        image("MaxPool<kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1>", shape="n,1,h,w"),
    ],
    "pad_first": [image("MaxPool<kernel_shape = [3, 3], pads = [1, 0, 2, 1]>")],
    "dilate_weights": [image("Conv<dilations = [2, 3], group = 2>(x, w)", w=KERNEL)],
    "conv_as_product": [
        image("Conv<pads = [1, 0, 0, 2], strides = [2, 1], group = 2>(x, w, b)", w=KERNEL, b=normal(6))
    ],
    "transposed_as_conv": [
        image(
            "ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 1], output_padding = [1, 0], group = 2>(x, w)",
            w=normal(4, 3, 3, 2),
        )
    ],
    "pool_by_taps": [
        row(
            "float[n,2,5,6] x => y, at: y, at = MaxPool<kernel_shape = [2, 2], dilations = [2, 1], pads = [1, 0, 1, 1]>(x)"
        ),
        image(
            "AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1, count_include_pad = 1>"
        ),
        image("LpPool<kernel_shape = [2, 2], p = 3>"),
    ],
    "average_of_padded": [
        image("AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1>")
    ],
    "local_response": [image("LRN<size = 3>")],
    "columns_as_sum": [
        unary("Col2Im<strides = [2, 1], pads = [1, 0, 1, 0]>(x, s, b)", "n,8,9", s=i64(4, 4), b=i64(2, 2))
    ],
    "resize_by_matrices": [
        image('Resize<mode = "cubic", antialias = 1>(x, , s)', s=np.float32([1, 1, 0.6, 0.5])),
        image('Resize<axes = [2, 3], nearest_mode = "ceil">(x, , , s)', s=i64(7, 4)),
    ],
    "resize_by_gathers": [
        image(
            'Resize<mode = "cubic", antialias = 1, exclude_outside = 1, axes = [2, 3]>(x, , , s)',
            shape="1,2,h,w",
            s=i64(3, 2),
        ),
        image('Resize<mode = "linear">(x, , s)', shape="1,2,h,w", s=np.float32([1, 1, 1.5, 0.7])),
        image(
            'Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , s)',
            shape="1,2,h,w",
            s=np.float32([1, 1, 2.5, 2]),
        ),
        row(
            'float[1,2,h,w] x, float[1,2,6,v] z => y: s = Shape(z) y = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(x, , , s)'
        ),
    ],
    "grid_sample_by_gathers": [
        unary(f'GridSample<padding_mode = "{mode}">(x, grid)', "2,2,4,5", grid=normal(2, 3, 2, 2))
        for mode in ("zeros", "border", "reflection")
    ],
    "dft_as_product": [unary("DFT<onesided = 1>", "n,6,1"), unary("DFT<inverse = 1>", "n,4,2")],
    "stft_as_product": [unary("STFT(x, k, w)", "1,12,1", k=np.int64(3), w=normal(4))],
    "product_of_matrices": [binary("MatMul")],
    "product_as_sum": [binary("MatMul", "int32")],
    "gemm_as_matmul": [unary("Gemm<transB = 1, alpha = 2.0, beta = 0.5>(x, w, c)", w=normal(3, 5), c=normal(3))],
    "einsum_as_sum": [unary('Einsum<equation = "...ii,ij">(x, w)', "n,3,3", w=normal(3, 2))],
    "determinant_by_elimination": [unary("Det", "n,4,4")],
    "time_first": [recurrent("GRU", 3, ", layout = 1")],
    "state_zeros": [recurrent("LSTM", 4)],
    "lengths_by_masks": [
        row(
            'float[t,3,2] x, int32[3] k => y, h, c: y, h, c = LSTM<hidden_size = 3, direction = "bidirectional">(x, w, r, b, k, s, s)',
            w=normal(2, 12, 2),
            r=normal(2, 12, 3) / 2,
            b=normal(2, 24),
            s=normal(2, 3, 3),
        ),
        recurrent("GRU", 3, ', direction = "reverse"', ", , k", k=np.int32([1, 3])),
        recurrent("RNN", 1, "", ", , k", k=np.int32([4, 2])),
    ],
    "unroll_steps": [
        recurrent(
            "LSTM",
            4,
            ', direction = "bidirectional"',
            ", b, k, , , p",
            2,
            b=normal(2, 24),
            k=np.int32([4, 2]),
            p=normal(2, 9),
        ),
        recurrent("GRU", 3, ", linear_before_reset = 1", ", b", b=normal(1, 18)),
        recurrent("RNN", 1, ", clip = 0.5"),
    ],
    "quantise": [unary("QuantizeLinear(x, s, z)", s=TENTH, z=ZERO)],
    "dequantise": [unary("DequantizeLinear(x, s, z)", kind="uint8", s=np.abs(normal(5)), z=u8(5))],
    "integer_product": [unary("MatMulInteger(x, w, z, z)", kind="uint8", w=u8(5, 3), z=ZERO)],
    "quantised_product": [
        unary("QLinearMatMul(x, s, z, w, s, z, t, z)", kind="uint8", w=u8(5, 3), z=ZERO, s=TENTH, t=ONE)
    ],
    "integer_conv": [unary("ConvInteger(x, w, z)", "1,2,4,4", "uint8", w=u8(3, 2, 2, 2), z=ZERO)],
    "quantised_conv": [
        unary("QLinearConv(x, s, z, w, s, z, t, z)", "1,2,4,4", "uint8", w=u8(3, 2, 2, 2), z=ZERO, s=TENTH, t=ONE)
    ],
    "cast_as_quantisation": [unary("Cast<to = 17>", opset=21)],
    "fused_gelu": [unary(f"{FUSED}.FastGelu(x, b)", b=normal(5)), unary(f"{FUSED}.Gelu")],
    "quick_gelu": [unary(f"{FUSED}.QuickGelu")],
    "fused_conv": [
        image(f'{FUSED}.FusedConv<activation = "Clip", activation_params = [0.0, 1.0], group = 2>(x, w)', w=KERNEL)
    ],
    "fused_gemm": [unary(f'{FUSED}.FusedGemm<activation = "LeakyRelu", activation_alpha = 0.3>(x, w)', w=normal(5, 2))],
    "early_layer_norm": [unary("LayerNormalization(x, w, w)", opset=12, w=normal(5))],
    "skip_layer_norm": [
        row(f"float[n,2,4] x, float[n,2,4] z => y: y = {FUSED}.Skip{kind}LayerNormalization(x, z, w, w)", w=normal(4))
        for kind in ("", "Simplified")
    ],
    "embed_layer_norm": [
        row(
            f"int32[n,3] ids => y, k: y, k = {FUSED}.EmbedLayerNormalization(ids, , a, a, , w, w)",
            a=normal(9, 4),
            w=normal(4),
        )
    ],
    "fused_attention": [
        unary(
            f"{FUSED}.Attention<num_heads = 2>(x, w, b, k)", "2,3,4", w=normal(4, 12), b=normal(12), k=np.int32([3, 2])
        )
    ],
    "multi_head_attention": [unary(f"{FUSED}.MultiHeadAttention<num_heads = 2, unidirectional = 1>(x, x, x)", "n,3,4")],
    "rotary_embedding": [
        unary(
            f"{FUSED}.RotaryEmbedding<interleaved = {way}>(x, at, c, s)",
            "n,3,8",
            at=i64(1),
            c=normal(6, 2),
            s=normal(6, 2, seed=1),
        )
        for way in (0, 1)
    ],
    "negations_after": [row("float[n] x => z: y = Sin(x) z = Cos(y)")],
    "copy_after": [row("float[n] x => z: y = Sin(x) z = Cos(y)")],
    "max_after": [row("int32[n] x => z: y = Abs(x) z = Neg(y)")],
    "copy_before": [unary("Sin")],
}
