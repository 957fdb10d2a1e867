"""In the caller's process: runs the nn.Module that a program was exported from, and leaves no trace in it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from opblame.converters.backend import Array
from opblame.converters.pytorch import internals
from opblame.converters.pytorch.arrays import from_array, is_value, to_array
from opblame.converters.pytorch.attributes import Snapshot
from opblame.converters.pytorch.messages import State
from opblame.converters.pytorch.reasons import reason
from opblame.converters.pytorch.replaying import Call, gives_other, remembers


class Original:
    """The module, taking the program's flat inputs and giving its flat outputs."""

    def __init__(self, module: torch.nn.Module, program: ExportedProgram) -> None:
        self._module, self._program = module, program
        self._changed: list[str] = []

    def __call__(self, arrays: Sequence[Array]) -> list[Array] | str:
        """Or why it failed."""
        self._changed = []
        results = [s.arg for s in self._program.graph_signature.output_specs if s.kind == OutputKind.USER_OUTPUT]
        try:
            with self._without_traces() as snapshot:
                pairs = zip(results, self._run(arrays), strict=True)
                named = [(a.name, np.array(to_array(leaf))) for a, leaf in pairs if not isinstance(a, ConstantArgument)]
                self._changed = snapshot.changed()
        except Exception as error:
            return f"does not run as its export does: {reason(error)}"
        first = dict(reversed(named))
        if any(array.tobytes() != first[name].tobytes() for name, array in named):
            return "gives two different outputs where its export gives one twice"
        return [first[name] for name in dict(named)]

    def kept_state(self, arrays: Sequence[Array]) -> list[State]:
        """The plain attributes that its last call changed, which was on these arrays. Buffers are the program's."""
        if not self._changed:
            return []
        shown = remembers(self._fresh, arrays) or self._counts(arrays)
        return [{"names": self._changed, "nodes": [], "shown": shown}]

    def _counts(self, arrays: Sequence[Array]) -> bool:
        """Whether a counter changes the result once it has got far."""
        with self._fresh() as call:
            first, after_first = call(arrays), Snapshot(self._module)
            call(arrays)
            return after_first.fast_forward() and gives_other(call, arrays, first)

    @contextmanager
    def _fresh(self) -> Iterator[Call]:
        def call(arrays: Sequence[Array]) -> list[Array]:
            snapshot.restore_buffers()
            return [np.array(to_array(leaf)) for leaf in self._run(arrays) if is_value(leaf)]

        with self._without_traces() as snapshot:
            yield call

    def _run(self, arrays: Sequence[Array]) -> list[Any]:
        program, given = self._program, iter(arrays)
        specs = [spec for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
        leaves = [
            spec.arg.value if isinstance(spec.arg, ConstantArgument) else _like(next(given), node.meta["val"])
            for spec, node in zip(specs, internals.user_placeholders(program), strict=True)
        ]
        args, kwargs = internals.unflatten(program, leaves)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            return internals.leaves(self._module(*args, **kwargs))

    @contextmanager
    def _without_traces(self) -> Iterator[Snapshot]:
        snapshot, fast = Snapshot(self._module), torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)  # It zeroes padded positions, and no export takes it.
        try:
            yield snapshot
        finally:
            torch.backends.mha.set_fastpath_enabled(fast)
            snapshot.restore()


def _like(array: Array, fake: object) -> object:
    value = from_array(array, fake)
    return value.to(fake.device) if isinstance(fake, torch.Tensor) else value
