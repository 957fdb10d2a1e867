"""Inside a child: ONNX Runtime's quantiser."""

from pathlib import Path
from typing import Any, Literal, Protocol, TypedDict

from opblame.converters.process import tensors
from opblame.converters.process.messages import Commands, Stored


class Style(TypedDict):
    form: Literal["symmetric", "QDQ", "QOperator", "dynamic"]
    """`symmetric` is QDQ as TensorRT takes it: zero points of 0, before each product alone, and the bias in floats."""
    activations: Literal["QInt8", "QUInt8"]
    weights: Literal["QInt8", "QUInt8"]


class QuantiserCommands(Commands, Protocol):
    def quantise(self, model: str, output: str, samples: list[Stored], nodes: list[str], style: Style) -> str:
        """Quantises those nodes, with a scale for each channel of their weights. Returns why it could not."""


class Host(QuantiserCommands):
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def describe(self) -> dict[str, str]:
        from opblame.converters import ort

        return ort.describe()

    def quantise(self, model: str, output: str, samples: list[Stored], nodes: list[str], style: Style) -> str:
        import onnx
        from onnxruntime import quantization

        from opblame.converters.ort import to_python

        graph = onnx.load(model, load_external_data=False).graph
        chosen = sorted({node.op_type for node in graph.node if node.name in set(nodes)})
        feeds = ({k: to_python(array) for k, array in tensors.arrays_from_json(each).items()} for each in samples)

        class Reader:
            def get_next(self) -> dict[str, Any] | None:
                return next(feeds, None)

        shared = {
            "op_types_to_quantize": chosen,
            "nodes_to_quantize": nodes,
            "per_channel": True,
            "weight_type": quantization.QuantType[style["weights"]],
            "use_external_data_format": True,
        }
        symmetric = {
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "OpTypesToExcludeOutputQuantization": chosen,
        }
        try:
            if style["form"] == "dynamic":
                quantization.quantize_dynamic(model, output, **shared)
                return ""
            quantization.quantize_static(
                model,
                output,
                Reader(),
                quantization.QuantFormat["QOperator" if style["form"] == "QOperator" else "QDQ"],
                activation_type=quantization.QuantType[style["activations"]],
                extra_options=symmetric if style["form"] == "symmetric" else {},
                **shared,
            )
        except Exception as error:
            return " ".join(str(error).split()) or type(error).__name__
        return ""
