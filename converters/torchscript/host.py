"""Inside a child: the host of a TorchScript file."""

import tempfile
import traceback
from pathlib import Path
from typing import Any

import torch

from opblame.converters.process import tensors
from opblame.converters.process.messages import (
    Description,
    Exported,
    Failed,
    InputEntry,
    Refused,
    Stored,
    Traced,
)
from opblame.converters.process.tensors import Values, Writer
from opblame.converters.process.unfit import explained
from opblame.converters.pytorch.arrays import dtype_name, to_array
from opblame.converters.pytorch.messages import State
from opblame.converters.pytorch.reasons import reason
from opblame.converters.torchscript.excerpt import Excerpt
from opblame.converters.torchscript.loading import Loaded, last_line, load
from opblame.converters.torchscript.messages import Arguments, ScriptCommands
from opblame.converters.torchscript.signature import Signature

# The reference is the module's ops as they stand, with nothing fused after a few runs.
torch._C._set_graph_executor_optimize(False)
torch.set_grad_enabled(False)


class Host(ScriptCommands):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._module: Any = None
        self._loaded: Loaded | None = None
        self._inputs: list[InputEntry] = []
        self._samples: list[Stored] = []
        self._opset: int | None = None

    def describe(self) -> dict[str, str]:
        return {"torch": str(torch.__version__)}

    def signature(self, model: str) -> Arguments | Refused | Failed:
        def read() -> Arguments:
            signature = Signature(module := self._open(model))
            weights = (dtype_name(weight) for weight in module.parameters() if weight.is_floating_point())
            return {"types": signature.types, "needed": signature.needed, "weights": next(weights, "")}

        return explained(read, reason)

    def take(self, inputs: list[InputEntry], samples: list[Stored]) -> None:
        self._inputs, self._samples = inputs, samples

    def load(self, model: str) -> Description | Refused | Failed:
        return explained(lambda: self._load(model).describe(), reason)

    def trace(self, model: str, feeds: Stored, outputs_only: bool) -> Traced | Failed:
        loaded, arrays = self._load(model), tensors.arrays_from_json(feeds)
        values: Values = {}
        with Writer(self.folder) as writer:

            def keep(name: str, value: Any) -> None:
                if not getattr(value, "is_quantized", False) and not getattr(value, "is_nested", False):
                    values[name] = writer.add(to_array(value))

            try:
                if outputs_only:
                    for name, value in loaded.run(arrays).items():
                        keep(name, value)
                else:
                    loaded.trace(arrays, keep)
            except MemoryError:
                raise
            except Exception as error:
                traceback.print_exc()
                writer.file.path.unlink()
                return {"failure": last_line(error)}
        return {"values": tensors.to_json(values)}

    def export(self, model: str, optimize: bool) -> Exported | Failed:
        from opblame.converters.torchscript.exporting import Exporter

        return Exporter(self._load(model), self._opset).export(optimize, self.folder)

    def decompositions(self, op: str) -> dict[str, str]:
        from opblame.converters.pytorch.decomposing import sources_for

        return sources_for(op)

    def export_decomposed(self, model: str, chosen: dict[str, str], optimize: bool) -> Exported | Failed:
        from opblame.converters.pytorch.decomposing import export_decomposed

        return export_decomposed(self._load(model).as_program, chosen, self._opset, optimize, self.folder)

    def use_opset(self, opset: int | None) -> None:
        self._opset = opset

    def kept_state(self, model: str, feeds: Stored) -> list[State]:
        return self._load(model).kept_state(tensors.arrays_from_json(feeds))

    def excerpt(self, model: str, nodes: list[str], traced: Stored) -> str | None:
        """The folder that holds it, or None where these nodes make no module."""
        excerpt = Excerpt(self._load(model), set(nodes), tensors.from_json(traced))
        folder = tempfile.mkdtemp(dir=self.folder)
        return folder if excerpt.outputs and excerpt.write(Path(folder)) else None

    def _open(self, model: str) -> Any:
        if self._module is None:
            self._module = load(model)
        return self._module

    def _load(self, model: str) -> Loaded:
        self._loaded = self._loaded or Loaded(model, self._open(model), self._inputs, self._samples)
        return self._loaded
