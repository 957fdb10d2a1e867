"""Runs a model for several steps. Each step's inputs come from the reference's outputs, so no fault spoils the next."""

from dataclasses import dataclass, field, replace

from opblame.converters.process.tensors import Values
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Axis
from opblame.verifier.inputs import Sample
from opblame.verifier.inputs.decoders import Arrays, Decoder, Names
from opblame.verifier.inputs.feedback import Feedback, MisfitError, find_feedback
from opblame.verifier.numerics.compare import is_all_nan
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.reasons import Gap, Reason
from opblame.verifier.sources.conversions import Conversions
from opblame.verifier.stages import screening
from opblame.verifier.stages.labels import output_labels

USUAL_STEPS = 3
"""The second is the first to have a cache, and the third the first whose cache was made from one."""


@dataclass
class Stepping:
    conversions: Conversions
    options: Options
    feedback: Feedback | None
    steps: int
    obstacles: list[Gap] = field(default_factory=list)
    """The steps that were asked for and could not be made."""
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, conversions: Conversions, options: Options, has_inputs: bool) -> "Stepping":
        """Raises InputError."""
        model, names = conversions.model, _names(conversions)
        float_outputs = {name for name in model.outputs if not (dtype := model.dtype(name)) or floats.is_float(dtype)}
        feedback = find_feedback(conversions.inputs, names, options.feed, float_outputs)
        if not feedback and (options.steps or 1) > 1:
            raise InputError(
                f"--steps {options.steps}: the model is not named like a decoder, so say which output feeds which "
                f"input, with --feed OUTPUT=INPUT. It gives {', '.join(names.outputs)} "
                f"and takes {', '.join(names.inputs)}."
            )
        if feedback and (decoder := feedback.decoder):
            dims = next((each.dims for each in model.inputs if each.name == decoder.new), None)
            feedback = replace(feedback, decoder=replace(decoder, takes_one=bool(dims and isinstance(dims[1], Axis))))
        has_cache = bool(feedback and feedback.decoder and feedback.decoder.caches)
        usual = USUAL_STEPS if options.feed or (has_cache and not has_inputs) else 1
        return cls(conversions, options, feedback, options.steps or usual)

    @property
    def decoder(self) -> Decoder | None:
        return self.feedback.decoder if self.feedback else None

    @property
    def was_asked(self) -> bool:
        return bool(self.options.steps or self.options.feed)

    def started(self, sample: Sample) -> Sample:
        return replace(sample, step=1) if self.steps > 1 else sample

    def with_first_step(self, generated: list[Sample]) -> list[Sample]:
        """Random values of a cache, of positions and of a mask do not fit together, so no steps follow from them."""
        base, *rest = generated
        if not (self.decoder and self.decoder.caches):
            arrays = self.decoder.aligned(base.arrays) if self.decoder and self.steps > 1 else base.arrays
            is_aligned = base.origin == "generated" and arrays is not base.arrays and not self._rejection(arrays)
            return [self.started(replace(base, arrays=arrays) if is_aligned else base), *rest]
        choices = {
            "generated prompt": self.decoder.first_step(base.arrays),
            "generated prompt on a cache": self.decoder.aligned(base.arrays),
        }
        for name, arrays in choices.items():
            if self._gives_numbers(arrays):
                # Where no sample was accepted, one is kept only to say why.
                kept = generated if rest or self.options.shapes or not self._rejection(base.arrays) else []
                return [self.started(Sample(name, "generated", arrays)), *kept]
        return [self.started(base), *rest]

    def following(self, sample: Sample, outputs: Values) -> Sample | None:
        if not (self.feedback and 0 < sample.step < self.steps):
            return None
        name = f"{sample.name.removesuffix(f', step {sample.step}')}, step {sample.step + 1}"
        try:
            arrays = self.feedback.following(sample.arrays, outputs)
            why = "" if self.was_asked else self._rejection(arrays)
        except MisfitError as error:
            if sample.step == 1 and self.options.feed and outputs.keys() >= set(self.conversions.model.outputs):
                raise InputError(f"--feed: after {sample.name}, {error}.") from None
            why = str(error)
        if not why:
            return Sample(name, sample.origin, arrays, sample.step + 1)
        if self.was_asked:
            self.obstacles.append(Gap(Reason.REJECTED, f"{name}: {why}"))
        else:
            self.notes.append(f"The model is named like a decoder, but step {sample.step + 1} was not run: {why[:300]}")
        return None

    def _gives_numbers(self, arrays: Arrays) -> bool:
        """A model that is not meant for an empty cache may refuse one, or divide by its length."""
        outputs = screening.reference_outputs(self.conversions, self.conversions.space.store(arrays))
        return not isinstance(outputs, str) and not any(map(is_all_nan, outputs.values()))

    def _rejection(self, arrays: Arrays) -> str:
        return screening.rejection(self.conversions, self.conversions.space.store(arrays))


def _names(conversions: Conversions) -> Names:
    """A program's own names say little, so the keys of its outputs and the names in its ONNX graph count too."""
    model = conversions.model
    inputs, outputs = {each.name: each.name for each in model.inputs}, {name: name for name in model.outputs}
    outputs |= {label: name for name, label in output_labels(conversions).items() if name in model.outputs}
    for step in conversions.steps[:1]:
        inputs |= {new: old for new, old in step.inputs.items() if old in inputs and new not in inputs}
        outputs |= {new: old for new, old in step.outputs.items() if old in outputs and new not in outputs}
    return Names(inputs, outputs)
