"""Makes, registers and removes toolchains. A toolchain exists once its record does, so that is written last."""

import fcntl
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from opblame.converters.installs import Install
from opblame.converters.toolchains import NAME, RECORD, Toolchain, ToolchainError, home, named

OLDEST_PYTHON = [3, 11]
BASICS = ("numpy", "ml_dtypes!=0.7.0")
"""What a child itself needs: ml_dtypes for the types that numpy lacks. Its 0.7.0 is slow to import."""
ASK = """
import importlib.util, json, sys
print(json.dumps({
    "version": sys.version_info[:2], "python": sys.executable, "import_path": [path for path in sys.path if path],
    "prefixes": sorted({sys.prefix, sys.base_prefix}), "numpy": bool(importlib.util.find_spec("numpy")),
}))
"""


def add(name: str, requirements: Sequence[str], python: str | None = None) -> Toolchain:
    """A new environment of `python` with these requirements. With none, `python` is registered as it is."""
    with _held(name) as folder:
        _check_is_new(folder)
        facts = _ask(python or sys.executable)
        if not requirements and not facts["numpy"]:
            raise ToolchainError(f"{python} has no numpy. Install it there first.")
        _clear(folder)
        folder.mkdir()
        try:
            if requirements:
                facts = _ask(_install(facts["python"], folder / "venv", requirements))
            record = {key: facts[key] for key in ("python", "import_path", "prefixes")}
            _write(folder, {**record, "requirements": requirements})
        except BaseException:
            _clear(folder)
            raise
    return named(name)


def add_install(name: str, install: Install, home: Path) -> Toolchain:
    """Registers an install of a program as it is."""
    if not (program := install.under(home)):
        raise ToolchainError(
            f"{home} has no bin/{install.program}. Give the folder that {install.variable} would name."
        )
    with _held(name) as folder:
        _check_is_new(folder)
        _clear(folder)
        folder.mkdir()
        _write(folder, {"programs": {install.variable: str(program)}})
    return named(name)


def remove(name: str) -> None:
    """A registered interpreter or install is only forgotten."""
    with _held(name) as folder:
        if not (folder / RECORD).exists():
            raise ToolchainError(f"there is no toolchain {name}. See: opblame toolchain list")
        _clear(folder)


@contextmanager
def _held(name: str) -> Iterator[Path]:
    if not re.fullmatch(NAME, name):
        raise ToolchainError(f"{name!r} can't name a toolchain. Use up to 31 letters, digits, dots, - and _.")
    home().mkdir(parents=True, exist_ok=True)
    with (home() / f".{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield home() / name


def _check_is_new(folder: Path) -> None:
    if (folder / RECORD).exists():
        name = folder.name
        raise ToolchainError(f"the toolchain {name} exists. To replace it, first run: opblame toolchain remove {name}")


def _write(folder: Path, record: dict[str, Any]) -> None:
    draft = folder / f"{RECORD}.new"
    draft.write_text(json.dumps({"format": 1, **record}, indent=2), "utf-8")
    draft.replace(folder / RECORD)


def _clear(folder: Path) -> None:
    """Deletes only what `add` makes: the folder of toolchains may be one that holds other things too."""
    if not folder.exists():
        return
    if strangers := sorted({path.name for path in folder.iterdir()} - {RECORD, f"{RECORD}.new", "venv"}):
        raise ToolchainError(f"{folder} holds {strangers[0]}, which is not opblame's. Move it, or use another name.")
    (folder / RECORD).unlink(missing_ok=True)
    shutil.rmtree(folder)


def _install(python: str, venv: Path, requirements: Sequence[str]) -> str:
    made = str(venv / "bin" / "python")
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PYTHONHOME")}
    steps = {
        "venv": [python, "-m", "venv", str(venv)],
        "pip": [made, "-m", "pip", "install", "--disable-pip-version-check", *BASICS, *requirements],
    }
    for tool, command in steps.items():
        if subprocess.run(command, env=environment, stdout=2, stdin=subprocess.DEVNULL, check=False).returncode:
            raise ToolchainError(f"{tool} failed, for the reason above. No toolchain was made.")
    return made


def _ask(python: str) -> dict[str, Any]:
    try:
        done = subprocess.run(
            [python, "-E", "-c", ASK], capture_output=True, input=b"", check=True, timeout=60, cwd="/"
        )
        facts: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        raise ToolchainError(f"{python} is not a Python interpreter. Give one such as env/bin/python.") from None
    if facts["version"] < OLDEST_PYTHON:
        found, oldest = (".".join(map(str, version)) for version in (facts["version"], OLDEST_PYTHON))
        raise ToolchainError(f"{python} is Python {found}. A toolchain needs {oldest} or later.")
    return facts
