"""What a model keeps from one call to the next, and its export can't."""

from collections.abc import Sequence

from opblame.converters.pytorch.messages import State
from opblame.verifier.graph.structure import Graph, in_order
from opblame.verifier.results.findings import Finding
from opblame.verifier.results.target_results import SampleResults
from opblame.verifier.schema.reasons import Caveat

NAMES_SHOWN = 3
FIX = "Take the state as an input, and return its next value"


def frozen_state(graph: Graph, states: Sequence[State]) -> SampleResults:
    results = SampleResults()
    for state in states:
        names, nodes = state["names"], in_order(node for node in graph.nodes if node.name in state["nodes"])
        more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
        fact = f"Each call of the model writes {', '.join(names[:NAMES_SHOWN])}{more}, which the export freezes"
        if state["shown"]:
            message = f"{fact}. Its result depends on that, so only the export's first call is right. {FIX}"
            results.findings.append(Finding("export", "values", nodes, message))
        elif nodes:
            message = f"{fact}. An output reads that, though none changed in the calls that were tried. {FIX}"
            results.findings.append(Finding("export", "values", nodes, message, caveat=Caveat.STATE))
        else:
            results.notes.append(f"{fact}. No output changed for it in the calls that were tried.")
    return results
