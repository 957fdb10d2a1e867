"""A job's folder, and what crosses the sandbox's wall through it."""

import os
import stat
from collections.abc import AsyncIterator
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel

from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.sweep import SweepOptions, SweepReport
from opblame.workers.sandbox.confinement import Sandbox

CHUNK_BYTES = 1024**2


class JobFolder:
    """The job reads `given` and writes `temporary` and `results`. A model's own code sees no `results`."""

    def __init__(self, folder: Path) -> None:
        self.path = folder
        self.given = folder / "given"
        self.temporary = folder / "tmp"
        self.results = folder / "results"
        self.log = folder / "log"
        self.request = self.given / "request.json"
        self.stop = self.given / "stop"
        """The worker asks the job to end with what it has found. It holds the cause."""
        self.live = self.results / "live.json"
        self.progress = self.results / "progress"
        self.report = self.results / "report.json"
        self.error = self.results / "error"
        self.reproducers = self.results / "reproducers.zip"
        self.engine = self.results / "model.engine"
        self.fixed = self.results / "fixed", self.results / "fixed-data"
        self.timing_cache = self.results / "timing.cache"

    def reproducer(self, position: int) -> Path:
        """The zip of a sweep's reproducer, by its place in `reproducer_names`."""
        return self.results / f"reproducer-{position}.zip"

    def confine(self, sandbox: Sandbox, command: list[str], own: Path) -> list[str]:
        """For a child of the job that may run a model's code."""
        return sandbox.wrap(command, read=[self.given, self.temporary], write=[own], nested=True)

    def make(self) -> "JobFolder":
        for folder in (self.given, self.temporary, self.results):
            folder.mkdir(parents=True)
        return self


class RunRequest(BaseModel):
    """What the worker asks of the job."""

    model: Path
    converted: Path | None
    inputs: list[Path]
    data: list[Path]
    """What was sent as the weights of either model."""
    engine: Path | None
    options: Options
    save_engine: bool
    fix: str | None
    """The name of the repaired file to make."""
    sandbox: Sandbox
    may_run_code: bool
    max_unpacked_bytes: int


class PartRequest(BaseModel):
    options: SweepOptions
    """With one target."""
    part: int


def reproducer_names(report: SweepReport) -> list[str]:
    return sorted({*(case.reproducer for case in report.cases), *(each.reproducer for each in report.findings)} - {""})


def open_result(path: Path) -> BinaryIO | None:
    """Open what a job wrote, unless it is missing or no plain file. A link could point at the worker's secrets."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return None
    if stat.S_ISREG(os.fstat(descriptor).st_mode):
        return os.fdopen(descriptor, "rb")
    os.close(descriptor)
    return None


def read_result(path: Path, max_bytes: int) -> bytes:
    if not (file := open_result(path)):
        return b""
    with file:
        return file.read(max_bytes)


async def chunks(file: BinaryIO, max_bytes: int) -> AsyncIterator[bytes]:
    while chunk := file.read(CHUNK_BYTES):
        if file.tell() > max_bytes:  # A sparse file takes no room until it is copied.
            raise InputError("The run's results pass its limit on disk (OPBLAME_RUN_DISK_BYTES).")
        yield chunk
