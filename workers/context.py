"""What a worker's jobs and its webhook loops share."""

from dataclasses import dataclass
from pathlib import Path
from threading import Event

from opblame.store.core import Store
from opblame.store.tables import Worker
from opblame.workers.sandbox.confinement import Sandbox


@dataclass(frozen=True)
class WorkerContext:
    """What a worker brings to all its work."""

    store: Store
    worker: Worker
    sandbox: Sandbox
    folder: Path
    abort: Event


class AbandonedError(Exception):
    """The work was cancelled or taken over, or the worker must stop now."""
