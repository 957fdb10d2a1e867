"""Measures a candidate against the source on the samples, and says whether it is good enough."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from opblame.converters.process.tensors import Values
from opblame.verifier.execution.runner import Runner, outputs_of
from opblame.verifier.fixing.task import Task
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Graph
from opblame.verifier.judging.detectors import Pairs
from opblame.verifier.judging.references import REFERENCES
from opblame.verifier.numerics.compare import has_overflowed, relative_noise
from opblame.verifier.numerics.fidelity import MANY_LABELS, Grade, rate_values
from opblame.verifier.schema.metrics import SHARES, Metric, Requirement
from opblame.verifier.schema.report import ONNX
from opblame.verifier.sources.conversions import Conversions
from opblame.verifier.stages.measuring import Measuring

MOST_SAMPLES, RANKING_SAMPLES = 128, 4
SPARE = 0.9
"""Of the error that a bound allows, what the search may use. The rest is for inputs that it has not seen."""
RUINED = 100.0
"""The noise of an output that is missing, or has another shape or a new NaN."""


@dataclass(frozen=True)
class Score:
    means: Mapping[tuple[str, Metric], float]
    """By output and metric."""
    rows: Mapping[tuple[str, Metric], int]
    grade: Grade
    """The worst that a quarter of the samples get in any output."""
    noises: Sequence[float]
    """For each sample, the energy of the noise over the signal's, in its worst output."""

    @property
    def noise(self) -> float:
        return sum(self.noises) / len(self.noises)

    @property
    def worst_db(self) -> float:
        return -10 * math.log10(max(*self.noises, 1e-15))

    def meets(self, requirements: Sequence[Requirement]) -> bool:
        return all(
            each.holds(mean)
            for each in requirements
            for (output, metric), mean in self.means.items()
            if metric == each.metric and each.output in ("", output)
        )

    def shares(self, bound: float) -> list[Requirement]:
        """That bound on each share of labels or detections that enough rows stand behind."""
        counted = (key for key, rows in self.rows.items() if rows >= MANY_LABELS or key[1] == "matched")
        return [Requirement(output, metric, bound) for output, metric in counted if metric in ("top1", "matched")]


@dataclass
class Scorer:
    task: Task
    runtime: str = REFERENCES[0]
    _expected: list[Values] = field(default_factory=list)

    def __post_init__(self) -> None:
        task = self.task
        task.space.reuse_builds = True
        self._expected = [self._run(task.source, feeds, REFERENCES[0]) for feeds in task.feeds[:MOST_SAMPLES]]
        known = ("", *task.source.outputs)
        asked = [
            each if each.output in known else replace(each, output="")
            for each in map(Requirement.parse, task.options.require)
        ]
        self.required = list(map(with_margin, asked))
        axes = [each for each in task.options.row_axis if each.rpartition("=")[0].strip() in known]
        self._options = task.options.model_copy(update={"require": list(map(str, asked)), "row_axis": axes})

    def score(self, graph: Graph, names: Mapping[str, str] | None = None, few: bool = False) -> Score:
        """`names` are the source's for the outputs of a graph that takes the inputs of the user's converted file."""
        task = self.task
        measuring = Measuring(Conversions(task.space, task.source), self._options)
        samples = list(zip(self._expected, task.candidate_feeds if names else task.feeds, strict=False))
        noises = []
        for expected, feeds in samples[:: math.ceil(len(samples) / RANKING_SAMPLES) if few else 1]:
            got = {(names or {}).get(name, name): each for name, each in self._run(graph, feeds, self.runtime).items()}
            wanted = [
                name for name in expected if name not in measuring.random and (not names or name in names.values())
            ]
            pairs = {name: (expected[name], got[name]) for name in wanted if name in got}
            noises.append(_noise(measuring, pairs) if len(pairs) == len(wanted) else RUINED)
            if not few:
                measuring.add(ONNX, "", pairs)
                measuring.qualities.add(ONNX, "", pairs, measuring.detector.listing(pairs))
        tallies = {key[1:]: tally for key, tally in measuring.tallies.items()}
        grades = [each.typical().grade for each in measuring.qualities.of[ONNX].values()]
        return Score(
            {key: tally.mean for key, tally in tallies.items()},
            {key: tally.rows for key, tally in tallies.items()},
            Grade.RUINED if RUINED in noises else max(grades, default=Grade.SOUND),
            noises,
        )

    def _run(self, graph: Graph, feeds: Values, runtime: str) -> Values:
        """The graph's own axes stay dynamic, so that one build serves all samples."""
        space = self.task.space
        return outputs_of(Runner(space, space.runtime(runtime), graph, wide=True, dynamic=True).run_untouched(feeds))


def with_margin(requirement: Requirement) -> Requirement:
    bound, metric = requirement.bound, requirement.metric
    if metric == "snr_db":
        return replace(requirement, bound=bound - 10 * math.log10(SPARE))
    spare = SPARE if metric == "cosine" else SPARE**4  # Counts and extremes differ more from one set to the next.
    return replace(requirement, bound=1 - (1 - bound) * spare if metric in SHARES else bound * spare)


def _noise(measuring: Measuring, pairs: Pairs) -> float:
    noises = [0.0]
    if listing := measuring.detector.listing(pairs):
        noises.append((1 - listing.matching.share) ** 2)
        amounts = (name for name, (want, _) in listing.rows.items() if floats.is_float(want.dtype))
        noises += [10 ** (-rate_values(*listing.paired(name, False)).db / 10) for name in amounts]
    for name, (want, got) in pairs.items():
        if not (listing and name in listing.rows):
            noise = relative_noise(want, got) if want.structure == got.structure else math.inf
            is_spoilt = floats.is_float(got.dtype) and has_overflowed(got) and not has_overflowed(want)
            noises.append(noise**2 if noise < math.inf and not is_spoilt else RUINED)
    return min(max(noises), RUINED)
