"""Runs under way, on stderr: a bar on a terminal and a line for each stage in a log, and findings as they come."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Self

from opblame.verifier.schema.escaping import for_terminal
from opblame.verifier.schema.progress import Watcher
from opblame.verifier.schema.report import Finding
from opblame.views import terminal, wording

BAR_WIDTH = 20
COLUMNS = 80


class Display:
    """Of all the models of a command, which may run side by side."""

    def __init__(self, names: list[str]) -> None:
        self._is_live, self._count = sys.stderr.isatty(), len(names)
        self._shares: dict[int, float] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        terminal.write(sys.stderr, "")

    @contextmanager
    def watching(self, name: str) -> Iterator["ModelWatcher"]:
        with terminal.WRITING:
            self._shares[number := len(self._shares)] = 0
        try:
            yield ModelWatcher(self, number, f"{name}: " if self._count > 1 else "")
        finally:
            self._shares[number] = 1

    def stage(self, text: str) -> None:
        if not self._is_live:
            terminal.write(sys.stderr, f"{for_terminal(text)}\n")

    def step(self, number: int, text: str, share: float) -> None:
        with terminal.WRITING:
            self._shares[number] = share
            if self._is_live:
                done = sum(self._shares.values()) / self._count
                line = f"[{'#' * int(done * BAR_WIDTH):.<{BAR_WIDTH}}] {done:4.0%}  {for_terminal(text)}"
                terminal.write(sys.stderr, line[: _columns() - 1])


@dataclass
class ModelWatcher(Watcher):
    display: Display
    number: int
    lead: str
    _shown: int = 0

    def stage(self, text: str) -> None:
        self.display.stage(self.lead + text)

    def step(self, text: str, share: float) -> None:
        self.display.step(self.number, self.lead + text, share)

    def finding(self, finding: Finding) -> None:
        self._shown += 1
        kind = "an error" if finding.severity == "error" else "a warning"
        text = f"Found {kind}: {wording.subject(finding)}  [{wording.place(finding)}]"
        if self._shown <= terminal.FINDINGS_SHOWN + 1:
            text = text if self._shown <= terminal.FINDINGS_SHOWN else "Found more, which the report will have"
            terminal.write(sys.stderr, f"{for_terminal(self.lead + text)}\n")


def _columns() -> int:
    with suppress(OSError):
        return os.get_terminal_size(sys.stderr.fileno()).columns or COLUMNS
    return COLUMNS
