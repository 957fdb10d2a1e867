"""Chooses the samples of a run: the user's or generated ones, those that take other branches, and probes."""

from collections.abc import Iterator
from dataclasses import replace

from opblame.converters.backend import Array
from opblame.verifier.graph.structure import Input
from opblame.verifier.inputs import Sample, generate, probes, read_inputs
from opblame.verifier.inputs.declared import fit
from opblame.verifier.inputs.decoders import Decoder
from opblame.verifier.inputs.given import Given
from opblame.verifier.inputs.loosening import freed, without_guards
from opblame.verifier.inputs.resizing import Arrays
from opblame.verifier.inputs.wrapping import Wrapping
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import Options
from opblame.verifier.sources.conversion import derived_inputs
from opblame.verifier.sources.conversions import Conversions
from opblame.verifier.stages import screening
from opblame.verifier.stages.branches import other_sides
from opblame.verifier.stages.eager import Module
from opblame.verifier.stages.paces import Paces
from opblame.verifier.stages.stepping import Stepping


def choose_samples(
    conversions: Conversions,
    inputs: Given,
    options: Options,
    stepping: Stepping,
    notes: list[str],
    module: Module | None,
    unsound: list[Sample],
    narrowed: list[Input],
    paces: Paces,
) -> tuple[list[Sample], Iterator[Sample]]:
    """The samples, and the probes. The user's files are read at once, so that a bad one is refused before any work.

    Samples are generated for the `narrowed` inputs.
    `unsound` gets those that take a branch which no other does, and were left out since the model fails on them.
    """
    space, takes, hints = conversions.space, conversions.inputs, conversions.as_onnx
    given = list(map(stepping.started, _given(conversions, inputs, stepping.decoder, notes, module))) if inputs else []
    probing = not given or options.edges
    space.reuse_builds = probing or len(given) > 1 or stepping.steps > 1
    wrapping = Wrapping(takes, hints, space.folder)
    samples = [
        *given,
        *(_generated(conversions, narrowed, wrapping, options, module, paces) if not given or options.shapes else ()),
    ]
    captured = [each for each in samples if not module or module.is_captured(_flat(conversions, each.arrays))]
    base = next(filter(None, map(wrapping.unwrapped, captured or samples)), None)
    if not given:
        others = other_sides(conversions, samples, wrapping, options, unsound)
        chosen = stepping.with_first_step(samples)
        base = base if any(each is samples[0] for each in chosen) else wrapping.unwrapped(chosen[0])
        samples = [*chosen, *others]

    def probing_samples() -> Iterator[Sample]:
        if probing and base:
            yield from map(wrapping.wrapped, paces.tamed(probes(base, takes, hints, space.folder, options), base))

    return samples, probing_samples()


def _given(
    conversions: Conversions, inputs: Given, decoder: Decoder | None, notes: list[str], module: Module | None
) -> list[Sample]:
    takes, said = conversions.inputs, list[str]()
    try:
        samples = read_inputs(inputs, takes, said)
    except InputError:
        if decoder and decoder.derived and (samples := _first_steps(conversions, inputs, decoder, notes)):
            return samples
        if module and (samples := _for_module(conversions, inputs, module, notes)):
            return samples
        read_inputs(inputs, conversions.model.inputs, [])
        fixed = "; ".join(value.describe() for value in takes)
        raise InputError(
            f"The inputs fit the model, but the converted file has fixed its sizes: it takes {fixed}."
        ) from None
    notes += said
    return samples


def _for_module(conversions: Conversions, inputs: Given, module: Module, notes: list[str]) -> list[Sample]:
    """Inputs that the module takes are not bad for the sizes that its export has frozen. None for any others."""
    said: list[str] = []
    try:
        samples = read_inputs(inputs, _loosened(conversions, module), said)
    except InputError:
        return []
    if not all(_is_taken(conversions, module, each.arrays) for each in samples):
        return []
    notes += said
    return samples


def _loosened(conversions: Conversions, module: Module, options: Options | None = None) -> list[Input]:
    """Without `dynamic_shapes`, the user has fixed no axis."""
    takes = without_guards(conversions.inputs, module.asked_bounds or ())
    return freed(takes, options.shapes if options else None) if module.asked_bounds is None else takes


def _is_taken(conversions: Conversions, module: Module, arrays: Arrays) -> bool:
    """By the module, and as far as it declares, by the user's converted file."""
    fits_file = not conversions.converted or fit(derived_inputs(conversions.steps[0]), arrays)
    return fits_file and not isinstance(module(_flat(conversions, arrays)), str)


def _flat(conversions: Conversions, arrays: Arrays) -> list[Array]:
    return [arrays[value.name] for value in conversions.model.inputs]


def _first_steps(conversions: Conversions, inputs: Given, decoder: Decoder, notes: list[str]) -> list[Sample]:
    """Of inputs that hold no cache, as a tokenizer gives them. None where one holds a part of a cache."""
    samples = read_inputs(inputs, conversions.inputs, notes, optional=decoder.derived)
    partial = [sample for sample in samples if len(sample.arrays) < len(conversions.inputs)]
    if any(name in sample.arrays for sample in partial for name in decoder.emptied):
        return []
    for sample in partial:
        made = [name for name in decoder.inputs if name not in sample.arrays and name not in decoder.caches]
        also = f" It was given {', '.join(made)} to match." if made else ""
        notes.append(f"{sample.name} holds no cache, so it was run as a first step, with an empty one.{also}")
    names = {sample.name for sample in partial}
    return [replace(each, arrays=decoder.completed(each.arrays)) if each.name in names else each for each in samples]


def _generated(
    conversions: Conversions,
    takes: list[Input],
    wrapping: Wrapping,
    options: Options,
    module: Module | None,
    paces: Paces,
) -> list[Sample]:
    space, example = conversions.space, conversions.program.example if conversions.program else None

    def rejection(arrays: Arrays) -> str:
        return screening.rejection(conversions, space.store(wrapping.wrap(arrays)))

    try:
        generated = generate(takes, conversions.as_onnx, space.folder, options, rejection, example, paces.choose)
    except InputError:
        if not module:
            raise
        generated = generate(
            _loosened(conversions, module, options),
            conversions.as_onnx,
            space.folder,
            options,
            lambda arrays: "" if _is_taken(conversions, module, arrays) else rejection(arrays),
            example,
        )
        if not all(_is_taken(conversions, module, each.arrays) for each in generated):
            raise
    samples = list(map(wrapping.wrapped, generated))
    emptied = wrapping.without_optionals(samples[-1])
    return samples + [each for each in emptied if not screening.rejection(conversions, space.store(each.arrays))]
