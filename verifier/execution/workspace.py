"""One run's temporary folder and child processes."""

import hashlib
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from opblame.converters.backend import Array, Settings
from opblame.converters.containers import with_layout
from opblame.converters.process import tensors
from opblame.converters.process.launching import TORCH_HOST, Spares
from opblame.converters.process.parent import Child, Confine
from opblame.converters.process.runtime import Runtime
from opblame.converters.process.stopping import Stop
from opblame.converters.process.tensors import Tensor, Values
from opblame.converters.specs import REFERENCES, Spec, declared, locate
from opblame.converters.toolchains import Toolchain
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import DType

T = TypeVar("T")


class Workspace(ExitStack):
    def __init__(
        self,
        settings: Settings,
        verbose: bool = False,
        confine: Confine | None = None,
        stop: Stop | None = None,
        spares: Spares | None = None,
    ) -> None:
        """With `spares`, it works in their folder, and leaves its idle children there."""
        super().__init__()
        self._spares = spares or self.enter_context(Spares())
        self.callback(self._spares.clear)
        self.folder = self._spares.folder
        self.stop = stop or Stop()
        self.settings = settings
        self.verbose = verbose
        self.confine = confine
        self.references = [name for name in REFERENCES if declared(name).installed]
        self.runtimes: dict[str, Runtime] = {}
        self._second_of: dict[Runtime, Runtime] = {}
        self._program_children: dict[str, Child] = {}
        self.self_checks: dict[str, str] = {}
        """What each that was made here showed, by its key."""
        self.reuse_builds = False
        """Whether more samples are to come."""
        self.shapes_recur = True
        """Whether each op may be checked again at this sample's shapes."""
        self.reference_seconds = 0.0
        """The longest that the reference has taken over the model, as a yardstick for hangs."""
        self.endless_samples = 0
        """On how many generated samples a loop of the model did not end."""
        self._threads = ThreadPoolExecutor(max_workers=16)
        self.callback(self._threads.shutdown, cancel_futures=True)
        self._running: set[Future[Any]] = set()
        self._children = self.enter_context(ExitStack())
        self._lock = threading.Lock()

    def runtime(self, name: str) -> Runtime:
        """Of a reference, or of a target that `targets.check` has let through."""
        with self._lock:
            if name not in self.runtimes:
                spec, toolchain = locate(name)
                # A bare name may stand for the only toolchain that has it, and then both names share a child.
                twins = [r for r in self.runtimes.values() if (r.spec.name, r.toolchain) == (spec.name, toolchain)]
                self.runtimes[name] = twins[0] if twins else self._new_runtime(spec, toolchain)
            return self.runtimes[name]

    def second(self, runtime: Runtime) -> Runtime:
        """The same runtime in another child, which can work while the first does."""
        with self._lock:
            if runtime not in self._second_of:
                self._second_of[runtime] = self._new_runtime(runtime.spec, runtime.toolchain, suffix="+")
            return self._second_of[runtime]

    def _new_runtime(self, spec: Spec, toolchain: Toolchain | None, suffix: str = "") -> Runtime:
        confine = self.confine if spec.runs_code else None
        runtime = Runtime(
            spec, self.folder, self.verbose, self.settings, toolchain, confine, self.stop, self._spares, suffix
        )
        self._children.callback(runtime.child.release)
        return runtime

    def versions(self) -> dict[str, str]:
        """Of the runtimes that have been used."""
        children = [*(runtime.child for runtime in self.runtimes.values()), *self._program_children.values()]
        return {name: version for child in children for name, version in child.labelled_versions().items()}

    def version_of(self, target: str) -> str:
        """A backend describes its own runtime first. With no GPU, the target's network stands in for it."""
        _, at, toolchain = target.partition("@")
        children = {**self._program_children, **{key: runtime.child for key, runtime in self.runtimes.items()}}
        started = (children[key] for key in (target, f"{declared(target).twin}{at}{toolchain}") if key in children)
        return next((version for child in started for version in child.versions.values()), "")

    def child(self, module: str, name: str, confined: bool, toolchain: Toolchain | None = None) -> Child:
        """A new child, whose folder has that name. Confine one that loads a format able to run code."""
        confine = self.confine if confined else None
        child = Child(module, self.folder / name, self.verbose, confine, toolchain, self.stop, self._spares)
        self._children.callback(child.release)
        return child

    def torch_child(self, name: str, confined: bool, toolchain: Toolchain | None = None) -> Child:
        return self.child(TORCH_HOST, name, confined, toolchain)

    def program_child(self, target: str) -> Child:
        """The child of a target that loads the user's PyTorch program itself."""
        with self._lock:
            if target not in self._program_children:
                spec, toolchain = locate(target)
                self._program_children[target] = self.child(spec.module, target, True, toolchain)
            return self._program_children[target]

    def child_of(self, target: str) -> Child:
        return self.program_child(target) if declared(target).takes == "program" else self.runtime(target).child

    def start(self, work: Callable[[], T]) -> Future[T]:
        """Do something meanwhile. The work is in the children, so threads are enough."""
        self._running.add(future := self._threads.submit(work))
        future.add_done_callback(self._running.discard)
        return future

    def come_to_rest(self) -> None:
        """Wait for all that was started, which ends at once where the run was stopped."""
        while running := [future for future in list(self._running) if not future.done()]:
            wait(running)

    def store(self, arrays: Mapping[str, Array]) -> Values:
        return tensors.store(self.folder, arrays, owned=True)

    def retype(self, tensor: Tensor, dtype: DType | None) -> Tensor:
        if dtype is None or dtype == tensor.dtype or tensor.dtype.kind == "U":
            return tensor
        return self.store({"": with_layout(floats.narrow(tensor.array(), dtype), tensor.layout)})[""]

    def write_model(self, data: bytes) -> Path:
        """The same model always gets the same path, by which a child knows a build that it has kept."""
        path = self.folder / f"{hashlib.sha256(data).hexdigest()[:32]}.onnx"
        with self._lock:
            if not path.exists():
                path.write_bytes(data)
        return path
