"""Turns Ctrl-C, SIGTERM and SIGHUP into a stop, after which a command still writes what it has found."""

import signal
import threading
import time
from typing import Any, Self

from opblame.converters.process.stopping import Stop

CAUSES = {signal.SIGINT: "Ctrl-C", signal.SIGTERM: "SIGTERM", signal.SIGHUP: "SIGHUP"}
ECHO_SECONDS = 1
"""A wrapper such as make may pass on a signal that the whole group has got already."""


class Signals:
    """A second Ctrl-C ends the command at once. A signal that is ignored, as under nohup, stays so."""

    def __init__(self) -> None:
        self.stop = Stop()
        self.status = 0
        """The exit status that a shell expects, once one has come."""
        self._when = 0.0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        for number in CAUSES if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) != signal.SIG_IGN:
                self._before[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        if not self.status:
            self.status, self._when = 128 + number, time.monotonic()
            self.stop.request(CAUSES[signal.Signals(number)])
        elif number == signal.SIGINT and time.monotonic() > self._when + ECHO_SECONDS:
            raise KeyboardInterrupt
