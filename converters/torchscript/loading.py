"""A TorchScript file, twice: untouched as the reference, and with its calls inlined, to read its inner tensors."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

import torch

from opblame.converters.backend import Array, Feeds
from opblame.converters.process import tensors
from opblame.converters.process.messages import Description, InputEntry, Stored
from opblame.converters.process.unfit import UnfitError
from opblame.converters.pytorch.arrays import is_value, to_array
from opblame.converters.pytorch.messages import State
from opblame.converters.pytorch.replaying import Call, remembers
from opblame.converters.torchscript import describing, internals
from opblame.converters.torchscript.dataflow import Dataflow, Node, Tap, nested, state_writers
from opblame.converters.torchscript.signature import Signature
from opblame.converters.torchscript.tapping import Listener, Tapped

RETURN = "return"


class RejectedError(Exception):
    """The inputs can't be traced."""


def load(model: str) -> Any:
    return torch.jit.load(model, map_location="cpu")  # type: ignore[no-untyped-call]


def load_inlined(model: str) -> Any:
    """Inlined as the exporter does it, which keeps each node's module path."""
    module = load(model).eval()
    torch._C._jit_pass_onnx_function_substitution(module.forward.graph)
    return module


class Loaded:
    def __init__(self, model: str, untouched: Any, inputs: list[InputEntry], samples: list[Stored]) -> None:
        self.model, self.inputs = model, inputs
        self.notes: list[str] = []
        was_training = {name for name, module in untouched.named_modules() if getattr(module, "training", False)}
        self.untouched, self.inlined = untouched.eval(), load_inlined(model)
        self.signature = Signature(untouched)
        self.graph = self.inlined.forward.graph
        has_modes = any(node.s("name") == "training" for node in self.graph.findAllNodes("prim::GetAttr"))
        if was_training and has_modes:
            self.notes.append("The module was saved in training mode. Like the exporter, opblame called eval().")
        self._writers = state_writers(self.graph)
        feeds, self.result, taken = self._survey([tensors.arrays_from_json(sample) for sample in samples])
        self.example = feeds
        given = self.signature.given(feeds)
        arguments = zip(self.signature.arguments, list(self.graph.inputs())[1:], strict=True)
        self.flow = Dataflow(self.graph, {value: given[a.name] for a, value in arguments if a.name in given}, taken)
        self._guards = {f"#{at}": (node, side) for at, (node, side) in enumerate(self.flow.fixed.items())}
        guards = [Tap(node, node.input(), name) for name, (node, _) in self._guards.items()]
        self._tapped = Tapped(self.graph, [*self.flow.taps, *guards])
        self._name_outputs(len(list(leaves(self.result))))
        self.seen: dict[str, torch.Tensor] = {}
        """Each tensor's type and shape on the first inputs."""
        self.random: set[str] = set()
        self.seen |= self._rehearse(self._as_saved(self.inlined))
        if was_training and has_modes:
            self._rehearse_training(was_training)

    def run(self, feeds: Feeds) -> dict[str, Any]:
        """The untouched module's outputs."""
        results = list(leaves(self._run_untouched(feeds)))
        if len(results) != len(self.outputs):
            raise RejectedError(f"it returns {len(results)} tensors, not {len(self.outputs)} as on the first inputs")
        return dict(zip(self.outputs, results, strict=True))

    def trace(self, feeds: Feeds, listener: Listener) -> None:
        """Ends with the outputs, which are the untouched module's wherever nothing random is involved."""

        def hear(name: str, value: torch.Tensor) -> None:
            if name not in self._guards:
                listener(name, value)
            elif bool(value) != self._guards[name][1]:
                raise RejectedError("their sizes take another branch than those of the given inputs")

        torch.manual_seed(0)
        outputs = self.run(feeds)
        torch.manual_seed(0)
        traced = leaves(self._run_tapped(self._tapped, feeds, hear))
        for (name, output), twin in zip(outputs.items(), traced, strict=True):
            if not _same(output, twin):
                raise RejectedError(f"it gives another {name} when it is run again, so it can't be traced")
            listener(name, output)

    def describe(self) -> Description:
        nodes = [describing.describe(step) for step in self.flow.steps if step.outputs]
        if self._returned:
            nodes.append({"name": RETURN, "op": "prim::Return", "inputs": self._reads, "outputs": self._returned})
        opaque = ", ".join(step.name for step in self.flow.steps if list(step.node.blocks()))
        notes = [f"Each checked as one op, on the paths that the inputs take: {opaque}."] if opaque else []
        return {
            "inputs": self.inputs,
            "nodes": nodes,
            "outputs": self.outputs,
            "random": list(self.random),
            "notes": [*self.notes, *notes],
        }

    def as_program(self) -> torch.export.ExportedProgram:
        """For the other exporter. It is captured at the first inputs' sizes."""
        if any(not isinstance(dim, int) for value in self.inputs for dim in value["dims"]):
            raise NotImplementedError("a program that is made of TorchScript has no dynamic axes")
        return internals.to_program(self._as_saved(self.untouched), tuple(self.signature.call(self.example)))

    def kept_state(self, feeds: Feeds) -> list[State]:
        def fresh() -> Call:
            module = self._as_saved(self.untouched)

            def call(arrays: Sequence[Array]) -> list[Array]:
                torch.manual_seed(0)
                results = leaves(module(*self.signature.call(dict(zip(feeds, arrays, strict=True)))))
                return [to_array(result).copy() for result in results]

            return call

        if not self._writers:
            return []
        shown = remembers(lambda: nullcontext(fresh()), list(feeds.values()))
        writers = {node for _, node in self._writers if shown}
        nodes = [step.name for step in self.flow.steps if not writers.isdisjoint(nested(step.node))]
        return [{"names": list(dict(self._writers)), "nodes": nodes, "shown": shown}]

    def _run_untouched(self, feeds: Feeds) -> Any:
        return self._as_saved(self.untouched)(*self.signature.call(feeds))

    def _run_tapped(self, tapped: Tapped, feeds: Feeds, listener: Listener) -> Any:
        return tapped.run([self._as_saved(self.inlined)._c, *self.signature.call(feeds)], listener)

    def _as_saved(self, module: Any) -> Any:
        """An export has no memory, so each run is the module's first."""
        return copy.deepcopy(module) if self._writers else module

    def _survey(self, samples: list[Feeds]) -> tuple[Feeds, Any, dict[Node, bool]]:
        """The first sample that runs, its result, and the branches on which all that run agree."""
        branches = list(_branches(self.graph))
        tapped = Tapped(self.graph, [Tap(node, node.input(), str(at)) for at, node in enumerate(branches)])
        sides: dict[Node, set[bool]] = {}
        ran, failures = [], []
        for feeds in samples:
            try:
                ran.append((feeds, self._run_untouched(feeds)))
            except Exception as error:
                failures.append(error)
                continue
            self._run_tapped(
                tapped, feeds, lambda at, value: sides.setdefault(branches[int(at)], set()).add(bool(value))
            )
        if not ran:
            raise UnfitError(f"rejects the inputs: {last_line(failures[0]).rstrip('.')}.")
        return *ran[0], {node: taken.pop() for node, taken in sides.items() if len(taken) == 1}

    def _name_outputs(self, count: int) -> None:
        """An output that is not simply some node's tensor is made by a last node, which stands for the return."""
        flow = self.flow
        values = [value for value in flow.leaves(flow.result) if not _is_nothing(value)]
        is_spelt_out = len(values) == count
        made = {name for step in flow.steps for name in step.outputs}
        self.outputs: list[str] = []
        self._returned: list[str] = []
        self._reads: list[str] = []
        for at in range(count):
            name = flow.names.get(values[at]) if is_spelt_out else None
            if name not in made or name in self.outputs:
                self._returned.append(name := flow.fresh_name("output"))
                self._reads += flow.reads(values[at] if is_spelt_out else flow.result)
            self.outputs.append(name)
        self._reads = list(dict.fromkeys(self._reads))

    def _rehearse_training(self, names: set[str]) -> None:
        """What is random in the mode that the module was saved in may be so in a conversion too."""
        module = copy.deepcopy(self.inlined)
        for name, part in module.named_modules():
            if name in names:
                part.training = True
        with suppress(RuntimeError, torch.jit.Error):  # Training may reject the inputs, as a batch norm does one row.
            self._rehearse(module)

    def _rehearse(self, module: Any) -> dict[str, torch.Tensor]:
        """A node is random if it moves the generator on."""
        seen = {}
        makers = {name: step for step in self.flow.steps for name in step.outputs}
        state = [torch.get_rng_state()]

        def hear(name: str, value: torch.Tensor) -> None:
            if name in makers:
                seen[name] = torch.empty(value.shape, dtype=value.dtype, device="meta")
                state.append(torch.get_rng_state())
                step = makers[name]
                if not torch.equal(state.pop(0), state[0]) or describing.is_random(step.node):
                    self.random.add(step.name)

        self._tapped.run([module._c, *self.signature.call(self.example)], hear)
        return seen


def leaves(result: object) -> Iterator[Any]:
    if isinstance(result, Mapping | list | tuple):
        for item in result.values() if isinstance(result, Mapping) else result:
            yield from leaves(item)
    elif is_value(result):
        yield result


def last_line(error: Exception) -> str:
    """The interpreter puts two tracebacks before the cause."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1][:400]


def _branches(block: Any) -> Iterator[Node]:
    for node in block.nodes():
        if node.kind() == "prim::If":
            yield node
            for side in node.blocks():
                yield from _branches(side)


def _is_nothing(value: Any) -> bool:
    return hasattr(value, "type") and value.type().kind() in ("NoneType", "StringType")


def _same(one: Any, other: Any) -> bool:
    one, other = torch.as_tensor(one), torch.as_tensor(other)
    if one.shape != other.shape or not one.is_floating_point() or not one.numel():
        return torch.equal(one, other)
    room = 16 * torch.finfo(one.dtype).eps * float(one.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(one, other, rtol=0, atol=room, equal_nan=True)
