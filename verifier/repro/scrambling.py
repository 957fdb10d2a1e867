"""Puts random values in the place of an ONNX reproducer's weights and inputs, where the fault still shows with them."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import numpy_helper

from opblame.converters.backend import Array
from opblame.converters.onnx_nodes import nested, subgraphs
from opblame.converters.process.runtime import Failure, Run
from opblame.converters.process.tensors import Tensor
from opblame.converters.scrambling import MARGIN, MOST_SIZES, is_structure, random_like
from opblame.verifier.execution.runner import FILE_NAME, Runner
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph import ops
from opblame.verifier.graph.structure import Piece, weight_size
from opblame.verifier.graph.weights import as_weight, weight_array
from opblame.verifier.judging.references import REFERENCES
from opblame.verifier.numerics.compare import Difference, Tolerance, compare
from opblame.verifier.repro.excerpts import Excerpt
from opblame.verifier.results.findings import REFUSALS, Evidence, Finding, describe_failure
from opblame.verifier.sources.conversions import Conversions

MOST_BYTES = 2**30
MOST_TEXT_BYTES = 256
Names = Mapping[str, str]


def scrambled(conversions: Conversions, found: Finding, shown: Excerpt) -> tuple[Excerpt, str] | None:
    """The same excerpt on random values, and what is wrong with its results."""
    assert found.evidence
    if not _can_scramble(shown):
        return None
    scrambler = Scrambler(conversions.space)
    if found.kind in REFUSALS or not shown.expected:
        return _refused(conversions, found, shown, scrambler)
    if not (right := _right_answers(conversions, found, scrambler)):
        return None
    known, new = len(scrambler.made), scrambler.apply(shown)
    # A weight that the source lacks would get values of its own, and so a difference that is no fault.
    if len(scrambler.made) > known or not isinstance(outcome := new.run(), Run):
        return None
    difference = _difference(right, outcome.outputs, found.evidence.tolerances)
    is_clear = difference and difference.score > MARGIN
    return (replace(new, expected=right), difference.message) if difference and is_clear else None


class Scrambler:
    """Equal tensors get equal random values, so two graphs that agreed still do."""

    def __init__(self, space: Workspace) -> None:
        self.space = space
        self.made: dict[object, Tensor] = {}
        self._generator = np.random.default_rng(0)

    def apply(self, excerpt: Excerpt) -> Excerpt:
        model = onnx.ModelProto()
        model.CopyFrom(excerpt.model)
        nodes = list(_nodes(model))
        positions = ((node, at) for node in nodes for at in ops.SHAPE_OPERANDS.get(node.op_type, ()))
        operands = {node.input[at] for node, at in positions if at < len(node.input)}
        for name, weight, is_outer in _weights(model):
            array = weight_array(weight, self.space.folder)
            if name not in operands and not is_structure(array):
                new = self._random(array)
                inline = not is_outer and numpy_helper.from_array(new.array(), weight.name)
                weight.CopyFrom(inline or as_weight(weight.name, new, self.space.folder))
        for part in (model, model.graph, *model.functions, *nodes):
            part.ClearField("doc_string")
            part.ClearField("metadata_props")
        static = excerpt.runner.graph.static
        feeds = {
            name: tensor
            if name in operands or (name in static and is_structure(tensor.array()))
            else self._random(tensor.array())
            for name, tensor in excerpt.feeds.items()
        }
        return Excerpt(excerpt.runner, model, feeds, weights=tuple(self.made.values()))

    def _random(self, array: Array) -> Tensor:
        key = array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in self.made:
            self.made[key] = self.space.store({"": random_like(array, self._generator)})[""]
        return self.made[key]


def _refused(
    conversions: Conversions, found: Finding, shown: Excerpt, scrambler: Scrambler
) -> tuple[Excerpt, str] | None:
    """Random values may be refused for a reason of their own, so the words must be the same."""
    right = _right_answers(conversions, found, scrambler) if shown.expected else {}
    new = scrambler.apply(shown)
    if not isinstance(after := new.run(), Failure):
        return None
    if after.phase != "hang" and not (isinstance(before := shown.run(), Failure) and _gist(before) == _gist(after)):
        return None
    return replace(new, expected=right or {}), describe_failure(shown.runner.title, after)


def _gist(failure: Failure) -> tuple[str, str]:
    return failure.phase, re.sub(r"0x[0-9a-f]+|\d+", "", FILE_NAME.sub("", failure.message))


def _right_answers(conversions: Conversions, found: Finding, scrambler: Scrambler) -> dict[str, Tensor] | None:
    """On random values, by the first reference that gives the expected results on the user's."""
    evidence = found.evidence
    assert evidence
    for oracle, names in _oracles(conversions, found, evidence):
        check = _can_scramble(oracle) and _difference(evidence.expected, _results(oracle, names), evidence.tolerances)
        if check and check.agrees:
            right = _results(scrambler.apply(oracle), names)
            return right if right.keys() == evidence.expected.keys() else None
    return None


def _oracles(conversions: Conversions, found: Finding, evidence: Evidence) -> Iterator[tuple[Excerpt, Names]]:
    """What should give the expected results, each with its own names for them."""
    graph, piece, values = evidence.runner.graph, evidence.piece, evidence.feeds
    names = {name: name for name in evidence.expected}
    if evidence.untouched:
        piece = graph.closure(names, ())
    if found.among or found.derived:  # Between two graphs, the first is right.
        step = next((each for each in conversions.steps if each.derived is graph and each.source.is_onnx), None)
        if not step:
            return
        counterparts = step.hints | step.inputs | step.outputs
        graph, names = step.source, {name: counterparts.get(name, name) for name in names}
        values = {counterparts.get(name, name): tensor for name, tensor in values.items()}
        if not graph.producer.keys() >= set(names.values()):
            return
        piece = Piece(graph.closure(names.values(), values.keys()).nodes, tuple(dict.fromkeys(names.values())))
    if all(name in values or name in graph.weights for name in piece.inputs):
        for reference in REFERENCES[:2]:
            runner = Runner(conversions.space, conversions.space.runtime(reference), graph, wide=True, limited=True)
            yield Excerpt.of_piece(runner, piece, values), names


def _results(oracle: Excerpt, names: Names) -> dict[str, Tensor]:
    outputs = outcome.outputs if isinstance(outcome := oracle.run(), Run) else {}
    return {name: outputs[own] for name, own in names.items() if own in outputs}


def _difference(
    expected: Mapping[str, Tensor], actual: Mapping[str, Tensor], tolerances: Mapping[str, Tolerance]
) -> Difference | None:
    if not actual.keys() >= expected.keys():
        return None
    return Difference.worst_of(compare(name, each, actual[name], tolerances[name]) for name, each in expected.items())


def _can_scramble(excerpt: Excerpt) -> bool:
    """Not so for text, containers, and ops that keep what they have learnt in their attributes."""
    weights = [weight for _, weight, _ in _weights(excerpt.model)]
    return (
        sum(map(weight_size, weights)) + sum(each.nbytes for each in excerpt.feeds.values()) <= MOST_BYTES
        and all(weight.data_type != onnx.TensorProto.STRING for weight in weights)
        and not any(each.layout or each.dtype.kind == "U" for each in excerpt.feeds.values())
        and not any(map(_holds_data, _nodes(excerpt.model)))
    )


def _holds_data(node: onnx.NodeProto) -> bool:
    most_floats = 1 if node.op_type == "Constant" else MOST_SIZES
    return (
        node.domain == "ai.onnx.ml"
        or any(graph.sparse_initializer for graph in subgraphs(node))
        or any(
            len(each.floats) > most_floats
            or len(each.ints) > MOST_SIZES
            or len(each.s) > MOST_TEXT_BYTES
            or (each.strings and each.name != "activations")
            or each.tensors
            or each.HasField("sparse_tensor")
            for each in node.attribute
        )
    )


def _nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    outer = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    return (inner for node in outer for inner in nested(node))


def _weights(model: onnx.ModelProto) -> Iterator[tuple[str, onnx.TensorProto, bool]]:
    """Each with the name that nodes read it by, and whether it may lie in a file."""
    yield from ((weight.name, weight, True) for weight in model.graph.initializer)
    for node in _nodes(model):
        yield from (("".join(node.output[:1]), each.t, False) for each in node.attribute if each.HasField("t"))
        yield from ((weight.name, weight, False) for graph in subgraphs(node) for weight in graph.initializer)
