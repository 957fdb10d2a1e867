"""Inside a child: the commands that `verifier/script.py` sends.

Each names its model and what it is `taking`, so that a child that was started again after a crash loads it again.
"""

import tempfile
import traceback
from pathlib import Path
from typing import Any

import torch

from opblame.converters.process import tensors
from opblame.converters.process.tensors import Values, Writer
from opblame.converters.process.unfit import explained
from opblame.converters.pytorch.arrays import dtype_name, to_array
from opblame.converters.pytorch.reasons import reason
from opblame.converters.torchscript.excerpt import Excerpt
from opblame.converters.torchscript.loading import Loaded, last_line, load
from opblame.converters.torchscript.signature import Signature

# The reference is the module's ops as they stand, with nothing fused after a few runs.
torch._C._set_graph_executor_optimize(False)
torch.set_grad_enabled(False)


class Host:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._module: Any = None
        self._loaded: Loaded | None = None

    def describe(self) -> dict[str, str]:
        return {"torch": str(torch.__version__)}

    def signature(self, model: str, taking: Any) -> dict[str, Any]:
        def read() -> dict[str, Any]:
            signature = Signature(module := self._open(model))
            weights = (dtype_name(weight) for weight in module.parameters() if weight.is_floating_point())
            return {"types": signature.types, "needed": signature.needed, "weights": next(weights, "")}

        return explained(read, reason)

    def load(self, model: str, taking: Any) -> dict[str, Any]:
        return explained(lambda: self._load(model, taking).describe(), reason)

    def trace(self, model: str, taking: Any, feeds: Any, outputs_only: bool) -> dict[str, Any]:
        loaded, arrays = self._load(model, taking), tensors.arrays_from_json(feeds)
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

    def export(self, model: str, taking: Any, optimize: bool) -> dict[str, Any]:
        from opblame.converters.torchscript.exporting import Exporter

        return Exporter(self._load(model, taking)).export(optimize, self.folder)

    def excerpt(self, model: str, taking: Any, nodes: list[str], traced: Any) -> str | None:
        """The folder that holds it, or None where these nodes make no module."""
        excerpt = Excerpt(self._load(model, taking), set(nodes), tensors.from_json(traced))
        folder = tempfile.mkdtemp(dir=self.folder)
        return folder if excerpt.outputs and excerpt.write(Path(folder)) else None

    def _open(self, model: str) -> Any:
        if self._module is None:
            self._module = load(model)
        return self._module

    def _load(self, model: str, taking: Any) -> Loaded:
        self._loaded = self._loaded or Loaded(model, self._open(model), **taking)
        return self._loaded
