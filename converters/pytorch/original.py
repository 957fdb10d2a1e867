"""In the caller's process: runs the nn.Module that a program was exported from, and leaves no trace in it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind

from opblame.converters.backend import Array
from opblame.converters.pytorch import capturing, internals
from opblame.converters.pytorch.arrays import from_array, is_value, to_array
from opblame.converters.pytorch.attributes import Snapshot
from opblame.converters.pytorch.messages import State
from opblame.converters.pytorch.reasons import reason
from opblame.converters.pytorch.replaying import Call, gives_other, remembers


class Original:
    """The module, taking the program's flat inputs and giving its flat outputs."""

    def __init__(self, module: torch.nn.Module, program: ExportedProgram, dynamic_shapes: object = None) -> None:
        self._module, self._program = module, program
        self._changed: list[str] = []
        self._results = [s.arg for s in program.graph_signature.output_specs if s.kind == OutputKind.USER_OUTPUT]
        self.asked_bounds = None if dynamic_shapes is None else _bounds(dynamic_shapes)

    def is_captured(self, arrays: Sequence[Array]) -> bool:
        """Whether the program takes their sizes."""
        try:
            self._guards(self._leaves(arrays))
        except Exception:
            return False
        return True

    def export(self, arrays: Sequence[Array], path: Path) -> bool:
        """Save a program for their sizes alone. False if that fails."""
        try:
            capturing.save(capturing.capture(self._module, [self.arguments(arrays)], {}), path)
        except capturing.CaptureError:
            return False
        return True

    def by_name(self, arrays: Mapping[str, Array]) -> dict[str, Array] | None:
        """Its outputs, where `arrays` are in the program's order. None if it fails."""
        names = dict.fromkeys(each.name for each in self._results if not isinstance(each, ConstantArgument))
        outputs = self(list(arrays.values()))
        return None if isinstance(outputs, str) else dict(zip(names, outputs, strict=True))

    @property
    def labels(self) -> dict[str, str]:
        """The keys under which it returns outputs, to their names."""
        pairs = zip(internals.result_keys(self._program), self._results, strict=False)
        return {key: each.name for key, each in pairs if key and not isinstance(each, ConstantArgument)}

    def arguments(self, arrays: Sequence[Array]) -> object:
        """As a set of inputs of the module."""
        args, kwargs = internals.unflatten(self._program, self._leaves(arrays))
        return kwargs or args

    def __call__(self, arrays: Sequence[Array]) -> list[Array] | str:
        """Or why it failed."""
        self._changed = []
        try:
            with self._without_traces() as snapshot:
                pairs = zip(self._results, self._run(arrays), strict=True)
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

    @cached_property
    def _guards(self) -> internals.Guards:
        return internals.guards(self._program)

    def _leaves(self, arrays: Sequence[Array]) -> list[Any]:
        program, given = self._program, iter(arrays)
        specs = [spec for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
        return [
            spec.arg.value if isinstance(spec.arg, ConstantArgument) else _like(next(given), node.meta["val"])
            for spec, node in zip(specs, internals.user_placeholders(program), strict=True)
        ]

    def _run(self, arrays: Sequence[Array]) -> list[Any]:
        args, kwargs = internals.unflatten(self._program, self._leaves(arrays))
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


def _bounds(dynamic_shapes: object) -> frozenset[int]:
    dims = [getattr(dim, "root", dim) for dim in internals.leaves(dynamic_shapes)]
    ends = (getattr(dim, end, None) for dim in dims for end in ("min", "max"))
    return frozenset(end for end in ends if isinstance(end, int))


def _like(array: Array, fake: object) -> object:
    value = from_array(array, fake)
    return value.to(fake.device) if isinstance(fake, torch.Tensor) else value
