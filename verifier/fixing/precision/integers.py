"""Makes a quantised graph hold its metrics, with the least work in floats, in a form that the targets accept."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from opblame.converters.ort_quantiser import Style
from opblame.converters.process.runtime import Failure
from opblame.converters.specs import declared
from opblame.verifier.blame.culprits import principals
from opblame.verifier.blame.regions import Regions
from opblame.verifier.execution.deployment import Deployment
from opblame.verifier.execution.runner import Runner
from opblame.verifier.fixing.precision import choosing
from opblame.verifier.fixing.precision.changes import change, kept_in_float32
from opblame.verifier.fixing.precision.hybrids import can_return, hybrid, regions_of
from opblame.verifier.fixing.precision.scoring import Score, Scorer
from opblame.verifier.fixing.precision.sizes import Sizes
from opblame.verifier.fixing.task import Repair, Task
from opblame.verifier.graph import ops
from opblame.verifier.graph.structure import Node, Piece, in_order
from opblame.verifier.judging.references import REFERENCES
from opblame.verifier.numerics.fidelity import Grade
from opblame.verifier.rewrites.quantising import (
    CALIBRATION_SAMPLES,
    SYMMETRIC,
    Quantise,
    QuantiserError,
    products,
    unsigned,
)
from opblame.verifier.rewrites.whole_models import whole_model
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.fix import Change
from opblame.verifier.schema.metrics import Requirement
from opblame.verifier.sources.conversion import Conversion, pair_converted
from opblame.verifier.sources.kept import asked_for
from opblame.verifier.stages.runtime_subject import without_builder

KEPT_SHARE = 0.85
"""With nothing required: of the classes, or detections."""
COSINE_LOSS = 0.002
"""What a sound file may lose by being brought into another form."""
SAME_NOISE = 0.9
ENOUGH_TO_CALIBRATE = 6
"""What the search sees of eight samples. On fewer, ranges are only found anew where there is no other way."""


@dataclass(frozen=True)
class Start:
    """A quantised graph from which to return regions to floats."""

    conversion: Conversion
    score: Score
    changes: tuple[Change, ...] = ()
    is_theirs: bool = False
    """It takes the inputs of the user's file, and not the source's."""


@dataclass
class Quantising:
    task: Task

    def __post_init__(self) -> None:
        task = self.task
        deployed = (name for name in task.targets if declared(name).optimiser)
        self.scorer = Scorer(task, next(deployed, REFERENCES[0]))
        self.asked = set(asked_for(task.source, {}, task.options.keep_fp32))
        self.required = self.scorer.required
        self.worst_grade = Grade.NOISY if self.required else Grade.SOUND

    def repair(self) -> Repair | None:
        tried = []
        for start in map(self._unsaturated, self._starts()):
            if self._is_good(start.score):
                return Repair(whole_model(start.conversion.derived), list(start.changes)) if start.changes else None
            tried.append(start)
        return self._with_floats(min(tried, key=lambda each: each.score.noise)) if tried else None

    def _starts(self) -> Iterator[Start]:
        task, source = self.task, self.task.source
        if not task.candidate:
            yield self._quantised(products(source), SYMMETRIC, "quantised to int8")
            return
        conversion = pair_converted(source, task.candidate, "The converted file", {})
        own = Start(conversion, self.scorer.score(task.candidate, conversion.outputs), is_theirs=True)
        is_refused = any(map(self._refuses, task.targets))
        if not is_refused:
            yield own
        elif not self.required and own.score.grade < Grade.RUINED:
            cosines = [(output, mean) for (output, metric), mean in own.score.means.items() if metric == "cosine"]
            self.required = [Requirement(output, "cosine", mean - COSINE_LOSS) for output, mean in cosines]
            self.required += own.score.shares(KEPT_SHARE)
            self.worst_grade = Grade.NOISY
        regions = regions_of(task.space, conversion, task.feeds[0])
        nodes = [n for piece in filter(regions.is_quantised, regions.pieces) for n in regions.source_nodes(piece)]
        style = SYMMETRIC if is_refused else _style_of(regions)
        if style and style["form"] == "symmetric":
            nodes = [node for node in products(source) if node in set(nodes)]
        if is_refused and task.is_generated:
            raise InputError("A target refuses the file's form of quantisation. To calibrate another, give --inputs.")
        if is_refused:
            yield self._quantised(nodes, SYMMETRIC, "quantised again, as symmetric QDQ with the bias in floats")
        elif style and (
            style["form"] == "dynamic" or (len(task.feeds) >= ENOUGH_TO_CALIBRATE and not task.is_generated)
        ):
            ranges = "" if style["form"] == "dynamic" else " and ranges from your samples"
            with suppress(InputError):
                yield self._quantised(nodes, style, f"quantised again, with a scale for each channel{ranges}")

    def _unsaturated(self, start: Start) -> Start:
        """With uint8 weights, if the target then gives other results, which can only be for the better."""
        task, old = self.task, start.conversion
        if not all(declared(name).optimiser for name in task.targets) or not (
            graph := unsigned(task.space, old.derived)
        ):
            return start
        score = self.scorer.score(graph, old.outputs if start.is_theirs else None)
        if score.noise > start.score.noise * SAME_NOISE:
            return start
        made = change("unsigned_weights", "stored the weights as uint8, whose products do not saturate", [], exact=True)
        return Start(replace(old, derived=graph, origins={}), score, (*start.changes, made), start.is_theirs)

    def _refuses(self, target: str) -> bool:
        """For the form of its quantisation."""
        task, spec = self.task, declared(target)
        if spec.takes != "onnx" or not task.candidate:
            return False
        runtime = task.space.runtime(target)
        runner = Runner(
            task.space, task.space.runtime(runtime.sibling(spec.twin)) if spec.twin else runtime, task.candidate
        )
        outcome = without_builder(runner).run_untouched(task.candidate_feeds[0])
        named = (
            n
            for n in task.candidate.nodes
            if isinstance(outcome, Failure) and (n.key in outcome.nodes or not outcome.nodes)
        )
        return any(node.op in ops.QUANTISING for node in named)

    def _quantised(self, nodes: Collection[Node], style: Style, summary: str) -> Start:
        """Raises InputError."""
        task, chosen = self.task, in_order(set(nodes) - self.asked)
        if not chosen:
            raise InputError("The model has no float32 convolution or matrix product to quantise, outside bodies.")
        task.progress("Calibrating and quantising")
        try:
            made = Quantise(chosen, task.feeds[:CALIBRATION_SAMPLES], style).apply(task.space, Deployment(task.source))
        except QuantiserError as error:
            raise InputError(f"ONNX Runtime's quantiser failed: {error}") from None
        conversion = pair_converted(task.source, made.graph, "The quantised graph", {})
        conversion = Conversion.of_lowering(made, tf32=False) if style["form"] == "symmetric" else conversion
        return Start(conversion, self.scorer.score(made.graph), (change("quantise", summary, []),))

    def _with_floats(self, start: Start) -> Repair | None:
        task = self.task
        regions, sizes = (
            regions_of(task.space, start.conversion, task.feeds[0]),
            Sizes.of(task.space, task.source, task.feeds[:1]),
        )
        pieces = [piece for piece in regions.pieces if can_return(regions, piece)]

        def score(in_floats: Collection[Piece], few: bool = False) -> Score:
            return self.scorer.score(
                hybrid(regions, set(in_floats)), start.conversion.outputs if start.is_theirs else None, few
            )

        noise = {}
        for number, piece in enumerate(pieces, 1):
            task.progress(f"Trying op {number} of {len(pieces)} alone in integers")
            noise[piece] = score(set(pieces) - {piece}, few=True).noise
        cost = {piece: sum(map(sizes.work, regions.source_nodes(piece))) for piece in pieces}
        task.progress("Choosing the ops to return to floats")
        if not (chosen := choosing.cheapest(noise, cost, lambda some: self._is_good(score(some)))):
            return None
        result = hybrid(regions, set(chosen))
        nodes = in_order(node for piece in chosen for node in principals(regions, piece, regions.source_nodes(piece)))
        still = {node for piece in pieces if piece not in chosen for node in regions.source_nodes(piece)}
        share = sizes.share_outside([node for node in task.source.live if node not in still])
        kept = kept_in_float32(task.source, nodes, result)
        kept[0].summary += f", which leaves {share:.1%} of the multiply-adds in integers"
        return Repair(whole_model(result), [*start.changes, *kept])

    def _is_good(self, score: Score) -> bool:
        return score.grade <= self.worst_grade and score.meets(self.required or score.shares(KEPT_SHARE))


def _style_of(regions: Regions) -> Style | None:
    """None for what the quantiser does not write, such as int4 and float8."""
    graph = regions.conversion.derived
    kinds = {node.op for node in graph.nodes}
    makers = [node for node in graph.nodes if node.op in ("QuantizeLinear", "DynamicQuantizeLinear")]
    types = {str(graph.dtype(node.outputs[0])) for node in makers}
    weights = {str(graph.dtype(name)) for name, weight in graph.weights.items() if len(weight.dims) > 1}
    if not (types and types <= {"int8", "uint8"}) or "MatMulNBits" in kinds:
        return None
    if regions.matcher.quantisers_lead and types == {"int8"}:
        return SYMMETRIC
    return {
        "form": "dynamic"
        if "DynamicQuantizeLinear" in kinds
        else "QOperator"
        if kinds & ops.REQUANTISING.keys()
        else "QDQ",
        "activations": "QUInt8" if "uint8" in types else "QInt8",
        "weights": "QInt8" if "int8" in weights else "QUInt8",
    }
