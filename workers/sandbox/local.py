"""Confines, for the command and for Python, each child that loads a file which can run code."""

import json
import os
import site
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from typing import cast

from opblame.converters.process.launching import TUNED, Confine
from opblame.verifier.schema.errors import InputError
from opblame.workers.sandbox import gpus
from opblame.workers.sandbox.confinement import KINDS, Kind, Sandbox, make_sandbox

TUNING = (
    *("ATEN_", "CUBLAS_", "CUDA_", "CUDNN_", "FLAGS_", "MKL_", "NVIDIA_TF32_", "OMP_", "ONEDNN_", "OPENBLAS_"),
    *("PYTORCH_", "TORCH_", "GLIBC_TUNABLES", "LD_PRELOAD"),
)
"""The beginnings of the variables that steer frameworks. A CI job's secrets have other names."""


def confiner(files: Iterable[Path | None], weights_of: Callable[[Path], list[Path]] = lambda _: []) -> Confine:
    """A child may read these files, their weights and the run's temporary folder. Nothing is looked for until then."""
    given = [file for file in files if file]

    @cache
    def readable() -> list[Path]:
        paths = [path for path in given if path.is_file()]
        for file in paths.copy():
            with suppress(InputError):  # It is no model, or the run will say what is wrong with it.
                paths += weights_of(file)
        return sorted({each for path in paths if path.is_file() for each in (path.absolute(), path.resolve())})

    def confine(command: list[str], folder: Path) -> list[str]:
        kind = _choose(os.environ.get("OPBLAME_SANDBOX", "").strip() or "auto")
        return command if kind == "none" else _wrap(_sandbox(kind), command, [folder.parent, *readable()], folder)

    return confine


def _sandbox(kind: Kind) -> Sandbox:
    extra = os.pathsep.join([os.environ.get("OPBLAME_SANDBOX_PATHS", ""), *_editable_installs()])
    gpus.make_device_files()
    return make_sandbox(kind, extra, ",".join(gpus.visible()) or None)


def _wrap(sandbox: Sandbox, command: list[str], read: list[Path], folder: Path) -> list[str]:
    """`env -i` goes first, so that not even the sandbox's own process holds the caller's variables."""
    named = os.environ.get("OPBLAME_SANDBOX_VARIABLES", "").replace(",", " ").split()
    chosen = {name: value for name, value in os.environ.items() if name in named or _is_tuning(name)}
    environment = TUNED | sandbox.environment(folder) | chosen
    settings = [f"{name}={value}" for name, value in environment.items()]
    return ["env", "-i", *settings, *sandbox.wrap(command, read, [folder], tied=False)]


def _is_tuning(name: str) -> bool:
    return name.startswith(TUNING) and not any(word in name for word in ("KEY", "PASSWORD", "SECRET", "TOKEN"))


@cache
def _choose(wanted: str) -> Kind:
    if wanted == "none":
        return "none"
    if wanted not in ("auto", *KINDS):
        raise InputError(f"OPBLAME_SANDBOX must be auto, {', '.join(KINDS)} or none, not {wanted!r}.")
    problems = []
    for kind in KINDS if wanted == "auto" else [cast(Kind, wanted)]:
        with tempfile.TemporaryDirectory(prefix="opblame-") as folder:
            command = _wrap(_sandbox(kind), ["true"], [], Path(folder).resolve())
            trial = subprocess.run(command, capture_output=True, text=True, cwd=folder, check=False)
        if not trial.returncode:
            return kind
        problems.append(f"{kind}: {''.join(trial.stderr.strip().splitlines()[-1:])[:200]}")
    raise InputError(
        f"This file can run code when it is loaded, and no sandbox works here ({'; '.join(problems)}). Install "
        "bubblewrap or, if you trust the file with all that you can read and reach, set OPBLAME_SANDBOX=none."
    )


@cache
def _editable_installs() -> list[str]:
    """Where `pip install -e` has left packages, such as those of the user's own ops."""
    folders = [Path(folder) for folder in (*site.getsitepackages(), site.getusersitepackages())]
    lines = [
        folder / line
        for folder in folders
        for file in folder.glob("*.pth")
        for line in file.read_text(encoding="utf-8", errors="replace").splitlines()
        if line.strip() and not line.startswith(("#", "import ", "import\t"))
    ]
    return [*map(str, lines), *_mapped_packages(folders)]


def _mapped_packages(folders: list[Path]) -> Iterator[str]:
    """setuptools maps each package to its folder, and so spares the rest of the project."""
    for package in distributions(path=list(map(str, folders))):
        if json.loads(package.read_text("direct_url.json") or "{}").get("dir_info", {}).get("editable"):
            for name in (package.read_text("top_level.txt") or "").split():
                if spec := find_spec(name):
                    yield from spec.submodule_search_locations or filter(None, [spec.origin])
