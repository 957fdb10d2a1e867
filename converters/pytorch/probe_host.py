"""Inside a child: PyTorch's host, which can also save a program that makes many unrelated calls of aten ops."""

import traceback
import uuid
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim

from opblame.converters.process import tensors
from opblame.converters.process.messages import Failed, Stored
from opblame.converters.pytorch import host, internals
from opblame.converters.pytorch.arrays import from_array
from opblame.converters.pytorch.messages import ProbeCommands, ProbeEntry, SavedProbes
from opblame.converters.pytorch.reasons import reason

EXAMPLE_SIZE = 7
"""Of a dynamic axis. The probes are run at another, so that a size that was baked in shows."""


class UncapturedError(Exception):
    """Holds the probe's name and the reason."""


class Names(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        return getattr(torch.ops.aten, name)


@dataclass
class Call:
    code: str
    """From opblame's own table, never from a user."""
    types: dict[str, torch.dtype]
    constants: dict[str, torch.Tensor]
    inputs: dict[str, torch.Tensor]
    dynamic: dict[str, list[int]]

    def __call__(self, operands: dict[str, torch.Tensor]) -> Any:
        return eval(self.code, {}, Names(self.types | operands))

    def example(self, name: str) -> torch.Tensor:
        given = self.inputs[name]
        shape = [EXAMPLE_SIZE if axis in self.dynamic[name] else size for axis, size in enumerate(given.shape)]
        return given.new_zeros(shape) if self.dynamic[name] else given


class Batch(torch.nn.Module):
    def __init__(self, calls: dict[str, Call]) -> None:
        super().__init__()
        self.calls = calls
        for number, call in enumerate(calls.values()):
            for name, value in call.constants.items():
                self.register_buffer(f"{name}_{number}", value)

    def forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        given, results = iter(inputs), []
        for number, (probe, call) in enumerate(self.calls.items()):
            constants = {name: getattr(self, f"{name}_{number}") for name in call.constants}
            try:
                results += internals.leaves(call(constants | {name: next(given) for name in call.inputs}))
            except Exception as error:
                raise UncapturedError(probe, reason(error)) from error
        return results


class Host(host.Host, ProbeCommands):
    def save_probes(self, probes: list[ProbeEntry], types: dict[str, str]) -> SavedProbes | Failed:
        """The program takes each probe's inputs in turn. Probes that PyTorch itself can't take are `rejected`."""
        dtypes = {short: getattr(torch, name) for short, name in types.items()}
        calls, rejected = {}, {}
        for probe in probes:
            constants, inputs = _tensors(probe["constants"]), _tensors(probe["inputs"])
            call = Call(probe["call"], dtypes, constants, inputs, probe["dynamic"])
            try:
                call(constants | inputs)
                calls[probe["name"]] = call
            except Exception as error:
                rejected[probe["name"]] = f"PyTorch rejects it: {reason(error)}"
        path = self.folder / f"{uuid.uuid4().hex}.pt2"
        while calls:
            try:
                internals.save(_export(calls), path)
            except UncapturedError as error:
                name, why = error.args
                rejected[name] = f"torch.export can't capture it: {why}"
                del calls[name]
            except Exception as error:
                traceback.print_exc()
                return {"failure": f"torch.export can't capture it: {reason(error)}"}
            else:
                return {"path": str(path), "rejected": rejected}
        return {"rejected": rejected}


def _export(calls: dict[str, Call]) -> torch.export.ExportedProgram:
    examples = [call.example(name) for call in calls.values() for name in call.inputs]
    dynamic = [dict.fromkeys(call.dynamic[name], Dim.AUTO) for call in calls.values() for name in call.inputs]
    return torch.export.export(Batch(calls), (examples,), dynamic_shapes=(dynamic,))


def _tensors(message: Stored) -> dict[str, torch.Tensor]:
    """Cloned, since an empty array has strides of 0, which PyTorch can't save."""
    return {
        name: from_array(array, torch.empty(0)).clone(memory_format=torch.contiguous_format)
        for name, array in tensors.arrays_from_json(message).items()
    }
