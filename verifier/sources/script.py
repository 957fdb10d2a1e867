"""A TorchScript file, traced or scripted. It declares no types or shapes, so the user's inputs stand in for them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from opblame.converters import packing
from opblame.converters.backend import Array
from opblame.converters.process import tensors
from opblame.converters.process.messages import DynamicAxis, Failed, InputEntry, Refused
from opblame.converters.process.tensors import Values, type_name
from opblame.converters.torchscript.messages import Arguments, ScriptCommands
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph import floats
from opblame.verifier.inputs.given import Given, read_undeclared
from opblame.verifier.schema.errors import InputError
from opblame.verifier.sources.program import TorchSource, torch_toolchain, unloadable
from opblame.verifier.sources.source import SECONDS, attempt

Shapes = Mapping[str, Sequence[Sequence[int]]]


class Script(TorchSource):
    package = "opblame.converters.torchscript"
    unoptimised = "torch.onnx.export(..., do_constant_folding=False)"

    def __init__(self, space: Workspace, path: Path, toolchain: str, inputs: Given, shapes: Shapes) -> None:
        if not inputs:
            raise InputError(
                f"{path.name} is a TorchScript file, which does not say what shapes and types it takes. "
                "Give inputs, such as a file from torch.save((x, y), 'inputs.pt') or numpy.savez."
            )
        super().__init__(space, path, torch_toolchain(path, toolchain, "onnx"))
        signature = attempt("it", lambda: self._child.ask(ScriptCommands, SECONDS).signature(str(self._path)))
        if "types" not in signature:
            raise self._unfit(signature)
        sets = read_undeclared(inputs, list(signature["types"]), signature["needed"])
        declared = [_declare(name, sets, signature, shapes) for name in signature["types"] if name in sets[0]]
        self._samples: list[Values] = [
            space.store({one["name"]: _cast(arrays[one["name"]], one["dtype"]) for one in declared}) for arrays in sets
        ]
        self._declared = declared
        reply = self._load()
        if "nodes" not in reply:
            raise self._unfit(reply)
        self._describe(reply)

    def _unfit(self, reply: Refused | Failed) -> InputError:
        if "refusal" in reply:
            return InputError(f"{self._path.name} {reply['refusal']}")
        return InputError(unloadable(self._path, reply["failure"], self._child.versions["torch"]))

    def _host(self) -> ScriptCommands:
        """The child may be a new one, after a crash."""
        host = self._child.ask(ScriptCommands, SECONDS)
        host.take(self._declared, [tensors.to_json(sample) for sample in self._samples])
        return host


def _declare(name: str, sets: list[dict[str, Array]], signature: Arguments, shapes: Shapes) -> InputEntry:
    """An axis is dynamic where the sets, or the shapes asked for, differ."""
    first = sets[0][name]
    dtype = signature["types"][name] or type_name(first.dtype.newbyteorder("="))
    if dtype == "float64" and not signature["types"][name]:  # What numpy and JSON give unasked.
        dtype = signature["weights"] or dtype
    if first.dtype.kind in "USOV" and packing.is_native(first.dtype):
        raise InputError(f"The input {name} is given as {type_name(first.dtype)}. TorchScript takes numbers.")
    sizes = [*(arrays[name].shape for arrays in sets), *shapes.get(name, ())]
    if any(len(shape) != first.ndim for shape in sizes):
        raise InputError(f"The input {name} is given with different ranks, but one export takes one. Check each alone.")
    dims: list[int | DynamicAxis] = [
        axis[0] if len(set(axis)) == 1 else {"symbol": f"?{at}"} for at, axis in enumerate(zip(*sizes, strict=True))
    ]
    return {"name": name, "dtype": dtype, "dims": dims}


def _cast(array: Array, dtype: str) -> Array:
    return np.asarray(floats.narrow(array, tensors.dtype_named(dtype)))
