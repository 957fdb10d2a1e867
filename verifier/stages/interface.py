"""What is wrong with a conversion as a whole: nodes that the exporter lacks, and how a file takes and gives values."""

from collections.abc import Iterator, Mapping, Sequence

from opblame.converters.process.tensors import Values
from opblame.verifier.blame.lookalikes import arrange
from opblame.verifier.blame.regions import Regions
from opblame.verifier.blame.rewiring import rewire
from opblame.verifier.blame.settling import settle_regions
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph.structure import Input
from opblame.verifier.judging.references import References
from opblame.verifier.numerics.arrangements import Shape, channel_moves
from opblame.verifier.results.findings import Finding
from opblame.verifier.schema.reasons import Caveat
from opblame.verifier.sources.conversion import Conversion
from opblame.verifier.sources.conversions import Conversions, feeds_across
from opblame.verifier.sources.interface import declared_order
from opblame.verifier.stages.labels import output_labels

REWIRINGS = 4
"""Inputs and outputs may each be both swapped and turned."""
CHANGES_SHOWN = 6


def interface_findings(conversions: Conversions) -> list[Finding]:
    model, name = conversions.model, conversions.converted
    nodes = {node.name: node for node in model.nodes}
    findings = [
        Finding("export", "unsupported", (nodes[node],) if node in nodes else (), reason)
        for node, reason in conversions.unsupported.items()
    ]
    if conversions.export_failure and not findings:
        findings.append(Finding("export", "crash", (), f"The export fails: {conversions.export_failure}"))
    if not name:
        return findings
    conversion, labels = conversions.steps[0], output_labels(conversions)
    for output in model.outputs:
        if output not in conversion.outputs.values():
            maker = model.producer.get(output)
            message = f"{name} lacks the output {labels.get(output, output)}"
            findings.append(Finding("convert", "shape", (maker,) if maker else (), message))
    return findings


def wiring_findings(conversions: Conversions) -> list[Finding]:
    """One finding on all that a caller of the converted file must do otherwise.

    It is an error if a caller who did not would get wrong values with no complaint from the runtime.
    """
    conversion = conversions.steps[0]
    silent = [*_swaps(conversion), *_hidden_layouts(conversion)]
    changes = [*silent, *_declared_changes(conversions)]
    if not changes:
        return []
    if (more := len(changes) - CHANGES_SHOWN) > 1:
        changes[CHANGES_SHOWN:] = [f"differs in {more} more such ways"]
    message = f"{conversions.converted} {', and '.join(changes)}. It was checked as it is"
    return [
        Finding("convert", "values" if silent else "shape", (), message, caveat=None if silent else Caveat.INTERFACE)
    ]


def _swaps(conversion: Conversion) -> Iterator[str]:
    if moved := {name: twin for name, twin in conversion.inputs.items() if conversion.named_inputs[name] != twin}:
        yield f"has its inputs in other places: it takes {_listed(moved)}"
    if moved := {name: twin for name, twin in conversion.outputs.items() if conversion.named_outputs[name] != twin}:
        yield f"has its outputs in other places: it gives {_listed(moved)}"


def _listed(pairs: Mapping[str, str]) -> str:
    return ", ".join(f"the model's {twin} as {name}" for name, twin in pairs.items())


def _hidden_layouts(conversion: Conversion) -> Iterator[str]:
    """Those that only values have shown. An output's goes with an input's that is declared."""
    declared = {theirs.name: declared_order(ours, theirs) for ours, theirs in _input_pairs(conversion)}
    for name, order in conversion.orders.items():
        if declared.get(name) != order and (name in declared or not any(declared.values())):
            yield f"{'takes' if name in declared else 'gives'} {name} {_layout(order)}"


def _declared_changes(conversions: Conversions) -> Iterator[str]:
    conversion, model = conversions.steps[0], conversions.model
    narrowed, hidden = {value.name: value for value in conversions.inputs}, list(_hidden_layouts(conversion))
    pairs = {ours.name: theirs for ours, theirs in _input_pairs(conversion)}
    for ours in model.inputs:
        if not (theirs := pairs.get(ours.name)):
            yield f"lacks the input {ours.name}"
        elif (order := conversion.orders.get(theirs.name)) and order == declared_order(ours, theirs):
            yield f"takes {theirs.describe()} for {ours.describe()}, {_layout(order)}"
        elif conversion.batch_of(theirs.name):
            yield f"takes {theirs.describe()} for {ours.describe()}, another batch size"
        elif narrowed[ours.name] != ours:
            yield f"takes {narrowed[ours.name].describe()} for {ours.describe()}"
    turned = (f"gives {n} {_layout(order)}" for n, order in conversion.orders.items() if n not in conversion.inputs)
    yield from (change for change in turned if change not in hidden)
    if not any(_swaps(conversion)) and _is_reordered(conversion.derived.outputs, model.outputs):
        yield f"lists its outputs in another order: {', '.join(conversion.derived.outputs[:CHANGES_SHOWN])}"


def _is_reordered(names: Sequence[str], others: Sequence[str]) -> bool:
    return [name for name in names if name in others] != [name for name in others if name in names]


def _input_pairs(conversion: Conversion) -> list[tuple[Input, Input]]:
    ours = {value.name: value for value in conversion.source.inputs}
    return [(ours[conversion.inputs[value.name]], value) for value in conversion.derived.inputs]


def _layout(order: Shape) -> str:
    words = dict(zip(channel_moves(len(order)), ("channels-first", "channels-last"), strict=False))
    return words[order] if len(order) > 3 and order in words else f"with its axes in the order {list(order)}"


def rewired(regions: Regions, source: References | Values) -> Regions:
    """The regions of a user's file once its inputs and outputs are paired as their values say."""
    conversion, references = regions.conversion, regions.references
    for _ in range(REWIRINGS if conversion.stage == "convert" and not references.probe else 0):
        if not (rewire(regions) or (regions.matcher.dropped and rewire(regions.as_first_cut()))):
            break
        feeds = feeds_across(regions.space, conversion, regions.source)
        references = references if feeds == references.feeds else references.of(conversion.derived, feeds)
        skeletons = regions.matcher.source, regions.matcher.derived
        regions = settle_regions(conversion, skeletons, source, references, regions.hints)
    return regions


def outputs_across(space: Workspace, conversion: Conversion, expected: Values, actual: Values) -> Values:
    """The source's outputs, arranged as the derived graph has its `actual` ones."""
    return {
        old: arrange(expected[old], conversion.arrangement(new, expected[old].shape, actual[new].shape), space.folder)
        for new, old in conversion.outputs.items()
        if old in expected and new in actual
    }
