"""Finds overflows in a model that was given in half precision, with no finer source to compare it to."""

import onnx

from opblame.converters.process.runtime import Run
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Piece
from opblame.verifier.judging.comparator import has_overflowed
from opblame.verifier.judging.references import Panel
from opblame.verifier.numerics.compare import Difference, Tolerance, compare
from opblame.verifier.results.findings import Evidence, Fault
from opblame.verifier.results.target_results import Page


def check_overflows(panel: Panel, page: Page) -> None:
    values = panel.values
    spoilt = {name for name, tensor in values.items() if floats.is_half(tensor.dtype) and has_overflowed(tensor)}
    for unit in panel.units:
        page.measure(unit.nodes, Difference(0))
        if spoilt.isdisjoint(unit.inputs):
            for name in spoilt.intersection(unit.outputs):
                _check(panel, page, Piece(unit.nodes, (name,)))


def _check(panel: Panel, page: Page, piece: Piece) -> None:
    """Read the op's result before it is rounded. If that is finite, the type is too small."""
    (name,), runner = piece.outputs, panel.runners[0]
    carving = runner.carve([piece], panel.values)
    body = carving.model.graph
    if body.node[-1].op_type != "Cast" or body.node[-1].input[0] != f"{name}:wide":
        return
    body.node[-1].attribute[0].i = body.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    if piece.nodes[-1].op == "Cast":
        next(attribute for attribute in body.node[-2].attribute if attribute.name == "to").i = onnx.TensorProto.FLOAT
    outcome = runner.run_carving(carving)
    if isinstance(outcome, Run) and name in outcome.outputs and not has_overflowed(outcome.outputs[name]):
        tolerance = Tolerance(
            relative=floats.eps(panel.values[name].dtype), absolute=1, same_dtype=False, masks_equal=True
        )
        difference = compare(name, outcome.outputs[name], panel.values[name], tolerance)
        feeds = {each: panel.values[each] for each in piece.inputs if each in panel.values}
        evidence = Evidence(runner, piece, feeds, outcome.outputs, {name: tolerance})
        message = f"It overflows {panel.values[name].dtype.name}: {difference.message}"
        page.faults.append(Fault("error", "precision", "nan", piece.nodes[-1:], message, difference.worst, evidence))
