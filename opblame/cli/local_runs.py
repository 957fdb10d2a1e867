"""Runs the models of one `verify` on this machine: side by side where there is room, and on children that stay."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from queue import LifoQueue

from opblame.ci.gate import Verified
from opblame.cli.plan import Check
from opblame.converters import specs
from opblame.converters.process.launching import TORCH_HOST, Confine, Launch, Spares
from opblame.converters.process.stopping import Stop
from opblame.converters.tensorrt.gpu import has_gpu
from opblame.verifier.schema.errors import InputError
from opblame.verifier.sources.formats import external_files, model_format
from opblame.views.progress import Display

MOST_AT_ONCE = 8
BASE_BYTES = 2**30
SIZES_NEEDED = 4
"""A run is taken to need `BASE_BYTES`, and this many times the size of its files."""


class LocalRuns(ExitStack):
    def __init__(self, checks: list[Check], stop: Stop, verbose: bool) -> None:
        super().__init__()
        self._stop, self._verbose = stop, verbose
        self._display = self.enter_context(Display([check.name for check in checks]))
        self._programs = [check for check in checks if _is_program(check)]
        # All programs take turns in one lane, and so in one PyTorch process. The other models share the rest.
        lanes = min(_room_for(checks), len(checks) - len(self._programs) + bool(self._programs))
        self._free: LifoQueue[Spares] = LifoQueue()
        for _ in range(lanes):
            self._free.put(self.enter_context(Spares()))
        self._for_programs = self._free.get() if self._programs and lanes > 1 else None
        self._threads: dict[bool, ThreadPoolExecutor] = {}
        if lanes > 1:
            self._threads = {
                True: self.enter_context(ThreadPoolExecutor(1)),
                False: self.enter_context(ThreadPoolExecutor(self._free.qsize())),
            }
            self.callback(stop.request, "the command's end")
        self._start_children(checks[0])

    def start(self, check: Check, work: Callable[[], Verified]) -> Callable[[], Verified]:
        """Returns what waits for its result."""
        if not self._threads:
            return work
        future: Future[Verified] = self._threads[check in self._programs].submit(work)
        return future.result

    def verify(self, check: Check) -> Verified:
        from opblame.verifier.pipeline import verify_files

        is_program = self._shares_torch(check)
        with ExitStack() as stack:
            if not (spares := self._for_programs if is_program else None):
                stack.callback(self._free.put, spares := self._free.get())
            watcher = stack.enter_context(self._display.watching(check.name))
            report = verify_files(
                check.model,
                check.options,
                inputs=check.inputs,
                converted=check.converted,
                repro=check.repro,
                engine=check.engine,
                save_engine=check.save_engine,
                progress=watcher.stage,
                watcher=watcher,
                stop=self._stop,
                spares=spares,
                verbose=self._verbose,
                confine=self._confiner(check),
            )
        return Verified(report)

    def _shares_torch(self, check: Check) -> bool:
        return any(check.model == each.model for each in self._programs)

    def _confiner(self, check: Check) -> Confine:
        from opblame.workers.sandbox.local import confiner

        models = [each.model for each in self._programs] if self._shares_torch(check) else [check.model]
        return confiner([*models, check.converted, check.engine], external_files)

    def _start_children(self, check: Check) -> None:
        """Those that the first model is sure to need import their runtimes while this process imports the verifier."""
        spares = self._free.get()
        self._free.put(spares)
        if not self._shares_torch(check):
            for spec in map(specs.SPECS.get, (*specs.REFERENCES[:2], *check.options.required_targets)):
                if spec and spec.takes == "onnx" and spec.installed and not (spec.gpu or spec.runs_code):
                    spares.start_early(Launch.of(spec.module, spares.folder / spec.name, self._verbose, None, None))
        elif find_spec("torch") and not check.options.source_toolchain:
            spares = self._for_programs or spares
            with suppress(InputError):  # The run says so where no sandbox works.
                launch = Launch.of(TORCH_HOST, spares.folder / "torch", self._verbose, self._confiner(check), None)
                spares.start_early(launch)


def _is_program(check: Check) -> bool:
    with suppress(InputError, OSError):  # Its own run will say what is wrong.
        return model_format(check.model) == "pt2"
    return False


def _room_for(checks: list[Check]) -> int:
    """How many may run at once. Runs on a GPU would take each other's memory, and spoil the timing of kernels."""
    if len(checks) == 1 or has_gpu():
        return 1
    import psutil

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    need = BASE_BYTES + SIZES_NEEDED * max(map(_size, checks))
    return max(1, min(cores, MOST_AT_ONCE, _free_memory(psutil.virtual_memory().available) // need))


def _free_memory(available: int) -> int:
    """A container may be allowed less than the machine has."""
    with suppress(OSError, ValueError):
        return min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return available


def _size(check: Check) -> int:
    size = 0
    for model in filter(None, (check.model, check.converted)):
        with suppress(InputError, OSError):
            size += sum(file.stat().st_size for file in (model, *external_files(model)))
    return size
