"""Follows the parser's verbose log, to learn which ONNX node each layer and each warning belongs to.

A layer's metadata names its node too, but it is empty on the helper layers that make up most of a network.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .library import ERRORS
from .messages import readable

_INPUT = re.compile(r"Adding network input: (.*) with dtype: \w+, dimensions: ", re.DOTALL)
_OUTPUT = re.compile(r"Marking .*? as output: (.*)", re.DOTALL)
_NODE = re.compile(r"Parsing node: (.*) \[([^\[\]]*)\]$", re.DOTALL)
_PLUGIN_WITHOUT_GPU = re.compile(r"\) - Cuda Error in \w+: (35|100) ")  # No driver, or no device.
_UNSUPPORTED_INITIALIZER = re.compile(r"Found unsupported datatype \(\d+\) when importing initializer: (.*)")
_READS = "Searching for input: "
_INITIALIZER = "Importing initializer: "
_UNNAMED = "node_of_"  # The parser calls an unnamed node this, followed by its first output.


@dataclass
class Node:
    """An ONNX node, in the main graph or below it."""

    key: str
    """The key of this node or, inside a subgraph or function, of the main graph's node that holds it."""
    name: str
    op: str
    inputs: list[str] = field(default_factory=list)


class Trace:
    """A log listener for one parse into `network`."""

    def __init__(self, network: Any) -> None:
        self.inputs: list[str] = []
        """The ONNX names of the network's inputs, in order."""
        self.outputs: list[str] = []
        self.errors: list[str] = []
        self.unsupported_initializers: list[str] = []
        self.needs_gpu = False
        """Whether a plugin could not be created because there is no GPU."""
        self.open: list[Node] = []
        """The nodes being imported, outermost first. After a failed import, those that it failed in."""
        self._network = network
        self._count = 0
        self._initializer = ""
        self._nodes: list[Node] = []
        self._warnings: list[tuple[str, str, str]] = []
        """The node and the initializer being imported, either of which may be '', and the text."""
        self._first_layers = [0]
        self._makers: list[Node | None] = [None]

    def maker(self, layer: int) -> Node | None:
        """The node that was being imported when the layer with this index was added."""
        return self._makers[bisect_right(self._first_layers, layer) - 1]

    def readers(self, tensor: str) -> list[Node]:
        return [node for node in self._nodes if tensor in node.inputs]

    def warnings(self) -> Iterator[tuple[str, str]]:
        """Each warning with its node. One about an initializer of the main graph goes to the nodes that read it."""
        for key, initializer, text in self._warnings:
            if not initializer:
                yield key, text
                continue
            for reader in [key] if key else [node.key for node in self.readers(initializer)] or [""]:
                yield reader, f"Initializer {initializer}: {text}"

    def __call__(self, severity: str, message: str) -> None:
        if severity == "VERBOSE":
            self._follow(message)
        elif severity in ERRORS and _PLUGIN_WITHOUT_GPU.search(message):
            self.needs_gpu = True
        elif severity in ERRORS and (initializer := _UNSUPPORTED_INITIALIZER.search(message)):
            self.unsupported_initializers.append(initializer[1])
        elif severity in ERRORS and "Error Code" in message:  # The other errors repeat the parser's own list.
            self.errors.append(message)
        elif severity == "WARNING" and (text := readable(message)):
            self._warnings.append((self.open[0].key if self.open else "", self._initializer, text))

    def _follow(self, message: str) -> None:
        self._initializer = message.removeprefix(_INITIALIZER) if message.startswith(_INITIALIZER) else ""
        if self.open and message.startswith(_READS):
            self.open[-1].inputs.append(message.removeprefix(_READS))
        elif self.open and message.startswith(f"{self.open[-1].name} [{self.open[-1].op}] outputs:"):
            self.open.pop()
            self._mark()
        elif node := _NODE.match(message):
            name, op = node.groups()
            key = self.open[0].key if self.open else node_key(name, self._count)
            self._count += not self.open
            self.open.append(Node(key, name, op))
            self._nodes.append(self.open[-1])
            self._mark()
        elif graph_input := _INPUT.match(message):
            self.inputs.append(graph_input[1])
        elif graph_output := _OUTPUT.match(message):
            self.outputs.append(graph_output[1])

    def _mark(self) -> None:
        self._first_layers.append(self._network.num_layers)
        self._makers.append(self.open[-1] if self.open else None)


def node_key(logged_name: str, index: int) -> str:
    return f"#{index}" if not logged_name or logged_name.startswith(_UNNAMED) else logged_name
