"""Inside a child: builds and runs models on one backend, and keeps recent builds."""

import ctypes
import json
import time
import traceback
import weakref
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from opblame.converters.backend import (
    Backend,
    CrashedError,
    Feeds,
    Program,
    RefusedError,
    Result,
    Settings,
    UnavailableError,
)
from opblame.converters.containers import layout_of
from opblame.converters.process import tensors
from opblame.converters.process.messages import NotRun, Phase, PluginCommands, Ran, RuntimeCommands, Stored, Traits
from opblame.converters.process.plugin import Plugin

KEPT_WEIGHT_BYTES = 2**30
KEPT_BUILDS = 16
MAX_RANK = 8
NO_CUDA_CONTEXT = (3, 201)  # CUDA_ERROR_NOT_INITIALIZED and CUDA_ERROR_INVALID_CONTEXT
RUNNING = "running"
"""A file that is empty unless a model runs. It tells the parent whether a crash came after the build."""


class _Kept(NamedTuple):
    program: Program
    weight_bytes: int
    seconds: float
    """That it took to build."""
    worth: float
    """Those seconds, on top of the worth of the last one dropped. So a dear build outlasts cheap ones, but not all."""


class Host(RuntimeCommands):
    def __init__(self, backend: Backend, folder: Path) -> None:
        self.backend = backend
        self.folder = folder
        self.builds: dict[str, _Kept] = {}
        self._floor = 0.0
        self._marker = (folder / RUNNING).open("wb", buffering=0)
        weakref.finalize(self, self._marker.close)

    def describe(self) -> dict[str, str]:
        return self.backend.describe()

    def run(
        self,
        model: str,
        feeds: Stored,
        settings: Settings,
        weight_bytes: int,
        keep: bool,
        turns: Sequence[Stored] = ({},),
        due: Stored | None = None,
    ) -> Ran | NotRun:
        try:
            return self._run(model, tensors.arrays_from_json(feeds), settings, weight_bytes, keep, turns, due or {})
        finally:
            self._marker.truncate(0)

    def _run(
        self,
        model: str,
        feeds: Feeds,
        settings: Settings,
        weight_bytes: int,
        keep: bool,
        turns: Sequence[Stored],
        due: Stored,
    ) -> Ran | NotRun:
        key = _build_key(model, {} if getattr(self.backend, "ANY_SHAPE", False) else feeds, settings)
        kept = self.builds.pop(key, None)
        program, seconds = (kept.program, kept.seconds) if kept else (None, 0.0)
        del kept
        if program and not _accepts(program, feeds):
            program = None
        built = program is None
        self._make_room()
        phase: Phase = "build"
        try:
            started = time.monotonic()
            program = program or self.backend.build(Path(model), feeds, settings)
            seconds = time.monotonic() - started if built else seconds
            phase = "run"
            self._marker.truncate(1)
            results = [program({**feeds, **tensors.arrays_from_json(changed)}) for changed in turns]
        except (UnavailableError, MemoryError):
            raise
        except Exception as error:
            traceback.print_exc()
            nodes = error.nodes if isinstance(error, RefusedError) else {}
            message = str(error) or type(error).__name__
            crashed, spoilt = isinstance(error, CrashedError), _gpu_is_spoilt()
            return NotRun(built=built, failed=phase, message=message, nodes=nodes, spoilt=spoilt, crashed=crashed)
        if keep:
            self.builds[key] = _Kept(program, weight_bytes, seconds, self._floor + seconds)
        result, known = results[0] if results else Result({}), tensors.from_json(due)
        outputs = {at_turn(name, n): got for n, each in enumerate(results) for name, got in each.outputs.items()}
        others = {name: got for name, got in outputs.items() if not (name in known and known[name].holds(got))}
        return {
            "built": built,
            "outputs": tensors.to_json(tensors.store(self.folder, others)) if others else {},
            "as_due": [name for name in outputs if name not in others],
            "skipped": result.skipped,
            "warnings": result.warnings,
            "layers": result.layers,
            "fallbacks": result.fallbacks,
            "narrowed": result.narrowed,
            "renamed": result.renamed,
            "rejected": result.rejected,
            "unfit": result.unfit,
        }

    def _make_room(self) -> None:
        builds = self.builds
        while len(builds) > KEPT_BUILDS or sum(each.weight_bytes for each in builds.values()) > KEPT_WEIGHT_BYTES:
            self._floor = builds.pop(min(builds, key=lambda key: builds[key].worth)).worth


class PluginHost(Host, PluginCommands):
    def __init__(self, module: ModuleType, folder: Path) -> None:
        self._plugin = Plugin(module)
        super().__init__(self._plugin, folder)

    def traits(self) -> Traits:
        return self._plugin.traits()


def at_turn(output: str, turn: int) -> str:
    return f"{output}@turn{turn}" if turn else output


def _build_key(model: str, feeds: Feeds, settings: Settings) -> str:
    """A build may depend on the inputs' shapes, and on the values of those small enough to be shapes themselves."""
    if "profile" in settings:
        return json.dumps([model, settings])
    shapes = {
        name: [
            layout_of(array) or array.shape,
            array.tolist() if array.dtype.kind == "i" and array.ndim < 2 and array.size <= MAX_RANK else 0,
        ]
        for name, array in feeds.items()
    }
    return json.dumps([model, shapes, settings])


def _accepts(program: Program, feeds: Feeds) -> bool:
    """A program that is built for the values of more inputs than the key holds says so, with a method `accepts`."""
    accepts = getattr(program, "accepts", None)
    return accepts is None or bool(accepts(feeds))


def _gpu_is_spoilt() -> bool:
    """After an illegal address or a failed assertion in a kernel, every CUDA call of the process fails."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return driver.cuCtxSynchronize() not in (0, *NO_CUDA_CONTEXT)
