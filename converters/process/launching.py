"""Starts children, and keeps idle ones for the next run. Cheap to import, so that they can start early."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeAlias

from opblame.converters.specs import install_variables
from opblame.converters.toolchains import Toolchain

Confine = Callable[[list[str], Path], list[str]]
"""Wraps a child's command so that it can write only in the given folder."""
Process: TypeAlias = "subprocess.Popen[bytes]"

CHILD = Path(__file__).with_name("child.py")
TUNED = {
    # Children run side by side, and BLAS threads that wait for a core spin and starve the others.
    "OPENBLAS_THREAD_TIMEOUT": "4",
    "OPENBLAS_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // 2)),
    # Reuse what the last build freed, since fresh pages cost more than the runtime's own work. Huge ones are no cure:
    # a virtual machine may have handed those back to its host.
    "GLIBC_TUNABLES": f"glibc.malloc.mmap_threshold={2**25}:glibc.malloc.trim_threshold={2**28}",
}
TORCH_HOST = "opblame.converters.pytorch.host"
FORGET = b'{"command": "forget", "arguments": {}}\n'
"""A child then drops its host, with all that it had loaded and built. It does not answer."""


@dataclass(frozen=True)
class Launch:
    """All that a child's process depends on."""

    command: list[str]
    folder: Path
    verbose: bool
    environment: Mapping[str, str]

    @classmethod
    def of(
        cls, module: str, folder: Path, verbose: bool, confine: Confine | None, toolchain: Toolchain | None
    ) -> "Launch":
        folder.mkdir(exist_ok=True)
        python = toolchain.command if toolchain else [sys.executable]
        command = [*python, "-P", str(CHILD), module, str(folder)]
        return cls(confine(command, folder) if confine else command, folder, verbose, _environment(folder))

    def start(self) -> Process:
        return subprocess.Popen(
            self.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if self.verbose else subprocess.DEVNULL,
            cwd=self.folder,
            env=self.environment,
            process_group=0,
        )


class Spares:
    """A scratch folder, and children that wait in it with their runtimes imported. It serves one run at a time."""

    def __init__(self) -> None:
        self._temporary = tempfile.TemporaryDirectory(prefix="opblame-")
        self.folder = Path(self._temporary.name).resolve()
        self._idle: dict[Path, tuple[Launch, Process]] = {}

    def start_early(self, launch: Launch) -> None:
        self._idle[launch.folder] = launch, self.take(launch)

    def take(self, launch: Launch) -> Process:
        """The child that waits, or else a new one."""
        if waiting := self._idle.pop(launch.folder, None):
            if self.are_alike(waiting[0], launch) and waiting[1].poll() is None:
                return waiting[1]
            end(waiting[1])
        return launch.start()

    def are_alike(self, one: Launch, other: Launch) -> bool:
        return one == other

    def keep(self, launch: Launch, process: Process) -> None:
        """Of one that owes no answer."""
        assert process.stdin
        with suppress(BrokenPipeError):
            process.stdin.write(FORGET)
            process.stdin.flush()
        if other := self._idle.get(launch.folder):
            end(other[1])
        self._idle[launch.folder] = launch, process

    def clear(self) -> None:
        """Removes a run's files. A child's own folder stays, since its sandbox is bound to that."""
        for folder in (self.folder, *self._idle):
            for path in set(folder.iterdir()) - self._idle.keys():
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        processes = [process for _, process in self._idle.values()]
        self._idle.clear()
        for step in (kill, end):
            for process in processes:
                step(process)
        self._temporary.cleanup()


def kill(process: Process) -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def end(process: Process) -> None:
    kill(process)
    with suppress(BrokenPipeError), process:
        pass


def _environment(folder: Path) -> dict[str, str]:
    environment = {
        **TUNED,
        **os.environ,
        **install_variables(),
        "ORT_DISABLE_TELEMETRY": "1",
        "TMPDIR": str(folder),
    }
    if paths := environment.get("PYTHONPATH"):  # A child starts in its own folder.
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in paths.split(os.pathsep))
    return environment
