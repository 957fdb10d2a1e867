"""Downloads and exports the real models that the benchmarks use: `python -m benchmarks.real_models FOLDER`."""

import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np

from opblame.converters.backend import Array

SOURCES = {
    "resnet": "microsoft/resnet-50",
    "minilm_t": "sentence-transformers/all-MiniLM-L6-v2",
    "gpt2": "distilbert/distilgpt2",
    "vit": "google/vit-base-patch16-224",
    "whisper": "openai/whisper-tiny",
}
TOKENS = [
    [101, 1037, 10463, 2121, 2128, 26373, 2015, 2169, 6741, 1997, 1037, 2944, 1010, 1998, 2085,
     1998, 2059, 2009, 4152, 2028, 1997, 2068, 3308, 2302, 1037, 2773, 1012, 102],
    [101, 1996, 3189, 3415, 1996, 6741, 2008, 2003, 2000, 7499, 1012, 102],
]  # fmt: skip
"""Two English sentences in MiniLM's vocabulary."""
PUBLISHED = {"minilm.onnx": "onnx/model.onnx", "minilm_int8.onnx": "onnx/model_quantized.onnx"}


def fetch(folder: Path, name: str) -> Path:
    """`name` is one of PUBLISHED, or one of SOURCES with `.onnx` or `.pt2`. A file that is there already is kept."""
    path = folder / name
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        if name in PUBLISHED:
            from huggingface_hub import hf_hub_download

            shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", PUBLISHED[name]), path)
        else:
            _export(path)
    return path


def inputs_for(model: Path) -> dict[str, Array]:
    """Real tokens at 2x32 for the language models, and seeded noise for the others."""
    if model.stem in ("resnet", "vit", "whisper"):
        shape = (1, 80, 3000) if model.stem == "whisper" else (1, 3, 224, 224)
        return {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
    ids = np.array([[*row, *[0] * (32 - len(row))] for row in TOKENS])
    if model.stem in SOURCES:
        return {"x": ids, "mask": (ids > 0).astype(np.int64)}
    return {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "token_type_ids": np.zeros_like(ids)}


def _export(path: Path) -> None:
    import torch
    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self, inner: Any) -> None:
            super().__init__()
            self.inner = inner

        def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> Any:
            return self.inner(x)[0] if mask is None else self.inner(x, attention_mask=mask)[0]

    torch.manual_seed(0)
    name = path.stem
    tokens = (torch.randint(1000, 20000, (2, 32)), torch.arange(32).expand(2, 32).lt(torch.tensor([[32], [20]])).long())
    image = (torch.randn(1, 3, 224, 224),)
    loader: Any = transformers.AutoModelForImageClassification if name in ("resnet", "vit") else transformers.AutoModel
    model = loader.from_pretrained(SOURCES[name])
    model.config.use_cache = False
    inputs = {"resnet": image, "vit": image, "whisper": (torch.randn(1, 80, 3000),)}.get(name, tokens)
    program = torch.export.export(FirstOutput(model.encoder if name == "whisper" else model).eval(), inputs)
    torch.export.save(program, path.with_suffix(".pt2"))
    torch.onnx.export(program, f=path.with_suffix(".onnx"), external_data=False, verbose=False)


if __name__ == "__main__":
    for file in [*PUBLISHED, *(f"{name}.onnx" for name in SOURCES)]:
        print(fetch(Path(sys.argv[1]), file))
