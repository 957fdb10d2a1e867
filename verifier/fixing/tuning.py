"""Gives the search for a precision its samples, and keeps some from it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

from opblame.verifier.fixing import files, precision
from opblame.verifier.fixing.candidates import Candidate, Candidates
from opblame.verifier.fixing.rounds import Round
from opblame.verifier.fixing.task import Task
from opblame.verifier.inputs import Sample
from opblame.verifier.inputs.given import Given, stream_inputs
from opblame.verifier.schema.options import Options
from opblame.verifier.sources.conversion import Conversion
from opblame.verifier.sources.conversions import Conversions
from opblame.verifier.stages.paces import Paces
from opblame.verifier.stages.sampling import choose_samples
from opblame.verifier.stages.stepping import Stepping

MOST_TUNING = 342
"""Samples, of which the search for a precision gets 256."""
HELD_BACK = 4
"""Of a lossy model's samples, one in so many is kept from the search."""


@dataclass
class Tuning:
    candidates: Candidates
    options: Options
    inputs: Given
    sound_export: Callable[[], Conversion | None]
    start: Candidate | None = None
    """What the search began with, once it has run."""
    held_back: list[Sample] = field(default_factory=list)

    def search(self, holds_back: bool = True) -> bool:
        """From the user's own quantised or half-precision file, if the candidate is one."""
        conversions, self.start = self.candidates.current.conversions, self.candidates.current
        assert conversions.deployment
        lossy = conversions.deployment.graph if self.start.is_lossy else None
        stepping = Stepping.of(conversions, self.options, bool(self.inputs))
        given = (
            list(islice(stream_inputs(self.inputs, conversions.inputs, []), MOST_TUNING))
            if stepping.steps == 1 and not stepping.decoder and self.inputs
            else self.inputs
        )
        samples = self._chosen(conversions, given, self.options, stepping)
        del samples[MOST_TUNING:]
        if self.inputs and holds_back and len(samples) >= HELD_BACK:
            self.held_back = samples[HELD_BACK - 1 :: HELD_BACK]
            del samples[HELD_BACK - 1 :: HELD_BACK]
        feeds = [conversions.feeds(conversions.space.store(sample.arrays)) for sample in samples]
        source = self.candidates.reference if lossy else conversions.deployment.graph
        own = [each[source] for each in feeds]
        if not source.is_onnx:
            if not (made := self.sound_export()):
                return False
            source, own = made.derived, [{name: each[twin] for name, twin in made.inputs.items()} for each in own]
        theirs = [each[lossy] for each in feeds] if lossy else []
        repair = precision.search(
            Task(
                conversions.space,
                self.options,
                self.candidates.chosen,
                source,
                lossy,
                own,
                theirs,
                self.candidates.progress,
                not self.inputs,
            )
        )
        if repair:
            files.keep_metadata(repair.model, self.candidates.draft())
        return bool(repair and self.candidates.adopt(repair.model, repair.changes))

    def generated(self, seed: int) -> list[Sample]:
        """With no probes, whose extremes a lower precision is not meant for."""
        conversions, options = self.candidates.current.conversions, self.options.model_copy(update={"seed": seed})
        stepping = Stepping.of(conversions, options, False)
        if stepping.steps > 1:
            return []
        return self._chosen(conversions, (), options, stepping)

    def _chosen(self, conversions: Conversions, given: Given, options: Options, stepping: Stepping) -> list[Sample]:
        module, paces = self.candidates.module, Paces(conversions, [])
        return choose_samples(conversions, given, options, stepping, [], module, [], conversions.inputs, paces)[0]

    def search_again(self, round: Round) -> bool:
        """Once for a user's lossy file, and once more if with the samples that were held back it misses a bound."""
        if not self.start:
            return self.search()
        if not (self.held_back and any(finding.requirement for _, finding in round.errors)):
            return False
        self.candidates.current, self.held_back = self.start, []
        return self.search(holds_back=False)
