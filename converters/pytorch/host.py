"""Inside a child: the host of a PyTorch program."""

# ruff: noqa: E402
import gc

gc.disable()  # PyTorch makes millions of lasting objects as it imports.

import tempfile
import traceback
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from opblame.converters.backend import Feeds, UnavailableError
from opblame.converters.process import tensors
from opblame.converters.process.messages import (
    Description,
    Exported,
    Failed,
    Stored,
    Traced,
)
from opblame.converters.process.tensors import Values, Writer
from opblame.converters.pytorch import buffers, describing, internals, isolating
from opblame.converters.pytorch.arrays import to_array
from opblame.converters.pytorch.dataflow import Dataflow
from opblame.converters.pytorch.eager import Eager, RejectedError
from opblame.converters.pytorch.excerpt import Excerpt
from opblame.converters.pytorch.messages import IsolatedNodes, ProgramCommands, State
from opblame.converters.pytorch.reasons import reason

if TYPE_CHECKING:
    from opblame.converters.pytorch.exporting import Exporter

internals.import_loader()
gc.freeze()
gc.set_threshold(500_000, 20, 100)
gc.enable()


class Loaded:
    def __init__(self, model: str) -> None:
        self.model = model
        self.flow = Dataflow(internals.load(Path(model)))
        self.guards = internals.guards(self.flow.program)
        self._exporters: dict[int | None, Exporter] = {}

    def exporter(self, opset: int | None) -> "Exporter":
        from opblame.converters.pytorch.exporting import Exporter

        if opset not in self._exporters:
            self._exporters[opset] = Exporter(self.flow, opset)
        return self._exporters[opset]

    def example(self) -> Feeds | None:
        leaves = internals.flat_example(self.flow.program)
        if leaves is None:
            return None
        given = dict(zip(internals.user_placeholders(self.flow.program), leaves, strict=True))
        return {node.name: to_array(given[node]) for node in self.flow.inputs}


class Host(ProgramCommands):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._loaded: Loaded | None = None
        self._opset: int | None = None

    def describe(self) -> dict[str, str]:
        return {"torch": str(torch.__version__), "onnxscript": version("onnxscript")}

    def load(self, model: str) -> Description | Failed:
        try:
            loaded = self._load(model)
        except MemoryError:
            raise
        except Exception as error:
            traceback.print_exc()
            return {"failure": reason(error)}
        description = describing.describe(loaded.flow, loaded.guards)
        if (example := loaded.example()) is not None:
            description["example"] = tensors.to_json(tensors.store(self.folder, example)) if example else {}
        return description

    def trace(self, model: str, feeds: Stored, outputs_only: bool, device: str = "cpu") -> Traced | Failed:
        loaded = self._load(model)
        eager = Eager(loaded.flow, tensors.arrays_from_json(feeds), device)
        values: Values = {}
        with Writer(self.folder) as writer, torch.no_grad():
            try:
                for name, value in eager.trace(loaded.guards, outputs_only):
                    if name not in values and name not in feeds:
                        values[name] = writer.add(to_array(value))
            except RejectedError as error:
                traceback.print_exc()
                writer.file.path.unlink()
                return {"failure": str(error), "usable": isolating.is_usable(eager.device)}
        return {"values": tensors.to_json(values)}

    def export(self, model: str, optimize: bool) -> Exported | Failed:
        return self._load(model).exporter(self._opset).export(optimize, self.folder)

    def decompositions(self, op: str) -> dict[str, str]:
        from opblame.converters.pytorch.decomposing import sources_for

        return sources_for(op)

    def export_decomposed(self, model: str, chosen: dict[str, str], optimize: bool) -> Exported | Failed:
        from opblame.converters.pytorch.decomposing import export_decomposed

        return export_decomposed(lambda: self._load(model).flow.program, chosen, self._opset, optimize, self.folder)

    def use_opset(self, opset: int | None) -> None:
        self._opset = opset

    def kept_state(self, model: str, feeds: Stored) -> list[State]:
        loaded = self._load(model)
        return buffers.kept_state(loaded.flow, loaded.guards, tensors.arrays_from_json(feeds))

    def open_device(self, device: str, tf32: bool) -> dict[str, str]:
        if device == "cpu":
            return {}
        if not torch.cuda.is_available():
            raise UnavailableError(f"PyTorch {torch.__version__} finds no CUDA GPU")
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
        return {"gpu": torch.cuda.get_device_name(), "cuda": str(torch.version.cuda)}

    def isolate(self, model: str, traced: Stored, device: str, skip: list[str]) -> IsolatedNodes:
        flow = self._load(model).flow
        values = tensors.from_json(traced)
        with Writer(self.folder) as writer, torch.no_grad():
            eager = Eager(flow, {node.name: values[node.name].array() for node in flow.inputs}, device)
            isolated = isolating.run_isolated(eager, values, skip, writer)
        return {
            "values": tensors.to_json(isolated.values),
            "failed": isolated.failed,
            "on_cpu": isolated.on_cpu,
            "usable": isolating.is_usable(eager.device),
        }

    def excerpt(self, model: str, nodes: list[str], traced: Stored) -> str | None:
        """The folder that holds it, or None where these nodes make no program."""
        excerpt = Excerpt(self._load(model).flow, set(nodes), tensors.from_json(traced))
        if not excerpt.outputs:
            return None
        folder = tempfile.mkdtemp(dir=self.folder)
        excerpt.write(Path(folder))
        return folder

    def _load(self, model: str) -> Loaded:
        if not self._loaded or self._loaded.model != model:
            self._loaded = None
            gc.collect()  # The weights of the last program hang in cycles.
            self._loaded = Loaded(model)
        return self._loaded
