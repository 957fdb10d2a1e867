"""Reproducers in a framework's own format."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from opblame.converters.process.tensors import Values
from opblame.verifier.repro import scripts
from opblame.verifier.results.findings import CompilerEvidence
from opblame.verifier.sources.source import Source

STANDING_ALONE = ("__init__", "internals", "provenance", "network", "compiling", "extensions")
"""The modules of `converters/torch_trt` that a reproducer takes along."""


def write_export(
    program: Source, nodes: Sequence[str], traced: Values, folder: Path, allowed: float | None = None
) -> bool:
    """False where these nodes make no model. `allowed` is the absolute error that the script admits."""
    if not program.save_excerpt(nodes, traced, folder):
        return False
    scripts.copy_with(Path(str(files(program.package))) / "repro.py", folder, ALLOWED=allowed, OPSET=program.opset)
    return True


def write_compilation(evidence: CompilerEvidence, folder: Path, allowed: float | None) -> bool:
    runner, piece = evidence.runner, evidence.piece
    if not (made := runner.save_excerpt(piece, evidence.values, folder)):
        return False
    switches = {"GPU": runner.gpu, "TF32": runner.tf32, "TRUNCATE_DOUBLE": made["doubles"], "CUT": bool(piece)}
    scripts.copy_with(scripts.CONVERTERS / "torch_trt/repro.py", folder, ALLOWED=allowed, **switches)
    scripts.take_along(["tensorrt", *(f"torch_trt/{module}.py" for module in STANDING_ALONE)], folder)
    return True
