"""Ends a run early: at its time limit, on a signal, or when a worker asks."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopped(BaseException):
    """Not an Exception, so that no handler can take it for a runtime's refusal or for a gap that is settled."""


class Stop:
    """Any thread, or a signal's handler, may `request` it. Whatever waits for a child calls `check`."""

    def __init__(self, seconds: float | None = None, outer: "Stop | None" = None) -> None:
        """It comes by itself after `seconds`, and when `outer` does."""
        self._outer = outer
        self._grace = 0.0
        self._due = (time.monotonic() + seconds, f"its time limit of {seconds:g} s") if seconds else (math.inf, "")

    def request(self, cause: str) -> None:
        """`cause` ends the sentence "The run was stopped by"."""
        self._due = min(self._due, (time.monotonic(), cause))

    def check(self) -> None:
        when, cause = self._first()
        if time.monotonic() >= when + self._grace:
            raise Stopped(cause)

    @contextmanager
    def grace(self, seconds: float) -> Iterator[None]:
        """For the work that keeps what was found, which may go on for this long after the stop."""
        self._grace = seconds
        try:
            yield
        finally:
            self._grace = 0

    def _first(self) -> tuple[float, str]:
        return min(self._due, self._outer._first()) if self._outer else self._due
