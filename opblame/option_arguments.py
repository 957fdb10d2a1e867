"""The options of `opblame.verify`, for editors. `make options` writes this file: edit `Options` instead."""

from typing import Literal, TypedDict


class OptionArguments(TypedDict, total=False):
    precision: Literal["fp32", "tf32", "fp16", "bf16", "int8"] | None
    """The precision to convert to and check at. int8 is calibrated on the inputs."""
    keep_fp32: list[str] | None
    """A node, or an op, that fp16, bf16 and int8 leave in float32."""
    min_shapes: dict[str, list[int]] | list[str] | str | None
    """The least shapes that TensorRT builds for. By default what the program declares, or the samples' least."""
    opt_shapes: dict[str, list[int]] | list[str] | str | None
    """The shapes that TensorRT tunes for. By default the first sample's."""
    max_shapes: dict[str, list[int]] | list[str] | str | None
    """The greatest shapes that TensorRT builds for. By default what the program declares, or the samples' greatest."""
    no_tf32: bool | None
    """Build TensorRT's engine of the untouched model with TF32 off, which trtexec leaves on."""
    steps: int | None
    """The number of steps to run from each set of inputs, feeding outputs back. By default 1, or 3 with a feed and for
    a decoder that is given no inputs."""
    feed: dict[str, str] | list[str] | str | None
    """The input that an output is fed to in the next step. A decoder's cache and token need none."""
    edges: bool | None
    """Probe edge values even though inputs are given."""
    seed: int | None
    """The seed of generated inputs."""
    atol: float | None
    """The absolute error allowed in the model's outputs, in place of the derived tolerance."""
    rtol: float | None
    """The error allowed in the model's outputs, relative to each expected value, in place of the derived tolerance."""
    require: list[str] | None
    """A bound on the mean of a metric, against the model: max_abs, snr_db, cosine, top1, top5, exact or matched."""
    row_axis: list[str] | None
    """The axis along which an output's rows lie, for its metrics. By default the last."""
    search_seconds: float | None
    """The time allowed, per target, for narrowing faults that only show in a group of nodes."""
    time_limit: float | None
    """The time after which the run of a model ends with what it has found. The rest is reported as not checked."""
    opset: int | None
    """The opset at which to export a PyTorch model, in place of the exporter's default."""
    source_toolchain: str | None
    """The toolchain in which the model's own framework and its exporter run."""
