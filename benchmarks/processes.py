"""Measures whole commands, with all the processes that they start."""

import compileall
import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from importlib.resources import files
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
ENVIRONMENT = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
Command = list[str | Path]
Status = int | tuple[int, ...]
Steps = list[tuple[Command, Status]]


def compile_source() -> None:
    """As pip does for a package that it installs. An editable one may be compiled anew by every process."""
    for package in ("opblame", "opblame.verifier", "opblame.converters", "opblame.workers"):
        compileall.compile_dir(str(files(package)), quiet=1)


def start(command: Command, folder: Path) -> psutil.Popen:
    return psutil.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def seconds(folder: Path, *steps: tuple[Command, Status], runs: int = 3) -> float:
    """The median time of the steps together. Each comes with the exit status that it must have."""
    times = []
    for _ in range(runs):
        started = time.monotonic()
        for command, status in steps:
            _expect(command, start(command, folder).wait(), status)
        times.append(time.monotonic() - started)
    return statistics.median(times)


def side_by_side(folder: Path, *sides: Steps, runs: int = 5) -> list[float]:
    """The median time of each side. They take turns, since a machine's speed drifts."""
    rounds = [[seconds(folder, *steps, runs=1) for steps in sides] for _ in range(runs)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def peak_bytes(folder: Path, command: Command, status: int = 0) -> int:
    """The largest sum of proportional set sizes, which counts a mapped file once however many processes map it."""
    process, peak = start(command, folder), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)]))
        time.sleep(0.05)
    _expect(command, process.wait(), status)
    return peak


def _expect(command: Command, status: int | None, due: Status) -> None:
    if status not in (due if isinstance(due, tuple) else (due,)):
        raise SystemExit(f"Exit status {status}, not {due}: {' '.join(map(str, command))}")
