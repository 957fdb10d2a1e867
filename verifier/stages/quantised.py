"""A quantised graph against its source. Noise that an op's scales explain is an error only if the outputs suffer."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from opblame.converters.process.runtime import Failure, Run
from opblame.converters.process.tensors import Tensor
from opblame.verifier.blame import ratings
from opblame.verifier.blame.culprits import principals
from opblame.verifier.blame.dithering import beyond_scales
from opblame.verifier.blame.subject import Comparison, Symptom
from opblame.verifier.blame.weight_codes import wrong_codes
from opblame.verifier.graph.structure import Node, Piece
from opblame.verifier.judging.detectors import Detector
from opblame.verifier.numerics import fidelity
from opblame.verifier.numerics.compare import Difference
from opblame.verifier.numerics.fidelity import NOISY_DB, RUINED_DB, Grade, Rating
from opblame.verifier.results.findings import Finding, Variant
from opblame.verifier.results.target_results import SampleResults
from opblame.verifier.schema.reasons import Caveat
from opblame.verifier.stages.pair_subject import PairSubject

SELECTING = ("NonMaxSuppression", "TopK")
"""Their lists change with the noise of the ops before them."""
CHECKS = (ratings.before_quantiser, ratings.wrong_gain, wrong_codes, beyond_scales)
"""Each finds a wrong conversion, as against lost precision."""


class QuantisedSubject(PairSubject):
    """Nothing is rated on a probe: a quantiser is only meant for the range that it was calibrated on."""

    narrows = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._noise_db: dict[Node, float] = {}
        self._ruined: set[Node] = set()
        """The derived nodes whose own noise is half as large as their signal."""
        self._ratings: dict[str, Rating] = {}

    def compare(self, piece: Piece, run: Run) -> Comparison:
        comparison = super().compare(piece, run)
        if self.probe or not (comparison.difference.agrees and self.regions.is_quantised(piece)):
            return comparison
        if run is self.regions.outcomes.get(piece):
            checks = (check(self.regions, piece, run) for check in CHECKS)
            difference = next((each for each in checks if not each.agrees), Difference(0))
        else:
            rating = fidelity.worst(ratings.rate(self.regions, name, run.outputs) for name in piece.outputs)
            difference = Difference(math.inf if rating.grade is Grade.RUINED else 0, message=rating.loss)
        allowing_noise = replace(comparison.difference, allowed=None)
        return replace(comparison, difference=allowing_noise if difference.agrees else difference)

    def review(self, unit: Piece, run: Run, comparison: Comparison, guilty: Collection[Node]) -> Comparison:
        if self.probe or comparison.masks or not (comparison.difference.agrees and self.regions.is_quantised(unit)):
            return comparison
        if any(node.op in SELECTING for node in unit.nodes[-1:]):
            return comparison
        db = min(ratings.own_db(self.regions, name, run.outputs) for name in unit.outputs)
        nodes = principals(self.regions, unit, self.nodes(unit))
        self._noise_db |= {node: min(db, self._noise_db.get(node, db)) for node in nodes}
        is_tiny = self.conversion.typical and all(self.values[name].size < fidelity.FEW for name in unit.outputs)
        if db >= NOISY_DB or is_tiny:
            return comparison
        cause = ratings.clipping(self.regions, unit, run) or ratings.shared_scale(self.regions, unit, run)
        warning = self._noisy(unit, nodes, f"Quantising it leaves a signal to noise ratio of only {db} dB{cause}")
        if db < RUINED_DB:
            warning.harms = ("values", "nan")
            self._ruined.update(unit.nodes[-1:])
        return replace(comparison, warnings=[warning])

    def compare_outputs(
        self, piece: Piece, run: Run, expected: Mapping[str, Tensor], patient: bool
    ) -> dict[str, Difference]:
        if self.probe:
            return dict.fromkeys(piece.outputs, Difference(0))
        behind_ruin = self.graph.tainted(self._ruined)
        differences = {}
        pairs = {old: (self.values[new], run.outputs[new]) for new, old in self.outputs.items() if new in piece.outputs}
        listing = Detector(self.conversion.source).listing(pairs)
        listed = listing.rate() if listing else {}
        for name in piece.outputs:
            rating = listed.get(self.outputs[name]) or ratings.rate(self.regions, name, run.outputs)
            typical = self.conversion.typical.get(self.outputs[name])
            sides = self.values[name].array(), run.outputs[name].array()
            is_listed = self.outputs[name] in listed and rating.db > -fidelity.BEST_DB
            if typical and (is_listed or typical.excuses(rating, *sides)):
                rating = replace(rating, grade=min(rating.grade, typical.grade))
            self._ratings[name] = rating
            is_wrong = rating.grade is Grade.RUINED or (rating.grade is Grade.NOISY and name in behind_ruin)
            differences[name] = Difference(math.inf if is_wrong else 0, message=rating.loss)
        return differences

    def accuse(self, piece: Piece | None, symptom: Symptom, variant: Variant | None = None) -> Finding:
        if piece is None and self._ratings:
            return replace(self._on_worst_output(), caveat=None, topic=None)
        is_rated = piece and self.regions.is_quantised(piece) and self.regions.difference(piece).agrees
        if piece and is_rated and not isinstance(symptom, Failure):  # The op before the quantiser is wrong.
            return self.finding(piece, principals(self.regions, piece, self.nodes(piece)), symptom.difference)
        return super().accuse(piece, symptom, variant)

    def conclude(self, results: SampleResults) -> None:
        super().conclude(results)
        results.noise_db |= self._noise_db
        if self._ratings:
            results.remarks += [] if self.conversion.typical else [f"the worst {self._summary()}"]
            if self._ratings[self._worst_output].grade is Grade.NOISY and not results.errors:
                results.findings.append(self._on_worst_output())

    @property
    def _worst_output(self) -> str:
        return max(self._ratings, key=lambda name: fidelity.severity(self._ratings[name]))

    def _summary(self) -> str:
        rating = self._ratings[self._worst_output]
        return f"output {self.outputs[self._worst_output]} is {rating.grade.name.lower()}: {rating.loss}"

    def _on_worst_output(self) -> Finding:
        nodes = ratings.noisiest(self.regions, self._worst_output)
        message = f"The {self._summary()}. This op loses the most" if nodes else f"The {self._summary()}"
        return replace(self._noisy(self.whole_piece, nodes, message), derived=())

    def _noisy(self, piece: Piece, nodes: tuple[Node, ...], message: str) -> Finding:
        finding = self.finding(piece, nodes, Difference(math.inf, message=message))
        return replace(finding, stage="precision", caveat=Caveat.NOISY, topic=Caveat.NOISY)
