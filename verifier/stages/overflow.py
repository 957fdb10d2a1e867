"""Finds overflows in a model that was given in half precision, with no finer source to compare it to."""

import onnx

from opblame.converters.process.runtime import Run
from opblame.converters.process.tensors import Values
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Node, Piece
from opblame.verifier.judging.references import References
from opblame.verifier.judging.visits import Visit, Visits
from opblame.verifier.numerics.compare import Difference, Tolerance, compare, has_overflowed
from opblame.verifier.results.findings import Evidence, Finding
from opblame.verifier.results.obligations import Proof
from opblame.verifier.results.target_results import SampleResults
from opblame.verifier.schema.reasons import Gap, Reason
from opblame.verifier.sources.conversion import has_halves

TRIPS = 32
FITS = Proof(Difference(0, error=0))


def check_overflows(references: References) -> SampleResults:
    """Every op is run on right inputs by the trace itself, so there is nothing to search for."""
    values, found = references.values, SampleResults()
    halves = {name for name, tensor in values.items() if floats.is_half(tensor.dtype)}
    spoilt = {name for name in halves if has_overflowed(values[name])}
    overflowed: set[str] = set()
    for unit in references.units:
        proof = Proof(gap=Gap(Reason.FULL_PRECISION)) if halves.isdisjoint(unit.outputs) else FITS
        if not overflowed.isdisjoint(unit.inputs):
            overflowed |= spoilt.intersection(unit.outputs)
            proof = Proof(gap=Gap(Reason.AFTER_FAULT))
        for name in spoilt.intersection(unit.outputs) if spoilt.isdisjoint(unit.inputs) else ():
            if finding := _overflow(references, Piece(unit.nodes, (name,))):
                overflowed.add(name)
                found.findings.append(finding)
                proof = Proof(gap=Gap(Reason.AT_FAULT))
        if unit.nodes[-1].bodies and overflowed.isdisjoint(unit.inputs):
            inner = _inside(references, unit.nodes[-1])
            found.findings += inner.findings
            overflowed |= spoilt.intersection(unit.outputs if inner.findings else ())
            if halves.isdisjoint(unit.outputs) and any(each is FITS for _, each in inner.proofs):
                proof = FITS
        found.proofs += [(node, proof) for node in unit.nodes]
    return found


def _inside(references: References, holder: Node) -> SampleResults:
    """Of the bodies that ran, up to the first overflows."""
    found = SampleResults()

    def check(visit: Visit) -> Values | None:
        if found.findings or not visit.taken or visit.feeds is None or not has_halves(visit.body):
            return None
        inner = references.of(visit.body, visit.feeds)
        results = check_overflows(inner)
        found.findings += results.findings
        found.proofs += results.proofs
        return inner.values

    Visits(references.space, holder, references.values, TRIPS).workload().run(check)
    return found


def _overflow(references: References, piece: Piece) -> Finding | None:
    """Read the op's result before it is rounded. If that is finite, the type is too small."""
    (name,), runner, values = piece.outputs, references.runners[0], references.values
    extraction = runner.extract([piece], values)
    body = extraction.model.graph
    if body.node[-1].op_type != "Cast" or body.node[-1].input[0] != f"{name}:wide":
        return None
    body.node[-1].attribute[0].i = body.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    if piece.nodes[-1].op == "Cast":
        next(attribute for attribute in body.node[-2].attribute if attribute.name == "to").i = onnx.TensorProto.FLOAT
    outcome = runner.run_extraction(extraction)
    if not isinstance(outcome, Run) or name not in outcome.outputs or has_overflowed(outcome.outputs[name]):
        return None
    tolerance = Tolerance(relative=floats.eps(values[name].dtype), absolute=1, same_dtype=False, masks_equal=True)
    difference = compare(name, outcome.outputs[name], values[name], tolerance)
    feeds = {each: values[each] for each in piece.inputs if each in values}
    evidence = Evidence(runner, piece, feeds, outcome.outputs, {name: tolerance})
    message = f"It overflows {values[name].dtype.name}: {difference.message}"
    return Finding("precision", "nan", piece.nodes[-1:], message, difference.worst, evidence)
