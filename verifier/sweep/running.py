"""A whole sweep on this machine, or one part of one for a worker."""

import hashlib
import os
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from difflib import get_close_matches
from functools import partial
from pathlib import Path

from opblame.converters import specs
from opblame.converters.specs import declared
from opblame.converters.torch_trt import custom
from opblame.verifier.execution import targets
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.sweep import SUITES, SweepOptions, SweepReport, merge, parts_of
from opblame.verifier.stages.stage import Progress
from opblame.verifier.sweep.cases import Label
from opblame.verifier.sweep.journal import Journal
from opblame.verifier.sweep.node_suite import node_ops
from opblame.verifier.sweep.part_runner import PartRunner
from opblame.verifier.sweep.probes import probes

MOST_RUNNERS = 4
"""Each holds PyTorch and every runtime, in over a gigabyte."""


def run_part(
    options: SweepOptions,
    part: int,
    *,
    repro: Path | None = None,
    progress: Progress | None = None,
    verbose: bool = False,
) -> SweepReport:
    """Raises InputError for a target that this machine lacks."""
    targets.check(options.targets)
    with PartRunner(options, repro, verbose) as runner:
        return runner.run(part, partial(_Meter([part], progress).advance, part))


def run_sweep(
    options: SweepOptions, *, repro: Path | None = None, progress: Progress | None = None, verbose: bool = False
) -> SweepReport:
    """Raises InputError."""
    started = time.monotonic()
    targets.check(options.targets)
    parts = _parts(options)
    meter = _Meter(parts, progress)
    meter.say("Starting the targets")
    stopped = threading.Event()
    # The runners close first, which ends their children and so the threads' work.
    with ThreadPoolExecutor(MOST_RUNNERS) as threads, ExitStack() as stack:
        runners = [stack.enter_context(PartRunner(options, repro, verbose))]
        journal = Journal(_circumstances(runners[0], "aten" in parts_of(options).values()), repro)
        reports = {part: report for part in parts if (report := journal.read(part))}
        if reports:
            meter.say(f"Going on with an interrupted sweep: {len(reports)} of {len(parts)} parts are done")
            meter.shares |= dict.fromkeys(reports, 1)
        pending = deque(part for part in parts if part not in reports)
        count = 1 if _uses_gpu(options) else min(os.cpu_count() or 1, MOST_RUNNERS, len(pending))
        runners += [stack.enter_context(PartRunner(options, repro, verbose)) for _ in range(count - 1)]
        stack.callback(stopped.set)

        def advance(part: int, label: Label, share: float) -> None:
            if stopped.is_set():
                raise InterruptedError
            meter.advance(part, label, share)

        def work(runner: PartRunner) -> None:
            while (part := _take(pending)) is not None:
                reports[part] = runner.run(part, partial(advance, part))
                if not stopped.is_set():
                    journal.write(part, reports[part])

        for finished in as_completed(threads.submit(work, runner) for runner in runners):
            finished.result()
    journal.discard()
    return merge(reports[part] for part in parts).model_copy(update={"seconds": round(time.monotonic() - started, 2)})


def _take(pending: deque[int]) -> int | None:
    try:
        return pending.popleft()
    except IndexError:
        return None


def _parts(options: SweepOptions) -> list[int]:
    """Raises InputError where a filter leaves nothing, since that must not look like a pass."""
    suites = options.suites or SUITES
    takes_onnx = any(declared(name).takes == "onnx" for name in options.targets)
    known = {op for suite in suites for op in (node_ops() if suite == "node" else (p.op for p in probes(suite)))}
    spelt = {op.lower(): op for op in known}
    for op in options.ops:
        if op.lower() not in spelt:
            close = get_close_matches(op.lower(), spelt, n=1) or get_close_matches(f"aten.{op}", spelt, n=1)
            hint = f"Did you mean {spelt[close[0]]}?" if close else "Write it like Gather or aten.gather."
            raise InputError(f"No case of {'these suites' if options.suites else 'a sweep'} has the op {op}. {hint}")
    parts = [part for part, suite in parts_of(options).items() if takes_onnx or suite == "aten"]
    if not parts:
        raise InputError(f"{options.targets[0]} takes only the aten probes, and the filter leaves none of them.")
    return parts


def _circumstances(runner: PartRunner, with_torch: bool) -> object:
    torch = runner.space.start(lambda: runner.torch if with_torch else "")
    entries = [entry.model_dump() for entry in runner.entries.values()]
    exporter = child if isinstance(child := torch.result(), str) else child.versions
    settings = {**targets.runtime_settings(Options()), "converters": custom.converters()}
    loaded = filter(Path.exists, [*map(Path, settings["plugins"]), *custom.files(), *specs.programs()])
    contents = [hashlib.sha256(path.read_bytes()).hexdigest() for path in loaded]
    return [runner.options.model_dump(), entries, runner.environment, exporter, settings, contents]


def _uses_gpu(options: SweepOptions) -> bool:
    return any(specs.locate(name)[0].gpu for name in options.targets)


class _Meter:
    """Speaks at most once for each percent, so that a log stays short."""

    def __init__(self, parts: list[int], progress: Progress | None) -> None:
        self.shares = dict.fromkeys(parts, 0.0)
        self.say = progress or (lambda _: None)
        self._percent = -1
        self._lock = threading.Lock()

    def advance(self, part: int, label: Label, share: float) -> None:
        with self._lock:
            self.shares[part] = share
            if (percent := int(100 * sum(self.shares.values()) / len(self.shares))) > self._percent:
                self._percent = percent
                self.say(f"Swept {percent}%: {label.op} in the {label.suite} suite")
