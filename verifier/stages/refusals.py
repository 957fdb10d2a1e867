"""Says in plain words why TensorRT refuses a node, and what to do. It goes by the node, never by the message."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from opblame.verifier.execution.runner import Runner
from opblame.verifier.graph import ops
from opblame.verifier.graph.structure import Graph, Node
from opblame.verifier.results.findings import Finding

QDQ = (
    "Quantise the float model to QuantizeLinear and DequantizeLinear pairs, symmetric and int8: with NVIDIA's Model "
    "Optimizer, or with ONNX Runtime's quantize_static and QuantFormat.QDQ. Or give TensorRT the float model."
)
ORT_DOMAINS = ("com.microsoft", "com.microsoft.nchwc", "com.ms.internal.nhwc")


@dataclass(frozen=True)
class Cause:
    applies: Callable[[Node, Graph], bool]
    text: str
    advice: str


def _has_uint8(node: Node, graph: Graph) -> bool:
    return node.op not in ops.CASTS and np.dtype(np.uint8) in graph.dtypes_at(node)


def _has_containers(node: Node, graph: Graph) -> bool:
    return not all(map((node.body or graph).is_tensor, (*node.inputs, *node.outputs)))


CAUSES = (
    Cause(
        lambda node, _: node.op.startswith("DynamicQuantize"),
        "TensorRT has no dynamic quantisation, which works out a scale from each input as the model runs.",
        QDQ,
    ),
    Cause(
        lambda node, _: node.op.startswith(("QLinear", "QGemm", "MatMulInteger", "ConvInteger")),
        "TensorRT has no ops on quantised integers. It makes its own int8 kernels of float ops between quantisers.",
        QDQ,
    ),
    Cause(
        lambda node, graph: node.op in ("Gather", "QuantizeLinear", "DequantizeLinear") and _has_uint8(node, graph),
        "TensorRT has no uint8 weights or codes. It quantises to int8, with a zero point of 0.",
        QDQ,
    ),
    Cause(
        _has_uint8,
        "TensorRT computes nothing in uint8. It has that type only for inputs and outputs, next to a Cast.",
        "Cast the tensor to float32 or int32 before any other op reads it.",
    ),
    Cause(
        lambda node, graph: any(dtype.kind in "OU" for dtype in graph.dtypes_at(node)),
        "TensorRT has no strings.",
        "Handle the text outside the model, and feed it numbers.",
    ),
    Cause(
        _has_containers,
        "TensorRT has no sequences, maps or optionals.",
        "Export lists as separate tensors, or stacked into one.",
    ),
    Cause(
        lambda node, _: node.proto.domain in ORT_DOMAINS,
        "This is one of ONNX Runtime's own ops, as its optimisers write them.",
        "Give TensorRT the model as it was exported, before it was optimised for ONNX Runtime.",
    ),
    Cause(
        lambda node, _: not (node.is_standard or node.bodies),
        "This is no op of ONNX, and no plugin that was loaded implements it.",
        "Name its plugin library in OPBLAME_TENSORRT_PLUGINS, or export it as standard ops.",
    ),
)


def explain(finding: Finding, runner: Runner, target: str) -> None:
    if finding.kind != "unsupported" or finding.stage != "convert" or finding.variant or len(finding.nodes) != 1:
        return
    (node,) = finding.nodes
    if "tensorrt-rtx" in runner.runtime.child.versions and _is_classic_only(node):
        finding.cause = f"TensorRT-RTX lacks this {node.op}, which classic TensorRT documents as supported."
        finding.advice = (
            "If you deploy on classic TensorRT, waive it in opblame.toml. The rest is checked all the same."
        )
        keys = {"ops": node.op, "target": target, "kind": "unsupported", "reason": "We deploy on classic TensorRT."}
        finding.waiver = "\n".join(["[[waivers]]", *(f"{key} = {json.dumps(text)}" for key, text in keys.items())])
    elif cause := next((each for each in CAUSES if each.applies(node, runner.graph)), None):
        finding.cause, finding.advice = cause.text, cause.advice


def _is_classic_only(node: Node) -> bool:
    """As the list of operators in onnx-tensorrt has it. Neither build takes a ScatterND with a reduction."""
    reduces = node.op == "ScatterElements" and node.attribute("reduction", b"none") != b"none"
    return node.is_standard and (reduces or node.op in ("NonZero", "NonMaxSuppression"))
