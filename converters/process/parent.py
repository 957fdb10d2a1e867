"""The parent's end of a child process, which is started again whenever it has died."""

import inspect
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import psutil

from opblame.converters.backend import UnavailableError
from opblame.converters.process.messages import Answered, Commands, Request, Unavailable
from opblame.converters.toolchains import Toolchain

Confine = Callable[[list[str], Path], list[str]]
"""Wraps a child's command so that it can write only in the given folder."""
Hosted = TypeVar("Hosted", bound=Commands)

CHILD = Path(__file__).with_name("child.py")
START_SECONDS = 300
WATCH_SECONDS = 0.1
QUIET_BLAS = {"OPENBLAS_THREAD_TIMEOUT": "4", "OPENBLAS_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // 2))}
"""Children run side by side, and BLAS threads that wait for a core spin and starve the others."""


class CrashError(Exception):
    """The child died or hung during a call."""

    def __init__(self, message: str, hung: bool = False) -> None:
        super().__init__(message)
        self.hung = hung


class OutgrownError(UnavailableError):
    """The child took more memory than the call allowed, and was ended."""


@dataclass
class _Remote:
    _child: "Child"
    _commands: object
    _seconds: float
    _memory: int | None

    def __getattr__(self, command: str) -> Callable[..., Any]:
        def call(*arguments: object, **named: object) -> Any:
            bound = inspect.signature(partial(getattr(self._commands, command), None)).bind(*arguments, **named)
            return self._child.call(command, self._seconds, self._memory, **bound.arguments)

        return call


class Child:
    def __init__(
        self,
        module: str,
        folder: Path,
        verbose: bool = False,
        confine: Confine | None = None,
        toolchain: Toolchain | None = None,
    ) -> None:
        folder.mkdir(exist_ok=True)
        self.folder = folder
        self.verbose = verbose
        self.toolchain = toolchain
        # -E keeps our own PYTHONPATH out of another environment, where it would hide the versions asked for.
        python = [str(toolchain.python), "-E"] if toolchain else [sys.executable]
        self.command = [*python, "-P", str(CHILD), module, str(folder)]
        if confine:
            self.command = confine(self.command, folder)
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._family: list[psutil.Process] = []
        self.versions: dict[str, str] = {}
        self._closed = False

    def describe(self) -> dict[str, str]:
        """Start the child if need be. Raises UnavailableError where its runtime can't run here."""
        with self._lock:
            if self._process is None:
                self._start()
            return self.versions

    def labelled_versions(self) -> dict[str, str]:
        """With the toolchain in each name, as in `onnxruntime@old`, so that two versions can stand side by side."""
        suffix = f"@{self.toolchain.name}" if self.toolchain else ""
        return {f"{name}{suffix}": version for name, version in self.versions.items()}

    def ask(self, commands: Callable[[], Hosted], seconds: float, memory: int | None = None) -> Hosted:
        """Stands for the child's host, which implements the protocol `commands`. Each call may take `seconds`.

        With `memory`, a call that allocates more bytes than that raises OutgrownError.
        mypy admits no protocol where a `type` is expected, hence the callable.
        """
        return cast(Hosted, _Remote(self, commands, seconds, memory))

    def call(self, command: str, seconds: float, memory: int | None = None, /, **arguments: object) -> Any:
        with self._lock:
            self.describe()
            return self._exchange(command, seconds, arguments, memory)

    def restart(self) -> None:
        """The next call gets a new process, which nothing earlier can have spoilt."""
        with self._lock:
            self._stop()

    def close(self) -> None:
        self._closed = True
        if process := self._process:
            _kill(process)
        with self._lock:
            self._stop()

    def _start(self) -> None:
        if self._closed:
            raise UnavailableError("the run has ended")
        self._process = subprocess.Popen(
            self.command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if self.verbose else subprocess.DEVNULL,
            cwd=self.folder,
            env=_environment(self.folder),
            process_group=0,
        )
        try:
            self.versions = self._exchange("describe", START_SECONDS, {})
        except (CrashError, UnavailableError) as error:
            self._stop()
            raise UnavailableError(str(error)) from None
        with suppress(psutil.Error):  # A sandbox runs the host in a process below its own.
            own = psutil.Process(self._process.pid)
            self._family = [own, *own.children(recursive=True)]

    def _allocated(self) -> int:
        """Whether it has been written to or not, so that a huge tensor shows before it fills the machine."""
        with suppress(psutil.Error):
            return sum(member.memory_info().data for member in self._family)
        return 0

    def _exchange(self, command: str, seconds: float, arguments: dict[str, object], memory: int | None = None) -> Any:
        process = self._process
        assert process
        assert process.stdin
        assert process.stdout
        most = None if memory is None else self._allocated() + memory
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(Request(command=command, arguments=arguments)).encode() + b"\n")
            process.stdin.flush()
        waiting = select.poll()
        waiting.register(process.stdout, select.POLLIN)
        deadline = time.monotonic() + seconds
        while not waiting.poll(WATCH_SECONDS * 1000):
            if most is not None and self._allocated() > most:
                self._stop()
                raise OutgrownError(f"it took over {memory:,} bytes of memory")
            if time.monotonic() > deadline:
                self._stop()
                raise CrashError(f"gave no answer in {seconds:.0f} s", hung=True)
        line = process.stdout.readline()
        if not line.endswith(b"\n"):
            status = process.wait()
            self._stop()
            status = (
                128 - status if 128 < status < 128 + signal.SIGRTMIN else status
            )  # As a sandbox passes on a signal.
            if status == -signal.SIGKILL:
                raise UnavailableError("its process was killed from outside, most likely for lack of memory")
            cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise CrashError(f"ended its process with {cause}")
        reply: Answered | Unavailable = json.loads(line)
        if "unavailable" in reply:
            raise UnavailableError(reply["unavailable"])
        return reply["result"]

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            _kill(process)
            with suppress(BrokenPipeError), process:
                pass


def _environment(folder: Path) -> dict[str, str]:
    environment = {**QUIET_BLAS, **os.environ, "ORT_DISABLE_TELEMETRY": "1", "TMPDIR": str(folder)}
    if paths := environment.get("PYTHONPATH"):  # A child starts in its own folder.
        environment["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in paths.split(os.pathsep))
    return environment


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if process.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
