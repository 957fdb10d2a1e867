"""Writes the program and the tensors that `repro.py` reads."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opblame.converters.process.tensors import Tensor
from opblame.converters.pytorch.arrays import from_array
from opblame.converters.pytorch.dataflow import Dataflow
from opblame.converters.torch_trt.cutting import Cut


def write_cut(cut: Cut, folder: Path) -> None:
    names = {at: name for name, at in cut.pieces[0].outputs.items()}
    expected = [from_array(cut.traced[names[at]].array(), node.meta["val"]) for at, node in enumerate(cut.results)]
    torch.export.save(cut.program(), folder / "model.pt2")
    _save(folder / "inputs.npz", cut.inputs())
    _save(folder / "expected.npz", expected)


def write_whole(flow: Dataflow, traced: Mapping[str, Tensor], folder: Path) -> None:
    outputs = zip(flow.outputs, flow.returned, strict=True)
    _save(folder / "inputs.npz", (from_array(traced[node.name].array(), node.meta["val"]) for node in flow.inputs))
    _save(folder / "expected.npz", (from_array(traced[name].array(), node.meta["val"]) for name, node in outputs))


def _save(path: Path, values: Iterable[Any]) -> None:
    """By position. An .npz file can't hold bfloat16 or float8."""
    np.savez_compressed(path, *(_portable(torch.as_tensor(value)).numpy() for value in values))


def _portable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor
