"""Compares only the outputs, on every target, so that a run which is stopped early still has something to tell.

It settles no obligation, and what it sees is reported only if the check of each op does not get there.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from opblame.converters.process.runtime import Failure, Outcome
from opblame.converters.process.tensors import Tensor
from opblame.verifier.execution.runner import outputs_of
from opblame.verifier.graph import ops
from opblame.verifier.graph.structure import with_inner
from opblame.verifier.inputs import Sample
from opblame.verifier.judging.detectors import Pairs
from opblame.verifier.numerics.compare import largest_error, relative_noise
from opblame.verifier.results.findings import Finding
from opblame.verifier.schema.report import ONNX, Stage
from opblame.verifier.stages import screening, wholes
from opblame.verifier.stages.target_runs import SERIAL_BYTES
from opblame.verifier.stages.verification import TF32_NOISE, Verification


@dataclass
class FirstLook:
    verification: Verification
    _seen: dict[str, dict[str, Finding | None]] = field(default_factory=dict)
    """By target and sample. None where the outputs were close."""

    def run(self, samples: Iterable[Sample]) -> None:
        """Its builds are kept for the check of each op."""
        space = self.verification.space
        reuses, space.reuse_builds = space.reuse_builds, True
        for sample in samples:
            self._run(sample)
        space.reuse_builds = reuses

    def note(self, sample: Sample, measured: Mapping[str, Pairs]) -> None:
        """Each target is held to the graph that it was given."""
        graphs = {stage.results.name for stage in self.verification.runtimes} if ONNX in measured else set()
        for target, pairs in measured.items():
            if target in graphs:
                pairs = {
                    name: (measured[ONNX][name][1], got) for name, (_, got) in pairs.items() if name in measured[ONNX]
                }
            pairs = {name: pair for name, pair in pairs.items() if name not in self.verification.measuring.random}
            seen = self._seen.setdefault(target, {})
            if pairs and not any(seen.values()) and not self._quantises:
                seen[sample.name] = self._difference(target, pairs)

    def conclude(self, checked: Iterable[str]) -> None:
        """Once the run was stopped. `checked` are the samples on which each op was."""
        builder, done = self.verification.builder, set(checked)
        for target, seen in self._seen.items():
            stages = builder.stages_of(target)
            left = {sample: finding for sample, finding in seen.items() if sample not in done}
            is_known = any(each.severity == "error" or each.is_unconfirmed for s in stages for each in s.findings)
            if not (left and stages) or is_known:
                continue
            if found := [replace(finding, sample=sample) for sample, finding in left.items() if finding]:
                stages[-1].findings.append(found[0].unconfirmed())
            else:
                stages[-1].notes.append(f"Its outputs are close to the reference's, on {len(seen)} of the samples.")

    def _run(self, sample: Sample) -> None:
        verification = self.verification
        space, measuring, tracker = verification.space, verification.measuring, verification.tracker
        tracker.enter("reference", text=f"Running the reference whole, with {sample.name}")
        feeds = space.store(sample.arrays)
        if isinstance(source := screening.reference_outputs(verification.conversions, feeds), str) or not source:
            return
        deployment = verification.conversions.deployment
        has_room = not deployment or deployment.graph.weight_bytes < SERIAL_BYTES
        runs = {target: partial(whole, feeds) for target, whole in wholes.of_graphs(verification)}
        started = {target: space.start(run) for target, run in runs.items() if has_room}
        programs = {target: partial(whole, feeds) for target, whole in wholes.of_programs(verification, source)}
        measured = {}
        for target, run in (runs | programs).items():
            tracker.enter("outputs", target)
            outcome: Outcome = started[target].result() if target in started else run()
            if isinstance(outcome, Failure):
                self._seen.setdefault(target, {})[sample.name] = Finding.of("convert", (), outcome, target)
            measured[target] = (measuring.direct if target in programs else measuring.across)(
                source, outputs_of(outcome)
            )
            self.note(sample, measured)

    def _difference(self, target: str, pairs: Pairs) -> Finding | None:
        verification = self.verification
        conversions, labels = verification.conversions, verification.measuring.labels
        types = {
            dtype for graph in (conversions.model, *(s.derived for s in conversions.steps)) for dtype in graph.dtypes
        }
        has_tf32 = verification.options.precision == "tf32" or any(
            stage.has_tf32 for stage in verification.runtimes if stage.results.name == target
        )
        stage: Stage = conversions.steps[-1].stage if target == ONNX else "execute"
        for name, (want, got) in pairs.items():
            lead = f"The output {labels.get(name, name)}"
            if want.structure != got.structure:
                return Finding(stage, "shape", (), f"{lead} is {got.describe()}, not {want.describe()}")
            if not (screening.is_close(want, got, {*types, want.dtype}) or (has_tf32 and _is_near(want, got))):
                return Finding(stage, "values", (), f"{lead} is off by up to {largest_error(want, got):.3g}")
        return None

    @cached_property
    def _quantises(self) -> bool:
        """Then every output differs visibly, and only the check of each op can tell how much is right."""
        conversions = self.verification.conversions
        graphs = [conversions.model, *(step.derived for step in conversions.steps)]
        return any(node.op in ops.QUANTISING for graph in graphs for node in with_inner(graph.nodes))


def _is_near(want: Tensor, got: Tensor) -> bool:
    return relative_noise(want, got) <= TF32_NOISE
