"""Makes a program of pieces of another, each reading the reference's own tensors.

The pieces keep the program's symbolic sizes, since converters take other paths for dynamic shapes. Weights, and what is
derived from them alone, stay constants. Arithmetic on sizes is done again inside each piece that needs it.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export import graph_signature as signature

from opblame.converters.process.tensors import Tensor
from opblame.converters.pytorch import internals as torch_internals
from opblame.converters.pytorch.arrays import from_array
from opblame.converters.pytorch.dataflow import Dataflow, Step, with_inner_nodes, written_by
from opblame.converters.torch_trt import internals, provenance

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Source:
    """The program that is cut."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        self.steps = {step.node.name: step for step in flow.steps}
        self.order = {name: number for number, name in enumerate(self.steps)}
        self.makers = {name: step for step in flow.steps for name in step.outputs.values()}
        self.fake = internals.fake_tensors(flow.program)

    @cached_property
    def has_doubles(self) -> bool:
        nodes = (inner for node in self.flow.program.graph.nodes for inner in with_inner_nodes(node))
        values = internals.leaves([node.meta.get("val") for node in nodes])
        return any(getattr(value, "dtype", None) in (torch.float64, torch.complex128) for value in values)

    @cached_property
    def constants(self) -> set[str]:
        names = {node.name for node in self.flow.fixed}
        for step in self.flow.steps:
            draws = any(
                torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
                for node in with_inner_nodes(step.node)
            )
            if names.issuperset(step.reads.values()) and not draws:
                names.update(step.outputs.values())
        return names

    def inputs(self, traced: Mapping[str, Tensor]) -> list[Any]:
        """The arguments of the whole program, flattened."""
        flow = self.flow
        return [
            from_array(traced[node.name].array(), node.meta["val"]) if node in flow.inputs else flow.fixed[node]
            for node in torch_internals.user_placeholders(flow.program)
        ]


@dataclass
class Piece:
    nodes: list[str]
    wanted: list[str]
    made: dict[str, Any] = field(default_factory=dict)
    """What stands for each of the program's tensors."""
    overwritten: set[str] = field(default_factory=set)
    helpers: list[str] = field(default_factory=list)
    """The nodes that compute its sizes."""
    outputs: dict[str, int] = field(default_factory=dict)
    """Those of `wanted` that it can give, with their positions among the cut's outputs."""


class Cut:
    def __init__(self, source: Source, pieces: Sequence[Piece], traced: Mapping[str, Tensor]) -> None:
        self.source, self.pieces, self.traced = source, pieces, traced
        self.root = torch.nn.Module()
        self.graph = fx.Graph(owning_module=self.root)  # type: ignore[arg-type]
        self.weights: dict[fx.Node, torch.Tensor] = {}
        self.reads: dict[fx.Node, tuple[str, Any]] = {}
        """The traced tensor that each input takes, and what it is like."""
        self.frozen: list[object] = []
        """The numbers of this trace that the cut holds. Another trace can use it only if it has the same."""
        self.results: list[fx.Node] = []
        self._shared: dict[str, fx.Node] = {}
        for piece in pieces:
            self._add_piece(piece)
        self.graph.output(tuple(self.results))
        for node in reversed([*self.weights, *self.reads]):
            if (first := next(iter(self.graph.nodes))) is not node:
                first.prepend(node)

    def inputs(self) -> list[torch.Tensor]:
        return [from_array(self.traced[name].array(), like) for name, like in self.reads.values()]

    def module(self) -> fx.GraphModule:
        """Takes the weights, then the inputs."""
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        return fx.GraphModule(copy.deepcopy(self.root), graph)

    def program(self) -> ExportedProgram:
        kinds, argument = signature.InputKind, signature.TensorArgument
        module = self.module()
        names = [node.name for node in module.graph.find_nodes(op="placeholder")]
        weights = dict(zip(names, self.weights.values(), strict=False))
        takes = [
            signature.InputSpec(kinds.BUFFER, argument(name), name, persistent=True)
            if name in weights
            else signature.InputSpec(kinds.USER_INPUT, argument(name), None)
            for name in names
        ]
        gives = [
            signature.OutputSpec(signature.OutputKind.USER_OUTPUT, _argument(node), None)
            for node in internals.leaves(module.graph.output_node().args)
        ]
        return internals.program_of(
            module, signature.ExportGraphSignature(takes, gives), weights, self.source.flow.program
        )

    def _add_piece(self, piece: Piece) -> None:
        for name in sorted(piece.nodes, key=self.source.order.__getitem__):
            self._add_step(piece, self.source.steps[name])
        own = {name for node in piece.nodes for name in self.source.steps[node].outputs.values()}
        positions: dict[fx.Node, int] = {}
        for name in piece.wanted:
            if name in own and name not in piece.overwritten and isinstance(made := piece.made.get(name), fx.Node):
                if made not in positions:
                    positions[made] = len(self.results)
                    self.results.append(made)
                piece.outputs[name] = positions[made]

    def _add_step(self, piece: Piece, step: Step) -> None:
        owner = step.node.name
        operands = {node: self._read(piece, node, step.reads[node]) for node in step.node.all_input_nodes}
        for node in written_by(step.node):
            if (root := _root(operands[node])).op == "placeholder":
                self._copy_before_writing(piece, root, owner)
                operands = {node: piece.made[step.reads[node]] for node in operands}
        made = self.graph.node_copy(step.node, operands.__getitem__)
        provenance.mark(made, owner)
        written = {_root(operands[node]) for node in written_by(step.node)}
        changed = {
            name
            for name, value in (piece.made.items() if written else ())
            if isinstance(value, fx.Node) and _root(value) in written
        }
        piece.overwritten |= changed
        for node, position in step.results.items():
            piece.made[node.name] = made if position is None else self.graph.node_copy(node, lambda _: made)
            provenance.mark(piece.made[node.name], owner)
        # Only a view that the piece itself has made sees the write. Any other is an input, as the trace has it.
        for node, name in step.versions.items():
            if step.reads[node] in changed:
                before = piece.made[step.reads[node]]
                piece.made[name] = made if before is torch_internals.viewed_by(made) else before

    def _copy_before_writing(self, piece: Piece, root: fx.Node, owner: str) -> None:
        """What an op writes to is seldom an input in the program, and the compiler treats inputs differently."""
        if self._shared.get(root.name) is root:
            del self._shared[root.name]
        mine = {value for value in piece.made.values() if isinstance(value, fx.Node)}
        readers = [node for node in root.users if node in mine]
        with self.graph.inserting_before(min(readers) if readers else None):
            clone = self.graph.call_function(torch.ops.aten.clone.default, (root,))
        clone.meta["val"] = root.meta["val"]
        provenance.mark(clone, owner)
        for reader in readers:
            reader.replace_input_with(root, clone)
        piece.made = {name: clone if value is root else value for name, value in piece.made.items()}

    def _read(self, piece: Piece, node: fx.Node, name: str) -> Any:
        if name in piece.made:
            return piece.made[name]
        like, maker = node.meta.get("val"), self.source.makers.get(name)
        if node in self.source.flow.fixed and name == node.name:
            piece.made[name] = self._constant(name, self.source.flow.fixed[node])
        elif isinstance(like, SYMBOLIC) and maker and not internals.depends_on_data(like):
            self._add_step(piece, maker)
            piece.helpers.append(maker.node.name)
        elif not isinstance(like, torch.Tensor):
            piece.made[name] = self.traced[name].array().item()
            self.frozen.append(piece.made[name])
        elif name in self.source.constants:
            piece.made[name] = self._constant(name, from_array(self.traced[name].array(), like))
        else:
            sizes = zip(like.shape, self.traced[name].shape, strict=False)
            shape = [value if internals.depends_on_data(size) else size for size, value in sizes]
            self.frozen += [size for size in shape if isinstance(size, int)]
            piece.made[name] = self._placeholder(name, self.source.fake(shape, like.dtype))
            self.reads[piece.made[name]] = name, like
        return piece.made[name]

    def _constant(self, name: str, value: Any) -> Any:
        if isinstance(value, fx.GraphModule):
            self.root.add_module(name, copy.deepcopy(value))
            return self.graph.get_attr(name)
        if not isinstance(value, torch.Tensor):
            return value
        if name not in self._shared:
            self._shared[name] = node = self._placeholder(name, self.source.fake(value.shape, value.dtype))
            # Batch norm in training updates its buffers, though its schema does not say so.
            self.weights[node] = value.detach() if isinstance(value, torch.nn.Parameter) else value.detach().clone()
        return self._shared[name]

    def _placeholder(self, name: str, like: torch.Tensor) -> fx.Node:
        node = self.graph.placeholder(f"cut_{name.replace('@', '_after_')}")
        node.target = node.name
        node.meta["val"] = like
        return node


def _root(node: fx.Node) -> fx.Node:
    while source := torch_internals.viewed_by(node):
        node = source
    return node


def _argument(node: fx.Node) -> Any:
    kinds: dict[type, Any] = {
        torch.SymInt: signature.SymIntArgument,
        torch.SymFloat: signature.SymFloatArgument,
        torch.SymBool: signature.SymBoolArgument,
    }
    return kinds.get(type(node.meta["val"]), signature.TensorArgument)(node.name)
