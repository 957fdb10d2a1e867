"""Reproducers in a framework's own format."""

import shutil
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from weakref import WeakKeyDictionary

from opblame.converters.backend import UnavailableError
from opblame.converters.process.parent import Child, CrashError
from opblame.converters.process.tensors import Values
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.repro import scripts
from opblame.verifier.results.findings import CompilerEvidence
from opblame.verifier.sources.program import Program
from opblame.verifier.sources.source import Source

STANDING_ALONE = ("__init__", "internals", "provenance", "network", "compiling", "extensions")
"""The modules of `converters/torch_trt` that a reproducer takes along."""
SCRAMBLED = ("model.pt2", "inputs.npz", "expected.npz")
SCRAMBLE_SECONDS = 600
_SCRAMBLERS = WeakKeyDictionary[Workspace, Child]()
"""One for each run, since PyTorch takes seconds to start."""


def write_export(
    program: Source, nodes: Sequence[str], traced: Values, folder: Path, allowed: float | None = None
) -> bool:
    """False where these nodes make no model. `allowed` is the absolute error that the script admits."""
    if not program.save_excerpt(nodes, traced, folder):
        return False
    scripts.copy_with(Path(str(files(program.package))) / "repro.py", folder, ALLOWED=allowed, OPSET=program.opset)
    return True


def scramble_export(space: Workspace, program: Source, folder: Path, raises: bool) -> bool:
    """Put random weights and inputs in a reproducer that `write_export` wrote, if it fails with those too."""
    if not isinstance(program, Program):
        return False
    if space not in _SCRAMBLERS:
        _SCRAMBLERS[space] = space.child(
            "opblame.converters.pytorch.scrambling", "scrambling", True, program._toolchain
        )
    child = _SCRAMBLERS[space]
    copy = shutil.copytree(folder, child.folder / folder.name, dirs_exist_ok=True)
    try:
        made = child.call("scramble", SCRAMBLE_SECONDS, reproducer=str(copy), raises=raises)
    except (CrashError, UnavailableError):
        return False
    paths = {name: Path(made, name).resolve() for name in SCRAMBLED} if made else {}
    if not paths or not all(path.is_relative_to(child.folder) and path.is_file() for path in paths.values()):
        return False
    for name, path in paths.items():
        shutil.move(path, folder / name)
    return True


def write_compilation(evidence: CompilerEvidence, folder: Path, allowed: float | None) -> bool:
    runner, piece = evidence.runner, evidence.piece
    if not (made := runner.save_excerpt(piece, evidence.values, folder)):
        return False
    switches = {"GPU": runner.gpu, "TF32": runner.tf32, "TRUNCATE_DOUBLE": made["doubles"], "CUT": bool(piece)}
    scripts.copy_with(scripts.CONVERTERS / "torch_trt/repro.py", folder, ALLOWED=allowed, **switches)
    scripts.take_along(["tensorrt", *(f"torch_trt/{module}.py" for module in STANDING_ALONE)], folder)
    return True
