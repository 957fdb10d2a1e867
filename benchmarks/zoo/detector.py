"""DETR with NonMaxSuppression in its graph, as detectors are exported for deployment. It runs in the zoo's venv."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

REPOSITORY = "facebook/detr-resnet-50"
MOST, OVERLAP, LEAST_SCORE = 10, 0.6, 0.02


class Suppression(torch.autograd.Function):
    """Gives a row of image, class and box for each detection. The trace only needs the type of that."""

    @staticmethod
    def forward(context: Any, boxes: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.zeros((2, 3), dtype=torch.int64)

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any) -> Any:
        limits = (graph.op("Constant", value_t=torch.tensor([value])) for value in (MOST, OVERLAP, LEAST_SCORE))
        return graph.op("NonMaxSuppression", boxes, scores, *limits, center_point_box_i=1)


class Detector(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        library: Any = transformers
        config = library.DetrConfig.from_pretrained(REPOSITORY)
        config.use_timm_backbone, config.use_pretrained_backbone = False, False
        config.backbone, config.backbone_kwargs = None, None
        config.backbone_config = library.ResNetConfig(out_features=["stage4"])
        self.detr = library.DetrForObjectDetection(config)
        weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
        self.detr.load_state_dict({_without_timm(name): value for name, value in weights.items()})

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        found = self.detr(image)
        scores = found.logits.softmax(-1)[..., :-1].transpose(1, 2)
        _, labels, boxes = Suppression.apply(found.pred_boxes, scores).unbind(1)  # type: ignore[no-untyped-call]
        return found.pred_boxes[0][boxes], scores[0][labels, boxes], labels


def _without_timm(name: str) -> str:
    """The backbone's weights are named for timm, which needs torchvision. transformers has the same ResNet."""
    parts = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}
    name = re.sub(r"model\.(conv|bn)1\.", lambda m: f"model.embedder.embedder.{parts[m[1]]}.", name)
    name = re.sub(r"model\.layer(\d)\.", lambda m: f"model.encoder.stages.{int(m[1]) - 1}.layers.", name)
    name = re.sub(r"\.(conv|bn)(\d)\.", lambda m: f".layer.{int(m[2]) - 1}.{parts[m[1]]}.", name)
    return re.sub(r"\.downsample\.(\d)\.", lambda m: f".shortcut.{parts[m[1]]}.", name)


def export(image: Any, file: Path) -> None:
    names: Any = {"input_names": ["image"], "output_names": ["boxes", "scores", "labels"]}
    axes = {name: {0: "detections"} for name in names["output_names"]}
    torch.onnx.export(Detector().eval(), (torch.from_numpy(image),), file, dynamic_axes=axes, dynamo=False, **names)
