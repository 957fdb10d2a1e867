"""Runs NVIDIA's builder on a parsed network and explains its refusals."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from ..backend import Feeds, RefusedError, Settings, UnavailableError
from .gpu import gpu_name
from .library import ERRORS
from .messages import is_machine_trouble, is_out_of_memory, join, readable, unfit_end
from .parsing import Parsed

# The builder names a fused region after its first and last layer, which are no more suspect than the others.
_REGION = re.compile(r"\{ForeignNode\[.*?\]\}")


Ranges = dict[str, list[list[int]]]
"""By binding name: the least, the best and the greatest."""


def configure(parsed: Parsed, feeds: Feeds, settings: Settings) -> Any:
    """A builder configuration for the setting `profile`, and where that says nothing, for exactly these feeds."""
    trt, builder = parsed.library.trt, parsed.library.builder
    config = builder.create_builder_config()
    if settings.get("strict", True):
        config.set_flag(trt.BuilderFlag.STRICT_NANS)
    (config.set_flag if settings.get("tf32") else config.clear_flag)(trt.BuilderFlag.TF32)
    profile = builder.create_optimization_profile()
    shapes, values = ranges(parsed, feeds, settings)
    for name, ends in shapes.items():
        profile.set_shape(name, *ends)
    for name, ends in values.items():
        profile.set_shape_input(name, *ends)
    config.add_optimization_profile(profile)
    return config


def ranges(parsed: Parsed, feeds: Feeds, settings: Settings) -> tuple[Ranges, Ranges]:
    """Of the shapes of dynamic inputs, and of the values of those that TensorRT computes shapes from."""
    profile = settings.get("profile") or {"opt": {}, "by_value": ()}
    shapes, values = {}, {}

    def ends(name: str, own: list[int], by_value: bool) -> list[list[int]]:
        is_given = name in profile["opt"] and (name in profile["by_value"]) == by_value
        return [list(profile[end][name]) if is_given else own for end in ("min", "opt", "max")]

    for name, value in parsed.bind(feeds).items():
        tensor = parsed.inputs[name]
        if -1 in tuple(tensor.shape):
            shapes[tensor.name] = ends(name, list(value.shape), False)
        if tensor.is_shape_tensor and value.dtype.kind in "ib":
            values[tensor.name] = ends(name, [int(element) for element in value.flat], True)
    return shapes, values


def compile_plan(parsed: Parsed, config: Any, settings: Settings) -> Any:
    """The serialised engine. The builder's warnings are added to `parsed`."""
    library = parsed.library
    # RTX times no kernels as it builds, and keeps the timing cache's API only as a stub.
    cache = Path(settings["timing_cache"]) if settings.get("timing_cache") and not library.is_rtx else None
    if cache:
        timings = _read_timings(config, cache)
    with library.recording() as messages:
        plan = library.builder.build_serialized_network(parsed.network, config)
    if plan is None:
        raise refusal(parsed, "builder refuses", messages)
    if cache:
        write_atomically(cache, timings.serialize())
    for message in (message for severity, message in messages if severity == "WARNING"):
        for key in (named_nodes(parsed, text) or [""]) if (text := readable(message)) else ():
            if end := unfit_end(message):
                parsed.unfit.append((end, key, text))
            else:
                parsed.warnings.append((key, text))
    return plan


def refusal(parsed: Parsed, what: str, messages: Iterable[tuple[str, str]]) -> Exception:
    """The exception for a step that failed with these log messages. `what` reads like "builder refuses"."""
    errors = [message for severity, message in messages if severity in ERRORS]
    subject = f"{parsed.library.flavour}'s {what}"
    if trouble := machine_trouble(parsed.library.flavour, errors):
        return trouble
    reasons = [readable(error) for error in errors]
    nodes: dict[str, str] = {}
    for reason in reasons:
        for key in named_nodes(parsed, reason) or _implied_nodes(parsed, reason):
            nodes.setdefault(key, f"{subject} it: {reason}")
    return RefusedError(f"{subject} the model: {join(reasons) or 'it gives no reason.'}", nodes)


def machine_trouble(flavour: str, errors: Sequence[str]) -> UnavailableError | None:
    if any(map(is_out_of_memory, errors)):
        return UnavailableError(f"{flavour} ran out of memory on this machine.")
    said = [error for error in errors if is_machine_trouble(error)]
    if said and gpu_name():
        return UnavailableError(f"{flavour} can't use this {gpu_name()} or its driver. {join(said)}")
    return None


def named_nodes(parsed: Parsed, message: str) -> list[str]:
    """The keys of the nodes whose layers a message names.

    A name made of letters alone may as well be a word of the message ("input", "shape"), so it counts only where
    TensorRT puts names: before a colon at the start, or after a layer's class.
    """
    message = _REGION.sub("", message)
    keys = []
    for index, layer in enumerate(parsed.network):
        name, key = layer.name, parsed.owner(index)
        # Constants carry their tensor's name, and belong to whichever node reads them first.
        if not key or name not in message or parsed.library.kind(layer) == "CONSTANT":
            continue
        if name.isalpha():
            pattern = rf"^{name}:|\bI[A-Z]\w+Layer {name}\b(?![/.]\w)|failed\. {name} has no\b"
        else:
            pattern = rf"(?<![\w/.:-])(?<![Tt]ensor ){re.escape(name)}(?!\w|[/.:-]\w)"
        if re.search(pattern, message):
            keys.append(key)
    return list(dict.fromkeys(keys))


def _implied_nodes(parsed: Parsed, message: str) -> list[str]:
    """The keys of the nodes that a message points to, by a tensor or a type of layer, where it names no layer."""
    layers = list(enumerate(parsed.network))
    if read := re.search(
        r"Tensor (.+) has datatype \w+ but is not consumed by|Quantized constant \((.+?)\) is", message
    ):
        return [node.key for node in parsed.trace.readers(read[1] or read[2])]
    if written := re.search(r"Tensor (.+) has datatype \w+ but is not produced by", message):
        suspects = [
            index
            for index, layer in layers
            if any(layer.get_output(output).name == written[1] for output in range(layer.num_outputs))
        ]
    elif "Attention operation was not supported" in message:
        suspects = [index for index, layer in layers if parsed.library.kind(layer) == "ATTENTION_INPUT"]
    else:
        suspects = []
    keys = {parsed.owner(index) for index in suspects} - {""}
    return list(keys) if len(keys) == 1 else []  # Among several attentions, the message may be about any.


def write_atomically(path: Path, content: Any) -> None:
    """Several workers may share the file, and none may see half of it."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        raise UnavailableError(f"Could not write {path}: {error}") from error


def _read_timings(config: Any, path: Path) -> Any:
    timings = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
    if timings is None or not config.set_timing_cache(timings, False):  # Damaged, or from another GPU or version.
        timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)
    return timings
