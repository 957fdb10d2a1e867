"""Exports a program to ONNX as users do, and says where each part of the result came from."""

import traceback
import uuid
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from opblame.converters.backend import Array
from opblame.converters.process.messages import Exported, Failed
from opblame.converters.pytorch import internals, optimizing
from opblame.converters.pytorch.dataflow import Dataflow
from opblame.converters.pytorch.decomposition import Decomposition
from opblame.converters.pytorch.optimizing import Lineage, named_values
from opblame.converters.pytorch.reasons import reason
from opblame.converters.pytorch.translation import Translation, take_origins


class Exporter:
    """Translates once. Optimising is the exporter's last step, so both forms of the model come from that."""

    def __init__(self, flow: Dataflow, opset: int | None = None) -> None:
        self.opset = opset
        self.inputs = [node.name for node in flow.inputs]
        self.outputs = list(flow.outputs)
        self.failure = ""
        decomposition = Decomposition(flow)
        translation = Translation(decomposition)
        self.unsupported = translation.unsupported
        try:
            self._translate(flow, decomposition, translation)
        except Exception as error:
            traceback.print_exc()
            self.failure = f"The exporter failed with {reason(error)}"
            if "translating node return" in str(error) and flow.returns_constant:
                self.failure = "The exporter can't translate an output that is a Python constant. Return a tensor."
            self.unsupported.pop("", None)
            if decomposition.failed:
                self.unsupported[decomposition.failed] = f"The exporter could not decompose it: {reason(error)}"

    def _translate(self, flow: Dataflow, decomposition: Decomposition, translation: Translation) -> None:
        with (
            internals.quick_registry(),
            internals.watch_decomposition(decomposition.run_node),
            internals.watch_promotion(translation.promote),
            internals.watch_translation(translation.translate),
            internals.watch_assembly(translation.assemble),
        ):
            exported = torch.onnx.export(
                flow.program, dynamo=True, opset_version=self.opset, optimize=False, verbose=False
            )
        assert exported
        self._exported = exported
        self.inputs += map(decomposition.tensor, translation.holes)
        self.outputs += map(decomposition.tensor, translation.kept)
        graph = exported.model.graph
        if (len(graph.inputs), len(graph.outputs)) != (len(self.inputs), len(self.outputs)):
            raise ValueError("the ONNX model does not have the inputs and outputs of the program")
        tensors: dict[str, str] = {}
        for node, value in translation.values.items():
            if value.name and (tensor := decomposition.tensor(node)):
                tensors.setdefault(value.name, tensor)
        self._own = Lineage(exported.model, tensors, take_origins(graph))
        self._plain = self._own.copy()
        self._optimized: Lineage | None = None

    def export(self, optimize: bool, folder: Path) -> Exported | Failed:
        if self.failure:
            return {"failure": self.failure, "unsupported": self.unsupported}
        try:
            lineage = self._optimize() if optimize else self._plain.copy()
        except Exception as error:
            traceback.print_exc()
            return {"failure": f"The exporter's optimiser failed with {reason(error)}", "unsupported": self.unsupported}
        graph = lineage.model.graph
        values = named_values(graph)
        tensors = {values[name]: tensor for name, tensor in lineage.tensors.items() if name in values}
        tensors |= dict(zip(graph.outputs, self.outputs, strict=True))
        tensors |= dict(zip(graph.inputs, self.inputs, strict=True))
        _name_inputs(graph, self.inputs)
        path = folder / uuid.uuid4().hex / "model.onnx"
        path.parent.mkdir()
        _lay_out_weights(graph)
        ir.save(lineage.model, path, external_data="model.onnx.data")
        return {
            "path": str(path),
            "inputs": {str(value.name): tensors[value] for value in graph.inputs},
            "outputs": [(tensor, str(value.name)) for tensor, value in zip(self.outputs, graph.outputs, strict=True)],
            "tensors": {str(value.name): tensor for value, tensor in tensors.items()},
            "origins": {str(node.name): names for node, names in lineage.origins.items() if names},
            "unsupported": self.unsupported,
        }

    def _optimize(self) -> Lineage:
        if not self._optimized:
            self._exported.optimize()
            self._optimized = optimizing.follow(self._plain, self._exported.model, self._own.origins)
        return self._optimized


def _lay_out_weights(graph: ir.Graph) -> None:
    """A folded Transpose is only a view, which numpy would write one element at a time."""
    for value in graph.initializers.values():
        weight = value.const_value
        if type(weight) is ir.Tensor and isinstance(weight.raw, np.ndarray) and not weight.raw.flags.c_contiguous:
            value.const_value = ir.LazyTensor(
                partial(_contiguous, weight), weight.dtype, weight.shape, name=weight.name
            )


def _contiguous(weight: ir.Tensor[Array]) -> ir.Tensor[Array]:
    return ir.Tensor(np.ascontiguousarray(weight.raw), weight.dtype)


def _name_inputs(graph: ir.Graph, names: list[str]) -> None:
    """The exporter renames an input that is also an output, or that an op hands on unchanged."""
    values = named_values(graph)
    for value, name in zip(graph.inputs, names, strict=True):
        if value.name != name:
            if (other := values.get(name)) is not None and other.name == name:
                other.name = f"{name}.output"
            value.name = name
