"""Turns TensorRT's log messages and parser errors into sentences that a user can read."""

import re
from collections.abc import Iterable

_ROUTINE = re.compile(
    r"has Int64 binding"
    r"|catchCudaError|CUDA driver version is insufficient|no CUDA-capable device|CUDA lazy loading"
    r"|Unable to determine GPU memory usage"
    r"|Input Tensor .* is unused or used only at compile-time"
    r"|^Unused Input: "
    r"|Empty initializer .* was provided with non-empty data"  # Said of every empty tensor that onnx writes.
    r"|this new instance will not be queryable"  # Two nodes of one name, as in a function that is called twice.
    r"|Weight at index \d+"  # One message per element; a summary follows.
    r"|logger passed into .* differs from one already"
)

_MACHINE_TROUBLE = re.compile(
    r"(?:cudaError|CUDA Error:) (?:3|35|46|100|209|214|222|802|803|804|999)\b|driver version is insufficient"
    r"|busy or unavailable|no kernel image is available|uncorrectable ECC|unsupported display driver"
    r"|SM \d+ is not supported|Unsupported SM",
    re.IGNORECASE,
)

_CLUTTER = [
    r"^Invalid Node - .*",
    r"^\w+\.[ch]pp:\d+: ",
    r"\[\w+\.(?:cpp|h)::?[^\]]*\] ?",
    r"\b\w+::\w+: (?=Error Code)",
    r"In node -?\d+ with name: .*? and operator: .*?\): [A-Z_]+: ",
    r"MyelinCheckException: \S+ ",
    r"CHECK\w*\(.*?\) failed\. (?=\s*[^\s)])(?!\s*In \S+ at /)",  # The condition stays where it is all that is said.
    r"Parameter check failed, condition: .*?\. (?=[A-Z])",
    r"\s*\bIn \S+ at /\S+?:\d+",
    r"\s*\(See https?://[^)]*\)",
    r"^Profile kM(?:IN|AX) values are not self-consistent\. ",
    r"kOPT values for profile \d+ violate shape constraints: ",
    r"\s*\bInstruction: [A-Z_]+.*",
    r"\s*Condition '\S+' violated: -?\d+ \S+ -?\d+\.",
]

_PLAINER = {
    r"Failed to convert ONNX date type to TensorRT data type": "its element type is not supported",
    r"^CHECK\w*\((.*)\) failed": r"Internal error: its check of `\1` failed",
    r"^Internal error: Assertion .* failed\. (.*) has no runners that implement it": r"It has no kernel for \1",
    # The logger cuts this advice off in mid-sentence.
    r"Alternatively, padded attention .*": "It may build once the node has the attribute TRT_decomposable=1.",
}


def is_routine(message: str) -> bool:
    return _ROUTINE.search(message) is not None


def is_out_of_memory(message: str) -> bool:
    return re.search(r"out ?of ?memory|bad_alloc|insufficient (?:workspace|memory)", message, re.IGNORECASE) is not None


def is_machine_trouble(message: str) -> bool:
    """What CUDA says of its driver or device, and never of a kernel. With no GPU, TensorRT logs it all the time."""
    return _MACHINE_TROUBLE.search(message) is not None


def unfit_end(message: str) -> str:
    """`min` or `max`, for a warning that the network can't run at that end of its profile."""
    found = re.match(r"Profile k(MIN|MAX) values are not self-consistent", message)
    return found[1].lower() if found else ""


def readable(message: str) -> str:
    """The message without source locations, C++ conditions and CUDA noise. Empty where nothing else is in it."""
    return join(_readable_line(line) for line in message.splitlines() if not is_routine(line))


def join(texts: Iterable[str]) -> str:
    """One paragraph of the distinct sentences, in order."""
    return " ".join(dict.fromkeys(part for text in texts for part in re.split(r"(?<=[.!?]) ", text) if part))


def _readable_line(line: str) -> str:
    for clutter in _CLUTTER:
        line = re.sub(clutter, "", line)
    if wrapped := re.fullmatch(r"Error Code \d+: ([\w ]+?) \((.*)\)\s*", line):
        kind, detail = wrapped.groups()
        line = f"Internal error: {detail}" if kind == "Internal Error" else detail
    # The parser's assertions read `condition && "why"` or `Assertion failed: condition: why`.
    elif explained := re.search(r'&& "(.*)"\)?\s*$', line) or re.search(r"Assertion failed: .*?: (.+)", line):
        line = explained[1].replace('" "', "")
    for obscure, plain in _PLAINER.items():
        line = re.sub(obscure, plain, line)
    line = " ".join(line.split())
    if line in ("", "false"):
        return ""
    return line if line.endswith((".", "!", "?")) else f"{line}."
