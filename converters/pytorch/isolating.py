"""Runs every step on a device, each on the values that the CPU computed before it."""

from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import torch

from opblame.converters.process.tensors import Tensor, Values, Writer
from opblame.converters.pytorch.arrays import from_array, to_array
from opblame.converters.pytorch.dataflow import Step
from opblame.converters.pytorch.eager import Eager
from opblame.converters.pytorch.reasons import reason


@dataclass
class Isolated:
    values: Values = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    on_cpu: list[str] = field(default_factory=list)


def run_isolated(eager: Eager, traced: Mapping[str, Tensor], skip: Container[str], writer: Writer) -> Isolated:
    """Stops early if a step leaves the device unusable."""
    isolated = Isolated()
    listed = set(eager.flow.listed)
    for step in filter(listed.__contains__, eager.steps()):
        name = step.node.name
        ran = False
        if name not in skip:
            try:
                eager.run(step)
                isolated.values |= {output: writer.add(to_array(eager[node])) for node, output in step.outputs.items()}
                ran = True
            except Exception as error:
                isolated.failed[name] = reason(error)
                if not is_usable(eager.device):
                    break
        results = [eager[node] for node in step.outputs] if ran else []
        if any(isinstance(result, torch.Tensor) and result.device.type != eager.device.type for result in results):
            isolated.on_cpu.append(name)
        _correct(eager, step, traced, ran)
    return isolated


def is_usable(device: torch.device) -> bool:
    """After a failed assertion in a kernel, every later CUDA call of the process fails too."""
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        return False
    return True


def _correct(eager: Eager, step: Step, traced: Mapping[str, Tensor], ran: bool) -> None:
    """Put the CPU's values in place of a step's own."""
    for node, name in step.outputs.items():
        like = node.meta["val"]
        if ran and isinstance(like, torch.SymFloat | float):
            continue  # The trace has rounded it to float32.
        right = eager.placed(from_array(traced[name].array(), like))
        own = eager.values.get(node)
        if isinstance(own, torch.Tensor) and (own.shape, own.dtype, own.device) == (
            right.shape,
            right.dtype,
            right.device,
        ):
            # In place, strides and views stay as the program has them. That fails where elements share memory.
            with suppress(RuntimeError):
                right = own if torch.equal(own, right) else own.copy_(right)
        eager.values[node] = right
