"""Follows the user's nodes through lowering, partitioning and conversion."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from ..tensorrt.library import Library
from ..tensorrt.parsing import label
from ..tensorrt.trace import Node
from . import internals

KEY = "opblame"


def mark(node: fx.Node, owner: str) -> None:
    """PyTorch hands a node's `custom` entry on to whatever the node is decomposed into."""
    node.meta["custom"] = {**(node.meta.get("custom") or {}), KEY: owner}
    for argument in node.all_input_nodes:
        if argument.op == "get_attr":
            body = operator.attrgetter(str(argument.target))(node.graph.owning_module)
            for inner in body.graph.nodes if isinstance(body, fx.GraphModule) else ():
                mark(inner, owner)


def owner_of(node: fx.Node) -> str:
    return str((node.meta.get("custom") or {}).get(KEY, ""))


@dataclass
class Provenance:
    """What became of each of the user's nodes in one compilation. A node that is in no table was folded away."""

    library: Library
    announce: Callable[[str], None]
    """Is told each change of `converting`."""
    cut: bool
    """Whether the program is one that we have cut from the user's."""
    layers: dict[str, list[str]] = field(default_factory=dict)
    """Of each node that a converter was called for."""
    warnings: dict[tuple[str, str], None] = field(default_factory=dict)
    converting: str = ""
    """The node whose converter is at work, or has raised."""
    passes_through: str = ""
    """A node whose converter gave an engine's input as its output."""
    _pending: dict[int, fx.Node] = field(default_factory=dict)
    _makers: dict[str, Node] = field(default_factory=dict)
    _owners: dict[Any, list[str]] = field(default_factory=dict)

    def note_lowered(self, module: fx.GraphModule) -> None:
        live: set[fx.Node] = set()
        for number, node in enumerate(reversed(module.graph.nodes)):
            # A lowering pass may leave behind a node that nothing reads any more, which then runs nowhere.
            if node.is_impure() or not live.isdisjoint(node.users):
                live.add(node)
            if node.op == "call_function":
                if not owner_of(node):  # A lowering pass made it, in place of what its readers read before.
                    mark(node, next(filter(None, map(owner_of, (*node.users, *node.all_input_nodes))), ""))
                node.meta[KEY] = number
                if node in live and node.target is not operator.getitem:
                    self._pending[number] = node

    def convert(self, node: fx.Node, network: Any, converter: Callable[[], Any]) -> Any:
        self.converting = owner = owner_of(node) if node.op == "call_function" else ""
        self.announce(owner)
        result = converter()
        self.converting = ""
        self.announce("")
        # TensorRT refuses a tensor that is both input and output, which in a cut is our doing.
        if owner and getattr(result, "is_network_input", False):
            if self.cut:
                result = network.add_identity(result).get_output(0)
            elif any(reader.op == "output" for reader in node.users):
                self.passes_through = owner
        owners = self._owners.setdefault(network, [])
        made = [network.get_layer(index) for index in range(len(owners), network.num_layers)]
        owners += [owner] * len(made)
        if owner:
            self._pending.pop(node.meta.get(KEY, -1), None)
            self.layers.setdefault(owner, []).extend(label(self.library.kind(each), each.name) for each in made)
        return result

    def maker(self, network: Any, layer: int) -> Node | None:
        owner = self._owners[network][layer]
        return self._makers.setdefault(owner, Node(owner, owner, "")) if owner else None

    def warn(self, node: str, text: str) -> None:
        self.warnings[node, text] = None

    def fallbacks(self) -> dict[str, str]:
        """Each node of which some part is left to PyTorch, with why. It holds once the compilation has succeeded."""
        reasons: dict[str, list[str]] = {}
        for node in reversed(self._pending.values()):
            reasons.setdefault(owner_of(node), []).append(internals.why_not_converted(node))
        return {owner: ", and ".join(dict.fromkeys(said)) for owner, said in reasons.items() if owner}
