"""What the zoo holds, and where its files lie in a folder."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Entry:
    name: str
    """A model is made by the function of this name in `recipes.py`."""
    original: str = ""
    """The model that it is a copy of."""
    tool: str = ""
    """The function in `optimisers.py` that makes the copy."""

    def file(self, folder: Path) -> Path:
        return folder / f"{self.name}.onnx"

    def inputs(self, folder: Path) -> list[Path]:
        return sorted(folder.glob(f"{self.original or self.name}.*.npz"))


MODELS = ("minilm", "piper", "whisper_decoder", "distilgpt2", "llama", "kokoro", "dinov2", "detector", "sklearn_wine")
COPIES = (
    ("piper", "ort_extended"),
    ("piper", "onnxslim"),
    ("minilm", "ort_transformers"),
    ("minilm", "onnxsim"),
    ("dinov2", "ort_extended"),
    ("dinov2", "onnxslim"),
    ("detector", "ort_all"),
    ("detector", "onnxsim"),
    ("whisper_decoder", "onnxslim"),
)
ZOO = {name: Entry(name) for name in MODELS} | {
    f"{name}-{tool}": Entry(f"{name}-{tool}", name, tool) for name, tool in COPIES
}
INT8 = {"minilm-int8": "minilm", "resnet-qdq": "resnet", "resnet-qoperator": "resnet"}
"""The sound files that `quantised.py` writes, to their originals. A folder of that name holds the samples."""
