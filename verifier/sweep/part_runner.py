"""Runs one part of a sweep after another, on one set of child processes."""

import os
import platform
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path

from opblame import __version__
from opblame.converters.backend import UnavailableError
from opblame.converters.process.parent import Child
from opblame.converters.sharing import Shared
from opblame.converters.specs import SPECS, declared
from opblame.verifier.execution import targets
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.judging.references import REFERENCES
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.report import ONNX
from opblame.verifier.schema.sweep import Suite, SweepOptions, SweepReport, SweptTarget, part_of, suite_of
from opblame.verifier.sweep.aten_trial import HOST, AtenTrial
from opblame.verifier.sweep.cases import Label, OnnxCase
from opblame.verifier.sweep.node_suite import node_cases, node_ops
from opblame.verifier.sweep.onnx_probes import onnx_case
from opblame.verifier.sweep.onnx_trial import try_case
from opblame.verifier.sweep.probes import Probe, probes
from opblame.verifier.sweep.tally import Judgement, Tally


class PartRunner(ExitStack, Shared):
    def __init__(self, options: SweepOptions, repro: Path | None, verbose: bool) -> None:
        super().__init__()
        self.options, self.repro = options, repro
        self.space = self.enter_context(Workspace(targets.runtime_settings(Options()), verbose))

    @cached_property
    def entries(self) -> dict[str, SweptTarget]:
        states = [self.space.start(partial(targets.state_of, self.space, name)) for name in self.options.targets]
        return {
            state.name: SweptTarget(
                name=state.name,
                version=self.space.version_of(state.name),
                versions=state.versions,
                not_checked=[f"every case: {state.problem}"] if state.problem else [],
                notes=[note] if (note := declared(state.name).note) else [],
            )
            for state in (each.result() for each in states)
        }

    @cached_property
    def environment(self) -> dict[str, str]:
        children = [self.space.runtime(name).child for name in REFERENCES if SPECS[name].installed]
        started = [self.space.start(child.describe) for child in children]
        versions = {name: version for each in started for name, version in each.result().items()}
        machine = {"machine": f"{platform.system()} {platform.machine()}", "cpus": str(os.cpu_count())}
        return {"opblame": __version__, "python": platform.python_version()} | versions | machine

    @cached_property
    def torch(self) -> Child | str:
        """The child that makes the aten probes, or why there is none."""
        needs = "they need PyTorch and onnxscript"
        try:
            toolchain = targets.toolchain_with(["torch"], "", needs, "torch onnxscript")
            child = self.space.child(HOST, "probes", confined=False, toolchain=toolchain)
            child.describe()
        except InputError as error:
            return str(error)
        except UnavailableError as error:
            return f"{needs}: {error}"
        return child

    def run(self, part: int, advance: Callable[[Label, float], None]) -> SweepReport:
        """`advance` is told of each case that is finished, and of the share of the part that is."""
        started, suite, done = time.monotonic(), suite_of(part), 0
        asked = [name for name in self.options.targets if suite == "aten" or declared(name).takes == "onnx"]
        able = [name for name in asked if not self.entries[name].not_checked]

        def wanted(op: str) -> bool:
            return bool(able) and part_of(suite, op) == part and self.options.wants(op)

        def count(label: Label) -> None:
            nonlocal done
            done += 1
            advance(label, done / (len(cases) + len(batched)))

        cases = _onnx_cases(suite, wanted)
        batched = [probe for probe in probes(suite) if wanted(probe.op)] if suite == "aten" else []
        tally = Tally(self.repro, count, {name: entry.model_copy(deep=True) for name, entry in self.entries.items()})
        for case in cases:
            try_case(self.space, case, able, tally)
            count(case.label)
        if batched:
            self._try_aten(batched, able, tally)
        return tally.document(part, self.environment if tally.rows else {}, time.monotonic() - started)

    def _try_aten(self, batched: list[Probe], able: list[str], tally: Tally) -> None:
        if isinstance(child := self.torch, str):
            for target in able:
                tally.targets[target].not_checked.append(f"the aten probes: {child}")
                for probe in batched:
                    tally.add(probe.label, target, Judgement("not_checked", "PyTorch is not at hand"))
            return
        if any(declared(name).takes == "onnx" for name in able):
            tally.targets[ONNX] = SweptTarget(
                name=ONNX, version=child.versions["torch"], versions=child.labelled_versions()
            )
        AtenTrial(self.space, child, tally).run(batched, able)


def _onnx_cases(suite: Suite, wanted: Callable[[str], bool]) -> list[OnnxCase]:
    if suite == "node" and any(map(wanted, node_ops())):
        return [case for case in node_cases() if wanted(case.label.op)]
    if suite == "onnx":
        return [case for probe in probes(suite) if wanted(probe.op) and (case := onnx_case(probe))]
    return []
