"""One run's temporary folder and child processes."""

import hashlib
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

from opblame.converters import tensors
from opblame.converters.backend import Array, Settings
from opblame.converters.process import Child, Confine
from opblame.converters.runtimes import SPECS, Runtime
from opblame.converters.tensors import Values

T = TypeVar("T")


class Workspace(ExitStack):
    def __init__(self, settings: Settings, verbose: bool = False, confine: Confine | None = None) -> None:
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="opblame-"))).resolve()
        self.settings = settings
        self.verbose = verbose
        self.confine = confine
        self.runtimes: dict[str, Runtime] = {}
        self.reuse_builds = False
        """Whether more samples of the same shapes are to come."""
        self.reference_seconds = 0.0
        """The longest that the reference has taken over the model, as a yardstick for hangs."""
        self._threads = ThreadPoolExecutor(max_workers=16)
        self.callback(self._threads.shutdown, cancel_futures=True)
        self._children = self.enter_context(ExitStack())
        self._lock = threading.Lock()

    def runtime(self, name: str) -> Runtime:
        with self._lock:
            if name not in self.runtimes:
                self.runtimes[name] = Runtime(SPECS[name], self.folder, self.verbose, self.settings)
                self._children.callback(self.runtimes[name].child.close)
            return self.runtimes[name]

    def versions(self) -> dict[str, str]:
        """Of the runtimes that have been used."""
        return {name: version for runtime in self.runtimes.values() for name, version in runtime.child.versions.items()}

    def torch_child(self, name: str, confined: bool) -> Child:
        confine = self.confine if confined else None
        child = Child("opblame.converters.pytorch.host", self.folder / name, self.verbose, confine)
        self._children.callback(child.close)
        return child

    def start(self, work: Callable[[], T]) -> Future[T]:
        """Do something meanwhile. The work is in the children, so threads are enough."""
        return self._threads.submit(work)

    def store(self, arrays: Mapping[str, Array]) -> Values:
        return tensors.store(self.folder, arrays, owned=True)

    def write_model(self, data: bytes) -> Path:
        """The same model always gets the same path, by which a child knows a build that it has kept."""
        path = self.folder / f"{hashlib.sha256(data).hexdigest()[:32]}.onnx"
        with self._lock:
            if not path.exists():
                path.write_bytes(data)
        return path
