"""Works out what the outputs would be if the faults found so far were the only ones."""

from collections import ChainMap
from collections.abc import Collection, Sequence
from graphlib import CycleError, TopologicalSorter

from opblame.converters.process.tensors import Values
from opblame.verifier.blame.inquiry import Inquiry
from opblame.verifier.blame.subject import STATIC
from opblame.verifier.execution.runner import has_all
from opblame.verifier.graph.structure import Piece
from opblame.verifier.results.findings import Variant

Step = tuple[Piece, ...]


def replay(inquiry: Inquiry, outputs: Collection[str]) -> Values | None:
    """Run each deviation as it was found, and what lies behind it apart, so that their errors spread and no other.

    None where a part can't be run, or the time is up.
    """
    subject = inquiry.subject
    needed = set(subject.graph.closure(outputs, ()).nodes)
    units = [unit for unit in inquiry.units if unit.nodes and unit.nodes[-1] in needed]
    # Only settled units were shown to be right together, so no other may share a run with its neighbours.
    variants: dict[Step, Variant] = {(unit,): STATIC for unit in units if unit not in inquiry.settled}
    variants |= {each.units: each.finding.variant or STATIC for each in inquiry.deviations}
    step_of: dict[Piece, Step] = {unit: (unit,) for unit in units}
    step_of |= {unit: step for step in sorted(variants, key=len) for unit in step}
    before = {
        step: {step_of[other] for unit in step for other in inquiry.joiner.before(unit) if other in step_of} - {step}
        for step in map(step_of.__getitem__, units)
    }
    order = TopologicalSorter(before)
    try:
        order.prepare()
    except CycleError:
        return None
    changed: Values = {}

    def run(steps: Sequence[Step], variant: Variant) -> bool:
        piece = inquiry.joiner.join([unit for step in steps for unit in step])
        if inquiry.budget.spent:
            return False
        with inquiry.budget.spending():
            outcome = subject.together(piece, variant, ChainMap(changed, dict(subject.values)))
        changed.update(outcome.outputs if has_all(outcome, piece) else {})
        return has_all(outcome, piece)

    affected = set(variants)
    while order.is_active():
        clean: list[Step] = []
        deviating: list[Step] = []
        while ready := order.get_ready():
            deviating += [step for step in ready if step in variants]
            for step in (step for step in ready if step not in variants):
                order.done(step)
                if not affected.isdisjoint(before.get(step, ())):
                    affected.add(step)
                    clean.append(step)
        waves = [(clean, STATIC)] if clean else []
        waves += [([s for s in deviating if variants[s] == v], v) for v in {variants[s] for s in deviating}]
        if not all(run(*wave) for wave in waves):
            return None
        order.done(*deviating)
    return {name: changed.get(name) or subject.values[name] for name in outputs}
