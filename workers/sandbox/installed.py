"""A hash of all that a job can import, by which a report is known to be good for reuse."""

import hashlib
import json
import os
import sys
from contextlib import suppress
from importlib.metadata import distributions
from importlib.resources import files
from pathlib import Path
from threading import Lock

from opblame.converters import specs
from opblame.converters.toolchains import ToolchainError, toolchains
from opblame.converters.torch_trt import custom
from opblame.workers.sandbox.confinement import PACKAGES, PASSED_ON, Sandbox, split


def fingerprint(sandbox: Sandbox, announced: object) -> str:
    """Covers opblame's source as well as its version, which installs from two commits can share."""
    environment = sandbox.environment(Path())
    packages = {
        name: sorted({f"{package.name}=={package.version}" for package in distributions(path=path)})
        for name, path in _import_paths().items()
    }
    limits = [environment.get(name) for name in (*PASSED_ON, custom.VARIABLE)]
    digest = hashlib.sha256(json.dumps([announced, packages, limits, sys.version], sort_keys=True).encode())
    sources = [path for package in PACKAGES for path in sorted(Path(str(files(package))).rglob("*.py"))]
    for path in [*sources, *_extensions()]:
        digest.update(path.read_bytes())
    return digest.hexdigest()


class Installed:
    """Follows a worker's fingerprint as packages and toolchains change under it."""

    def __init__(self) -> None:
        self._lock, self._last = Lock(), _stamps()
        self._fingerprint = ""

    def changed_to(self) -> str:
        """Empty while nothing has changed since the start. No worker that starts later has the same."""
        with self._lock:
            if (stamps := _stamps()) != self._last:
                self._last, self._fingerprint = stamps, hashlib.sha256(repr(stamps).encode()).hexdigest()
            return self._fingerprint


def _import_paths() -> dict[str, list[str]]:
    return {"": sys.path, **{name: toolchain.import_path for name, toolchain in toolchains().items()}}


def _extensions() -> list[Path]:
    plugins = split(os.environ.get("OPBLAME_TENSORRT_PLUGINS", ""))
    return list(filter(Path.exists, [*custom.files(), *plugins, *specs.programs()]))


def _stamps() -> list[object]:
    """Quick enough to take every second. Every install writes its package's record anew."""
    stamps: list[object] = []
    with suppress(ToolchainError, OSError):  # One is being made or removed.
        paths = _import_paths()
        records = [record for path in paths.values() for each in path for record in Path(each).glob("*-info")]
        stamps += [paths, *sorted((str(path), path.stat().st_mtime_ns) for path in [*records, *_extensions()])]
    return stamps
