"""What a model's file name says. The service goes by this, since it never opens a model."""

from pathlib import Path

PT2, PADDLE = "pt2", "paddle"
PADDLE_SUFFIXES = (".json", ".pdmodel")
TORCHSCRIPT_SUFFIXES = (".pt", ".pth", ".ts", ".jit", ".torchscript")
OWN_SUFFIXES = (".onnx", ".pt2", ".pdmodel")
SHARED_SUFFIXES = (".json", *TORCHSCRIPT_SUFFIXES)
"""Models have these, and so have other files."""
ABILITIES = dict.fromkeys((".pt2", *TORCHSCRIPT_SUFFIXES), PT2) | dict.fromkeys(PADDLE_SUFFIXES, PADDLE)


def ability(file_name: str) -> str:
    """What a worker needs for a model of this name: "pt2" for PyTorch's files, "paddle", or nothing."""
    return ABILITIES.get(Path(file_name).suffix.lower(), "")
