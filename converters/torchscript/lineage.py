"""Says which node of a TorchScript module each part of its export stands for, from the labels in the ONNX names."""

from collections import defaultdict
from collections.abc import Collection

import onnx
from onnx import helper

from opblame.converters.onnx_nodes import nested, reads
from opblame.converters.process.messages import Exported
from opblame.converters.process.tensors import dtype_named
from opblame.converters.pytorch.arrays import dtype_name
from opblame.converters.torchscript.loading import Loaded

HOLE = "opblame::Hole"
"""Stands for an op that the exporter can't translate."""


class Lineage:
    def __init__(self, model: onnx.ModelProto, loaded: Loaded) -> None:
        self._model, self._graph, self._loaded = model, model.graph, loaded
        self._steps = {step.name: step for step in loaded.flow.steps if step.outputs}
        self._makers = {output: step for step in self._steps.values() for output in step.outputs}
        self._origins = {node.name: [label] for node in self._graph.node if (label := self._label(node))}
        self._exported = {label for (label,) in self._origins.values()}
        self._inputs = {value["name"]: value["name"] for value in loaded.inputs}
        self._outputs = list(zip(loaded.outputs, (value.name for value in self._graph.output), strict=True))
        self._tensors = self._match() | {name: tensor for tensor, name in self._outputs}
        self._follow_fusions()

    def describe(self, path: str, unsupported: dict[str, str]) -> Exported:
        if stray := [value.name for value in self._graph.input if value.name not in self._inputs]:
            raise NotImplementedError(f"the export takes inputs that the module does not: {', '.join(stray)}")
        inputs = {value.name: self._inputs[value.name] for value in self._graph.input}
        return {
            "path": path,
            "inputs": inputs,
            "outputs": self._outputs,
            "tensors": self._tensors,
            "origins": self._origins,
            "unsupported": unsupported,
        }

    def close_holes(self, unsupported: Collection[str]) -> None:
        """What the unsupported nodes make becomes inputs, and what they read outputs, so that the rest is checked."""
        graph = self._graph
        void = {node.name for node in graph.node if self._label(node) in unsupported or _has_hole(node)}
        made = {name for node in graph.node if node.name in void for name in node.output}
        read = [name for node in graph.node if node.name in void for name in reads(node) if name not in made]
        self._outputs = [(tensor, name) for tensor, name in self._outputs if name not in made]
        known = {name for _, name in self._outputs} | self._inputs.keys()
        self._outputs += [(self._tensors[n], n) for n in dict.fromkeys(read) if n in self._tensors and n not in known]
        needed, kept = {name for _, name in self._outputs}, []
        for node in reversed(graph.node):
            if node.name not in void and needed.intersection(node.output):
                kept.append(node)
                needed.update(reads(node))
        if not kept or not self._tensors.keys() >= (holes := made & needed):
            raise NotImplementedError("no part of the model can be exported alone")
        self._inputs |= {name: self._tensors[name] for name in sorted(holes)}
        declared = {value.name: value for value in graph.output}
        outputs = [declared.get(name) or self._declare(name) for _, name in self._outputs]
        # The exporter makes inputs of the packed weights of quantised ops that it can't translate.
        inputs = [value for value in graph.input if value.name in self._inputs or value.name in needed]
        opsets = [opset for opset in self._model.opset_import if opset.domain != "opblame"]
        del graph.node[:], graph.input[:], graph.output[:], graph.value_info[:], self._model.opset_import[:]
        graph.node.extend(reversed(kept))
        graph.input.extend([*inputs, *map(self._declare, sorted(holes))])
        graph.output.extend(outputs)
        self._model.opset_import.extend(opsets)

    def _declare(self, name: str) -> onnx.ValueInfoProto:
        like = self._loaded.seen[self._tensors[name]]
        kind = helper.np_dtype_to_tensor_dtype(dtype_named(dtype_name(like)))
        return helper.make_tensor_value_info(name, kind, [None] * like.ndim)

    def _label(self, node: onnx.NodeProto) -> str:
        label = node.name.split("/")[1] if node.name.startswith("/") else ""
        return label if label in self._steps else ""

    def _match(self) -> dict[str, str]:
        """Where one ONNX tensor and one of the module's go from one node to another, they are the same."""
        made_by = {name: self._label(n) for n in self._graph.node if n.op_type != "Constant" for name in n.output}
        edges: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
        leaving: defaultdict[str, set[str]] = defaultdict(set)
        for node in self._graph.node:
            for name in reads(node):
                if (maker := made_by.get(name)) and maker != (reader := self._label(node)):
                    edges[maker, reader].add(name)
                    leaving[maker].add(name)
        for _, name in self._outputs:
            leaving[made_by.get(name, "")].add(name)
        tensors = {}
        for (maker, reader), names in edges.items():
            own = self._steps[maker].outputs
            passed = [name for name in own if reader and name in self._reads(reader)]
            if len(names) == 1 and len(passed) == 1:
                tensors[min(names)] = passed[0]
            elif len(leaving[maker]) == 1 and len(own) == 1:
                tensors[min(names)] = own[0]
        for node in self._graph.node:
            own = self._steps[label].outputs if (label := self._label(node)) else []
            if len(node.output) == len(own) > 1 and node.op_type in ("Split", "TopK", "Hole", "If", "Loop"):
                tensors = dict(zip(node.output, own, strict=True)) | tensors
        return {name: tensor for name, tensor in tensors.items() if tensor in self._loaded.seen}

    def _reads(self, label: str) -> set[str]:
        """What the node reads, also by way of nodes that the export has dropped."""
        found, pending = set(), list(self._steps[label].reads)
        while pending:
            if (name := pending.pop()) not in found:
                found.add(name)
                if (step := self._makers.get(name)) and step.name not in self._exported:
                    pending += step.reads
        return found

    def _follow_fusions(self) -> None:
        """The exporter folds a batch norm into the weights of the convolution before it."""
        norms = {
            step.reads[0]: step
            for step in self._steps.values()
            if step.node.kind() == "aten::batch_norm" and step.reads and step.name not in self._exported
        }
        for node in self._graph.node:
            label = self._label(node)
            if node.op_type == "Conv" and label and (norm := norms.get(self._steps[label].outputs[0])):
                self._tensors[node.output[0]] = norm.outputs[0]
                self._origins[node.name].append(norm.name)


def _has_hole(node: onnx.NodeProto) -> bool:
    return any(f"{inner.domain}::{inner.op_type}" == HOLE for inner in nested(node))
