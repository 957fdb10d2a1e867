"""Measures whole commands, with all the processes that they start."""

import os
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
ENVIRONMENT = {**os.environ, "ORT_DISABLE_TELEMETRY": "1", "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
Command = list[str | Path]


def start(command: Command, folder: Path) -> psutil.Popen:
    return psutil.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def seconds(folder: Path, *steps: tuple[Command, int], runs: int = 3) -> float:
    """The median time of the steps together. Each comes with the exit status that it must have."""
    times = []
    for _ in range(runs):
        started = time.monotonic()
        for command, status in steps:
            _expect(command, start(command, folder).wait(), status)
        times.append(time.monotonic() - started)
    return statistics.median(times)


def peak_bytes(folder: Path, command: Command, status: int = 0) -> int:
    """The largest sum of proportional set sizes, which counts a mapped file once however many processes map it."""
    process, peak = start(command, folder), 0
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)]))
        time.sleep(0.02)
    _expect(command, process.wait(), status)
    return peak


def _expect(command: Command, status: int | None, due: int) -> None:
    if status != due:
        raise SystemExit(f"Exit status {status}, not {due}: {' '.join(map(str, command))}")
