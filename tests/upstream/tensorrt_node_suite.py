"""The cases of ONNX's node suite that parse, build and then do not match, each with its reason.

The reasons are model-labelled, and none is taken on trust. Each names the model that TensorRT computes instead,
and a test checks that ONNX's reference evaluator gives our outputs for that model.
"""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Fault:
    reason: str
    published: tuple[str, ...] = ()
    constant: tuple[str, ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    """TensorRT acts as if the node had these attributes. None stands for one that it ignores."""
    body: str = ""
    """Or as if the graph were these nodes, in ONNX's text format."""


_TRIU = ("triu_neg", "triu_out_neg_out", "triu_pos", "triu_out_pos", "triu_square_neg", "triu_one_row")
_BATCHWISE = ("gru_batchwise", "lstm_batchwise", "simple_rnn_batchwise")
_NONPAD = ("attention_4d_gqa_causal_nonpad_decode", "attention_4d_gqa_causal_nonpad_decode_fp16")

TENSORRT_FAULTS = [
    Fault(
        "Trilu's `upper` defaults to 0, where ONNX says 1",
        published=(*_TRIU, "triu", "triu_square"),
        constant=_TRIU,
        attributes={"upper": 0},
    ),
    Fault(
        "`layout=1` is ignored on recurrent ops",
        published=_BATCHWISE,
        constant=_BATCHWISE,
        attributes={"layout": None},
    ),
    Fault(
        "Attention's `nonpad_kv_seqlen` is ignored",
        published=_NONPAD,
        constant=_NONPAD,
        body="Y = Attention<is_causal=1>(Q, K, V)",
    ),
    Fault(
        "`ceil_mode` keeps a last window that starts past the input, in max pooling",
        published=("maxpool_2d_ceil_output_size_reduce_by_one",),
        body="""pads = Constant<value_ints=[0, 0, 0, 0, 0, 0, 1, 1]>()
                lowest = Constant<value=float {-inf}>()
                padded = Pad(x, pads, lowest)
                y = MaxPool<kernel_shape=[1, 1], strides=[2, 2]>(padded)""",
    ),
    Fault(
        "`ceil_mode` keeps a last window that starts past the input, in average pooling",
        published=("averagepool_2d_ceil_last_window_starts_on_pad",),
        body="""pads = Constant<value_ints=[0, 0, 1, 1, 0, 0, 3, 3]>()
                padded = Pad(x, pads)
                y = AveragePool<kernel_shape=[3, 3], strides=[3, 3]>(padded)""",
    ),
    Fault(
        "GlobalLpPool takes no absolute value, with p=1",
        published=("globallppool_3d",),
        body="axes = Constant<value_ints=[2, 3, 4]>() y = ReduceSum(x, axes)",
    ),
    Fault(
        "GlobalLpPool takes no absolute value, with p=3",
        published=("globallppool_1d_p3",),
        body="""axes = Constant<value_ints=[2]>() p = Constant<value_float=3.0>() root = Reciprocal(p)
                cubes = Pow(x, p) total = ReduceSum(cubes, axes) y = Pow(total, root)""",
    ),
    Fault(
        "HammingWindow keeps the coefficients of older opsets, and ignores `alpha` and `beta`",
        published=("hammingwindow", "hammingwindow_symmetric", "hammingwindow_alpha_beta"),
        attributes={"alpha": 25 / 46, "beta": 21 / 46},
    ),
    Fault("MeanVarianceNormalization ignores `epsilon`", published=("mvn_epsilon",), attributes={"epsilon": None}),
    Fault("SpaceToDepth ignores `mode`", published=("spacetodepth_crd_mode_example",), attributes={"mode": None}),
    Fault(
        "Pad wraps around the whole input, not around what a negative pad leaves of it",
        published=("negative_pad_wrap",),
        constant=("negative_pad_wrap",),
        body="order = Constant<value_ints=[1, 2, 3, 0, 1]>() y = Gather(x, order)",
    ),
    Fault(
        "Clip with constant bounds becomes max(min, min(max, x)), so `min` wins where it is the larger",
        constant=("clip_min_greater_than_max",),
        body="below = Min(x, max) y = Max(below, min)",
    ),
    Fault(
        "ReduceLogSumExp keeps its sum in fp16, where it overflows",
        constant=("reduce_log_sum_exp_float16_large_sum",),
        body="""powers = Exp(data) wide = Cast<to=1>(powers) total = ReduceSum(wide, axes)
                narrow = Cast<to=10>(total) reduced = Log(narrow)""",
    ),
    Fault(
        "Resize maps coordinates by the ratio of the lengths, not by `scales`, in linear mode",
        constant=("resize_downsample_scales_linear",),
        body='sizes = Constant<value_ints=[1, 1, 1, 2]>() Y = Resize<mode="linear">(X, , , sizes)',
    ),
    Fault(
        "Resize maps coordinates by the ratio of the lengths, not by `scales`, in cubic mode",
        constant=("resize_downsample_scales_cubic",),
        body='sizes = Constant<value_ints=[1, 1, 3, 3]>() Y = Resize<mode="cubic">(X, , , sizes)',
    ),
    Fault(
        "Resize maps coordinates by the ratio of the lengths, not by `scales`, with `exclude_outside`",
        constant=("resize_downsample_scales_cubic_A_n0p5_exclude_outside",),
        body="""sizes = Constant<value_ints=[1, 1, 3, 3]>()
                Y = Resize<mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1>(X, , , sizes)""",
    ),
]

# These differ by rounding alone: by less than ROUNDING steps of the output's type, at the scale of the input.
ROUNDING = 8
ROUNDING_ONLY = [
    Fault(
        "The case's own graph takes log(1 + tiny), which is 0 in any runtime that computes as it is told",
        published=tuple(
            f"logsoftmax_small_log_probability_{dtype}_axis_{axis}_expanded{version}"
            for dtype in ("float16", "float32", "float64")
            for axis in (0, 1, -1)
            for version in ("", "_ver18")
        ),
    ),
    Fault(
        "TensorRT computes float64 as float32, where a log-probability of -8e-18 is 0",
        published=tuple(f"logsoftmax_small_log_probability_float64_axis_{axis}" for axis in (0, 1, -1)),
    ),
    Fault(
        "The parser makes STFT a float32 convolution, whose sums miss an exact 0 by more than the suite's 1e-7",
        constant=("stft", "stft_with_window"),
    ),
]


def listed(form: str) -> set[str]:
    return {name for fault in TENSORRT_FAULTS + ROUNDING_ONLY for name in getattr(fault, form)}
