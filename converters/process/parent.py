"""The parent's end of a child process, which is started again whenever it has died."""

import inspect
import json
import select
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar, cast

import psutil

from opblame.converters.backend import UnavailableError
from opblame.converters.process.launching import Confine as Confine
from opblame.converters.process.launching import Launch, Process, Spares, end, kill
from opblame.converters.process.messages import Answered, Commands, Request, Unavailable
from opblame.converters.process.stopping import Stop, Stopped
from opblame.converters.toolchains import Toolchain

Hosted = TypeVar("Hosted", bound=Commands)

START_SECONDS = 300
WATCH_SECONDS = 0.1
FROM_OUTSIDE = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
"""A service manager or a container's end sends these to every process. No runtime raises them."""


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
            bound = _signature(getattr(self._commands, command)).bind(*arguments, **named)
            return self._child.call(command, self._seconds, self._memory, **bound.arguments)

        return call


@cache
def _signature(method: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(partial(method, None))


class Child:
    def __init__(
        self,
        module: str,
        folder: Path,
        verbose: bool = False,
        confine: Confine | None = None,
        toolchain: Toolchain | None = None,
        stop: Stop | None = None,
        spares: Spares | None = None,
    ) -> None:
        """Once `stop` has come, every call raises Stopped. One of the `spares` saves starting a process."""
        self._launch = Launch.of(module, folder, verbose, confine, toolchain)
        self._is_confined = bool(confine)
        self.folder = folder
        self.toolchain = toolchain
        self.reusable = False
        """Whether its process may serve another run. That takes a host which holds no GPU and no global state."""
        self._early_stop, self._spares = stop or Stop(), spares
        self._lock = threading.RLock()
        self._process: Process | None = None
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

    def release(self) -> None:
        """As `close`, but an idle process becomes a spare."""
        if self.reusable and self._spares and self._lock.acquire(blocking=False):
            self._closed, process, self._process = True, self._process, None
            if process:
                self._spares.keep(self._launch, process)
            self._lock.release()
        self.close()

    def close(self) -> None:
        self._closed = True
        if process := self._process:
            kill(process)
        with self._lock:
            self._stop()

    def _start(self) -> None:
        if self._closed:
            raise UnavailableError("the run has ended")
        self._process = self._spares.take(self._launch) if self._spares else self._launch.start()
        try:
            self.versions = self._exchange("describe", START_SECONDS, {})
        except (CrashError, UnavailableError) as error:
            self._stop()
            raise UnavailableError(str(error)) from None
        except Stopped:
            self._stop()
            raise
        with suppress(psutil.Error):  # A sandbox runs the host below its own process, which is slow to find.
            own = psutil.Process(self._process.pid)
            self._family = [own, *(own.children(recursive=True) if self._is_confined else ())]

    def _allocated(self) -> int:
        """Whether it has been written to or not, so that a huge tensor shows before it fills the machine."""
        with suppress(psutil.Error):
            return sum(member.memory_info().data for member in self._family)
        return 0

    def _exchange(self, command: str, seconds: float, arguments: dict[str, object], memory: int | None = None) -> Any:
        process = self._process
        assert process
        self._early_stop.check()
        try:
            line = self._answer(process, Request(command=command, arguments=arguments), seconds, memory)
        except BaseException:  # It is still at work, and its answer would pass for that of the next call.
            self._stop()
            raise
        if not line.endswith(b"\n"):
            status = process.wait()
            self._stop()
            status = (
                128 - status if 128 < status < 128 + signal.SIGRTMIN else status
            )  # As a sandbox passes on a signal.
            self._early_stop.check()
            if -status in FROM_OUTSIDE:
                raise UnavailableError(f"its process was ended from outside, with {signal.Signals(-status).name}")
            if status == -signal.SIGKILL:
                raise UnavailableError("its process was killed from outside, most likely for lack of memory")
            cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
            raise CrashError(f"ended its process with {cause}")
        reply: Answered | Unavailable = json.loads(line)
        if "unavailable" in reply:
            raise UnavailableError(reply["unavailable"])
        return reply["result"]

    def _answer(self, process: Process, request: Request, seconds: float, memory: int | None) -> bytes:
        assert process.stdin
        assert process.stdout
        most = None if memory is None else self._allocated() + memory
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(request).encode() + b"\n")
            process.stdin.flush()
        waiting = select.poll()
        waiting.register(process.stdout, select.POLLIN)
        deadline = time.monotonic() + seconds
        while not waiting.poll(WATCH_SECONDS * 1000):
            self._early_stop.check()
            if most is not None and self._allocated() > most:
                raise OutgrownError(f"it took over {memory:,} bytes of memory")
            if time.monotonic() > deadline:
                raise CrashError(f"gave no answer in {seconds:.0f} s", hung=True)
        return process.stdout.readline()

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            end(process)
