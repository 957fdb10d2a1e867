"""Toolchains: named Python environments in which a child process runs, or installs of a program. Cheap to import.

Each is a folder with a record in it. Only `opblame toolchain` writes there, so a name in an upload can pick one, but
never define one.
"""

import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from opblame.converters.installs import Install

NAME = r"[A-Za-z0-9][A-Za-z0-9._-]{0,30}"
RECORD = "toolchain.json"
VARIABLE = "OPBLAME_TOOLCHAINS"


class ToolchainError(Exception):
    """No environment can serve. The message names the fix."""


@dataclass(frozen=True)
class Toolchain:
    name: str
    python: Path
    import_path: list[str]
    prefixes: list[str]
    """Where the interpreter is installed. A sandbox must show these, and the import path."""
    requirements: list[str]
    """Empty for an interpreter that was registered, not made."""
    programs: Mapping[str, Path] = field(default_factory=dict)
    """By the variable that names their installs. A toolchain that has these runs opblame's own interpreter."""

    @property
    def command(self) -> list[str]:
        """Starts its interpreter."""
        if self.programs:
            return ["env", *(f"{variable}={path}" for variable, path in self.programs.items()), str(self.python)]
        # -E keeps our own PYTHONPATH out of another environment, where it would hide the versions asked for.
        return [str(self.python), "-E"]

    def has(self, module: str) -> bool:
        return PathFinder.find_spec(module, self.import_path) is not None


def home() -> Path:
    data = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
    folder = os.environ.get(VARIABLE) or f"{data}/opblame/toolchains"
    return Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111 - Path's own raises for a user with no home.


def toolchains() -> dict[str, Toolchain]:
    folders = [record.parent for record in sorted(home().glob(f"*/{RECORD}"))]
    return {folder.name: _read(folder) for folder in folders if re.fullmatch(NAME, folder.name)}


def named(name: str) -> Toolchain:
    known = toolchains()
    if name not in known:
        others = f"There {'are' if len(known) > 1 else 'is'} {', '.join(known)}. " if known else ""
        raise ToolchainError(
            f"there is no toolchain {name}. {others}To make it, run: opblame toolchain add {name} REQUIREMENT..."
        )
    if not known[name].python.exists():
        raise ToolchainError(f"the interpreter of the toolchain {name}, {known[name].python}, is gone. Add it again.")
    if gone := [path for path in known[name].programs.values() if not path.exists()]:
        raise ToolchainError(f"the program of the toolchain {name}, {gone[0]}, is gone. Add it again.")
    return known[name]


def having(modules: Sequence[str], name: str, install: str, pick: str) -> Toolchain | None:
    """Where any of these modules is to be imported: in the toolchain named, else here (None), else in the only one.

    `install` is the command that would provide them, and `pick` says how to name a toolchain.
    """
    if name:
        if not any(map((toolchain := named(name)).has, modules)):
            raise ToolchainError(f"the toolchain {name} has no {' or '.join(modules)}.")
        return toolchain
    if any(map(find_spec, modules)):
        return None
    able = [toolchain.name for toolchain in toolchains().values() if any(map(toolchain.has, modules))]
    if not able:
        raise ToolchainError(f"it is not installed. {install}")
    return _only(able, pick)


def with_install(install: Install, name: str, pick: str) -> Toolchain | None:
    """As `having`, for a program. None too where it is nowhere, which its backend then reports."""
    if name:
        if install.variable not in (toolchain := named(name)).programs:
            raise ToolchainError(f"the toolchain {name} has no {install.program}.")
        return toolchain
    if os.environ.get(install.variable) or install.find():
        return None
    able = [toolchain.name for toolchain in toolchains().values() if install.variable in toolchain.programs]
    return _only(able, pick) if able else None


def _only(able: Sequence[str], pick: str) -> Toolchain:
    if len(able) > 1:
        raise ToolchainError(f"it is in the toolchains {' and '.join(able)}. Name one, as in {pick}{able[0]}.")
    return named(able[0])


def _read(folder: Path) -> Toolchain:
    try:
        record = json.loads((folder / RECORD).read_bytes())
        if "programs" in record:
            programs = {variable: Path(path) for variable, path in dict(record["programs"]).items()}
            return Toolchain(folder.name, Path(sys.executable), [], [], [], programs)
        import_path, prefixes, requirements = (list(record[key]) for key in ("import_path", "prefixes", "requirements"))
        return Toolchain(folder.name, Path(record["python"]), import_path, prefixes, requirements)
    except (ValueError, KeyError, TypeError):
        raise ToolchainError(f"{folder / RECORD} is damaged. Run: opblame toolchain remove {folder.name}") from None
