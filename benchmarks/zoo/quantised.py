"""Writes models for low precision, with 100 samples: `python -m benchmarks.zoo.quantised FOLDER`, in the zoo's venv."""

import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

SAMPLES, CALIBRATION, SIDE = 100, 32, 224
MINILM, FLAN_T5 = "Xenova/all-MiniLM-L6-v2", "google/flan-t5-small"


def minilm(folder: Path) -> None:
    shutil.copy(hf_hub_download(MINILM, "onnx/model.onnx"), folder / "minilm.onnx")
    shutil.copy(hf_hub_download(MINILM, "onnx/model_quantized.onnx"), folder / "minilm-int8.onnx")
    _save(folder / "minilm", _sentences(MINILM))


def flan_t5(folder: Path) -> None:
    """Its encoder, which overflows in float16."""
    import torch
    from transformers import T5EncoderModel

    loader: Any = T5EncoderModel
    samples, names = _sentences(FLAN_T5), ["input_ids", "attention_mask"]
    axes = {name: {0: "batch", 1: "tokens"} for name in (*names, "last_hidden_state")}
    example = tuple(torch.from_numpy(samples[0][name]) for name in names)
    settings: Any = {"input_names": names, "output_names": ["last_hidden_state"], "dynamic_axes": axes}
    model = loader.from_pretrained(FLAN_T5).eval()
    torch.onnx.export(model, example, folder / "flan-t5.onnx", dynamo=False, opset_version=17, **settings)
    _save(folder / "flan-t5", samples)


def _sentences(repository: str) -> list[dict[str, Any]]:
    """Those of Python's own help, through that model's tokenizer."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer
    encode = tokenizer.from_pretrained(repository)
    sentences = re.findall(r"[A-Z][a-z ,]{40,120}\.", " ".join(" ".join(topics.values()).split()))
    return [dict(encode(each, return_tensors="np")) for each in list(dict.fromkeys(sentences))[:SAMPLES]]


def resnet(folder: Path) -> None:
    import torch
    from onnxruntime import quantization
    from transformers import AutoModelForImageClassification

    loader: Any = AutoModelForImageClassification
    crops, file = _crops(SAMPLES + CALIBRATION), folder / "resnet.onnx"
    names: Any = {"input_names": ["pixel_values"], "output_names": ["logits"]}
    model = loader.from_pretrained("microsoft/resnet-50").eval()
    torch.onnx.export(model, (torch.from_numpy(crops[0]),), file, dynamo=False, opset_version=17, **names)
    _save(folder / "resnet", ({"pixel_values": crop} for crop in crops[:SAMPLES]))

    class Reader:
        def __init__(self, scale: float) -> None:
            self._samples = ({"pixel_values": crop * np.float32(scale)} for crop in crops[SAMPLES:])

        def get_next(self) -> dict[str, Any] | None:
            return next(self._samples, None)

    form, kind = quantization.QuantFormat, quantization.QuantType
    for name, chosen, scale in (
        ("qdq", form.QDQ, 1),
        ("qoperator", form.QOperator, 1),
        ("miscalibrated", form.QDQ, 0.25),
    ):
        settings = {"per_channel": True, "activation_type": kind.QUInt8, "weight_type": kind.QInt8}
        quantization.quantize_static(file, folder / f"resnet-{name}.onnx", Reader(scale), chosen, **settings)


def _crops(count: int) -> list[Any]:
    """Of the photographs that scikit-image and scikit-learn ship, normalised as for ImageNet."""
    from PIL import Image
    from skimage import data
    from sklearn.datasets import load_sample_images

    photos = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket(), *load_sample_images().images]
    random, crops = np.random.default_rng(0), []
    for number in range(count):
        photo = photos[number % len(photos)]
        side = int(min(photo.shape[:2]) * random.uniform(0.6, 1))
        top, left = (random.integers(size - side + 1) for size in photo.shape[:2])
        pixels = np.asarray(Image.fromarray(photo[top : top + side, left : left + side]).resize((SIDE, SIDE))) / 255
        normal = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        crops.append(np.ascontiguousarray(normal.transpose(2, 0, 1)[None], np.float32))
    return crops


def _save(folder: Path, samples: Iterable[dict[str, Any]]) -> None:
    folder.mkdir(exist_ok=True)
    for number, sample in enumerate(samples):
        np.savez(folder / f"{number}.npz", **sample)


if __name__ == "__main__":
    home = Path(sys.argv[1])
    home.mkdir(parents=True, exist_ok=True)
    minilm(home)
    flan_t5(home)
    resnet(home)
