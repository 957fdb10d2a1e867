"""What a worker's jobs and its webhook loops share."""

from dataclasses import dataclass, field
from pathlib import Path
from threading import Event

from opblame.store.core import Store
from opblame.store.tables import Worker
from opblame.workers.sandbox.confinement import Sandbox
from opblame.workers.sandbox.installed import Installed


@dataclass(frozen=True)
class WorkerContext:
    """What a worker brings to all its work."""

    store: Store
    worker: Worker
    sandbox: Sandbox
    folder: Path
    abort: Event
    installed: Installed = field(default_factory=Installed)
    environment: dict[str, str] = field(default_factory=dict)
    """For its jobs."""

    def fingerprint(self) -> str:
        """The worker's as of now. After an install, it matches no report that was made before."""
        self.worker.fingerprint = self.installed.changed_to() or self.worker.fingerprint
        return self.worker.fingerprint


class AbandonedError(Exception):
    """The work was cancelled or taken over, or the worker must stop now."""
