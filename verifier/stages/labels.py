"""Calls a program's outputs by the keys under which it returns them."""

from opblame.verifier.results.obligations import Output
from opblame.verifier.results.target_results import TargetResults
from opblame.verifier.sources.conversions import Conversions


def output_labels(conversions: Conversions) -> dict[str, str]:
    """By their names in the program and in its export. A user's converted file keeps its own."""
    labels = conversions.program.labels if conversions.program else {}
    exported = {new: old for step in conversions.steps if step.stage == "export" for new, old in step.outputs.items()}
    return {new: labels[old] for new, old in exported.items() if old in labels} | labels


def relabel(results: TargetResults, labels: dict[str, str]) -> None:
    for row in results.outputs:
        row.name = labels.get(row.name, row.name)
    results.obligations.each = {
        Output(labels.get(about.name, about.name)) if isinstance(about, Output) else about: obligation
        for about, obligation in results.obligations.each.items()
    }
    for finding in results.findings:
        if finding.worst and finding.worst.tensor in labels:
            finding.worst = finding.worst.model_copy(update={"tensor": labels[finding.worst.tensor]})
