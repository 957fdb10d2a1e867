"""Searches for the least work in high precision that keeps the metrics of a model."""

from opblame.verifier.fixing.precision.halves import Halving
from opblame.verifier.fixing.precision.integers import Quantising
from opblame.verifier.fixing.task import Repair, Task
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import with_inner


def search(task: Task) -> Repair | None:
    """None where the precision is not what is wrong with the user's file. Raises InputError."""
    if not (graph := task.candidate):
        precision = task.options.precision
        return Quantising(task).repair() if precision == "int8" else Halving(task, precision).repair()
    if any(node.op in ops.QUANTISING for node in with_inner(graph.nodes)):
        return Quantising(task).repair()
    halving = Halving(task, "bf16" if floats.HALVES["bf16"] in graph.dtypes else "fp16")
    return None if halving.is_sound() else halving.repair()
