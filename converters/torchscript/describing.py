"""Where in the user's code a TorchScript node comes from, and whether it is random."""

import re

from opblame.converters.process.messages import NodeEntry
from opblame.converters.pytorch.describing import TORCH_FILE
from opblame.converters.torchscript.dataflow import Node, Step, nested

RANDOM = re.compile(r"::(rand|bernoulli|multinomial|normal|uniform|(new_)?empty)")
NO_FILE = ("code/__torch__", "<string>")
"""Code that TorchScript has printed, and its built-in functions, such as the one behind `//`."""
TRACED_FRAME = re.compile(r"^(?P<file>.+)\((?P<line>\d+)\): \S+$", re.MULTILINE)
SCRIPTED_FRAME = re.compile(r'\A *File "(?P<file>.+)", line (?P<line>\d+)\n(?s:.*?)(?P<code>.*)\n *~+ <--- HERE')


def describe(step: Step) -> NodeEntry:
    return {
        "name": step.name,
        "op": step.node.kind(),
        "inputs": step.reads,
        "outputs": step.outputs,
        "module": _module(step.node),
        "source": _source(step.node.sourceRange().partition("\nSerialized ")[0]),
        "condition": step.condition,
    }


def is_random(node: Node) -> bool:
    """Whether its kind says so. Dropout and attention are only known to be random by drawing numbers."""
    return any(RANDOM.search(inner.kind()) for inner in nested(node) if inner is node or "empty" not in inner.kind())


def _module(node: Node) -> str:
    """A scope is `Class::attribute` for each level. An item of a Sequential repeats its parent's name."""
    path: list[str] = []
    for name in filter(None, (level.rpartition("::")[2] for level in node.scopeName().split("/"))):
        path = [*path[:-1], name] if path and name.startswith(f"{path[-1]}.") else [*path, name]
    return ".".join(path)


def _source(text: str) -> str:
    frames = list(SCRIPTED_FRAME.finditer(text)) or list(TRACED_FRAME.finditer(text))
    frame = next((one for one in frames if not TORCH_FILE.search(one["file"])), frames[0] if frames else None)
    if not frame or frame["file"].startswith(NO_FILE):
        return ""
    code = frame.groupdict().get("code", "").strip()
    return f"{frame['file'].rpartition('site-packages/')[2]}:{frame['line']}" + (f": {code}" if code else "")
