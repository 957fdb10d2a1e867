"""The host that makes a PyTorch reproducer anew on random weights and inputs, and sees whether it still fails."""

import importlib.util
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from opblame.converters.pytorch.arrays import from_array, to_array
from opblame.converters.pytorch.excerpt import _portable
from opblame.converters.scrambling import MARGIN, is_structure, random_like


class Host:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def describe(self) -> dict[str, str]:
        return {}

    def scramble(self, reproducer: str, raises: bool) -> str | None:
        """The folder of the new files, or None where the fault is gone. `raises` says that it is a refusal."""
        old, new = Path(reproducer), Path(tempfile.mkdtemp(dir=self.folder))
        generator, program = np.random.default_rng(0), torch.export.load(old / "model.pt2")
        module = program.module()
        for weight in _weights(module):
            if not is_structure(array := to_array(weight)):
                weight.detach().copy_(from_array(random_like(array, generator), weight))
        inputs = [from_array(random_like(to_array(each), generator), each) for each in program.example_inputs[0]]
        np.savez(new / "inputs.npz", *map(_portable, inputs))
        excerpt = torch.export.export(module, tuple(each.clone() for each in inputs))
        for node in (node for part in excerpt.graph_module.modules() for node in part.graph.nodes):
            node.meta.pop("stack_trace", None)
        torch.export.save(excerpt, new / "model.pt2")
        np.savez(new / "expected.npz", *map(_portable, module(*inputs)))
        return str(new) if _still_fails(old / "repro.py", new, raises) else None


def _weights(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    yield from module.state_dict(keep_vars=True).values()
    yield from (each for part in module.modules() for each in vars(part).values() if isinstance(each, torch.Tensor))


def _still_fails(path: Path, folder: Path, raises: bool) -> bool:
    """By the very script that the user gets."""
    spec = importlib.util.spec_from_file_location("repro", path)
    assert spec and spec.loader
    script: Any = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    script.HERE, script.ALLOWED = folder, script.ALLOWED and script.ALLOWED * MARGIN
    try:
        results = script.run()
    except Exception:
        return raises
    pairs = zip(np.load(folder / "expected.npz").values(), results, strict=True)
    return not raises and not all(script.agrees("", torch.tensor(expected), actual) for expected, actual in pairs)
