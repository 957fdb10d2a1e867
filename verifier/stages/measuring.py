"""Measures each target's outputs against the source model's, and holds them to what the user requires."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.judging.detectors import Detector, Pairs
from opblame.verifier.numerics import metrics
from opblame.verifier.numerics.fidelity import LARGE_SHARE, MANY_LABELS
from opblame.verifier.results.findings import Finding
from opblame.verifier.results.metrics import Tally
from opblame.verifier.results.report_builder import ReportBuilder
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.metrics import Metric, Requirement, parse_row_axis
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.reasons import Gap, Reason
from opblame.verifier.schema.report import ONNX, Measure, Stage
from opblame.verifier.sources.conversions import Conversions
from opblame.verifier.stages.interface import outputs_across
from opblame.verifier.stages.labels import output_labels
from opblame.verifier.stages.qualities import Qualities

SCORES = re.compile(r"logit|score|prob|class|pred", re.IGNORECASE)
FEATURES = re.compile(r"hidden|embed|pool|feat|present|box", re.IGNORECASE)
CLASSIFIERS = re.compile(r"softmax|gemm|linear|addmm", re.IGNORECASE)


@dataclass
class Measuring:
    conversions: Conversions
    options: Options
    tallies: dict[tuple[str, str, Metric], Tally] = field(default_factory=dict)
    unmeasured: dict[str, str] = field(default_factory=dict)
    """For a target, a sample on which it gave no outputs."""

    def __post_init__(self) -> None:
        """Raises InputError."""
        model, labels = self.conversions.model, output_labels(self.conversions)
        self.labels = {name: labels.get(name, name) for name in model.outputs}
        self.required = list(map(Requirement.parse, self.options.require))
        self.axes = dict(map(parse_row_axis, self.options.row_axis))
        for name in {*self.axes, *(each.output for each in self.required)} - {"", *self.labels.values()}:
            raise InputError(f"The model has no output named {name!r}. It gives {', '.join(self.labels.values())}.")
        self.random = model.tainted(node for node in model.nodes if node.may_draw and node.op != "Dropout")
        self._counts = Counter[str]()
        self.detector, self.qualities = Detector(model, self.labels), Qualities()
        self._is_quantised = any(step.quantised for step in self.conversions.steps)

    def across(self, source: Values, outputs: Values) -> Pairs:
        """`outputs` are those of a graph that was derived from the model, or of the model itself."""
        step = next((each for each in self.conversions.steps if each.stage != "precision"), None)
        if not step:
            return self.direct(source, outputs)
        expected = outputs_across(self.conversions.space, step, source, outputs)
        return {old: (expected[old], outputs[new]) for new, old in step.outputs.items() if old in expected}

    def direct(self, source: Values, outputs: Values) -> Pairs:
        return {name: (source[name], outputs[name]) for name in self.labels if name in source and name in outputs}

    def add(self, target: str, sample: str, pairs: Pairs) -> None:
        self._counts[target] += 1
        if not pairs.keys() >= self.labels.keys():
            self.unmeasured.setdefault(target, sample)
        elif self.axes:
            self._check_axes({self.labels[name]: len(pairs[name][0].shape) for name in self.labels})
        listing = self.detector.listing(pairs)
        if listing:
            self._tally(target, self.labels[listing.boxes], "matched").add(sample, np.array([listing.matching.share]))
        if self._is_quantised:
            self.qualities.add(target, sample, {n: pair for n, pair in pairs.items() if n not in self.random}, listing)
        for name, (want, got) in pairs.items():
            label = self.labels.get(name)
            if not (label and want.size) or want.dtype.kind == "c" or (name in self.random and not self.required):
                continue
            axis, sides = self.axes.get(label, self.axes.get("", -1)), (want.array(), got.array())
            is_listed = bool(listing and name in listing.rows)
            if listing and is_listed and len(listing.matching.ours):
                sides = listing.paired(name, keep_rows=len(want.shape) >= len(pairs[listing.boxes][0].shape))
            for metric, rows in metrics.by_row(*sides, axis, not is_listed and self._ranks(name, want)).items():
                share = listing.matching.share if listing and is_listed and metric == "exact" else 1
                self._tally(target, label, metric).add(sample, rows * share)

    def _tally(self, target: str, label: str, metric: Metric) -> Tally:
        return self.tallies.setdefault((target, label, metric), Tally(target, label, metric))

    def require_most_labels(self) -> None:
        """With no bound of the user's, three in four of many rows keep their class, or their match."""
        if not any(each.metric in ("top1", "top5") for each in self.required):
            ranked = (each for each in self.tallies.values() if each.metric == "top1" and each.rows >= MANY_LABELS)
            self.required += [Requirement(name, "top1", 1 - LARGE_SHARE) for name in sorted({t.output for t in ranked})]
        if not any(each.metric == "matched" for each in self.required):
            lists = {each.output for each in self.tallies.values() if each.metric == "matched"}
            self.required += [Requirement(name, "matched", 1 - LARGE_SHARE) for name in sorted(lists)]

    def rows(self) -> list[Measure]:
        return [tally.row() for tally in self.tallies.values()]

    def conclude(self, builder: ReportBuilder, costs: Callable[[str], str]) -> None:
        """`costs` names the ops that a conversion loses most in, for an output of the source."""
        names = {label: name for name, label in self.labels.items()}
        for target in list(self.qualities.of):
            is_known = any(stage.known(probe=False) for stage in builder.stages_of(target))
            if not is_known and (finding := self.qualities.worsened(target, self.labels)):
                builder.add_stage(target).findings.append(finding)
        is_first = not any(
            each.nodes
            for stage in builder.stages_of(ONNX)
            for each in stage.known(probe=False)
            if each.stage != "precision"
        )
        for target in builder.targets if self.required else ():
            if target == ONNX and (
                not self.conversions.steps or self._counts[ONNX] < max(self._counts.values(), default=0)
            ):
                continue
            results, missed = builder.add_stage(target), list(self._missed(target))
            results.obligations.obstacles += [Gap(Reason.NOT_EVALUATED, why) for why in self._unknown(target)]
            for requirement, tally in missed:
                lists_costs = is_first and tally.metric != "matched"
                message = _miss(requirement, tally) + (costs(names[tally.output]) if lists_costs else "")
                is_first = False
                finding = Finding(self._stage(target), "values", (), message, sample=tally.worst_sample)
                finding.requirement = f"{tally.output}:{tally.metric}"
                results.findings.append(finding)

    def _check_axes(self, ranks: dict[str, int]) -> None:
        for output, axis in self.axes.items():
            if not -(rank := ranks[output] if output else max(ranks.values())) <= axis < rank:
                raise InputError(f"--row-axis: {output or 'the largest output'} has {rank} axes, and no axis {axis}.")

    def _of(self, target: str, requirement: Requirement) -> list[Tally]:
        return [
            tally
            for (own, output, metric), tally in self.tallies.items()
            if (own, metric) == (target, requirement.metric) and requirement.output in ("", output)
        ]

    def _missed(self, target: str) -> Iterator[tuple[Requirement, Tally]]:
        for requirement in self.required:
            yield from (
                (requirement, each) for each in self._of(target, requirement) if not requirement.holds(each.mean)
            )

    def _unknown(self, target: str) -> Iterator[str]:
        for requirement in self.required:
            if target in self.unmeasured:
                yield f"{requirement}: not every output could be measured on {self.unmeasured[target]}"
            elif not self._of(target, requirement):
                yield f"{requirement}: no such output has that metric; name one, as in OUTPUT:{requirement.metric}"

    def _stage(self, target: str) -> Stage:
        steps = self.conversions.steps
        if target != ONNX:
            return "execute"
        return "precision" if any(step.rounded or step.quantised for step in steps) else steps[-1].stage

    def _ranks(self, name: str, tensor: Tensor) -> bool:
        """Whether its rows are scores of classes, as far as the user, its name or the op that makes it tell."""
        label, maker = self.labels[name], self.conversions.model.producer.get(name)
        if any(each.output == label and each.metric in ("top1", "top5") for each in self.required):
            return True
        if FEATURES.search(label):
            return False
        is_likely = len(tensor.shape) == 2 and maker and CLASSIFIERS.search(maker.op)
        is_only = len(self.labels) == 1 and any(each.metric in ("top1", "top5") for each in self.required)
        return bool(SCORES.search(label) or is_likely or is_only)


def _miss(requirement: Requirement, tally: Tally) -> str:
    mean = f"a mean {tally.metric} of {tally.mean:.6g} over {tally.rows} rows"
    return f"{tally.output} has {mean}, which misses {requirement}"
