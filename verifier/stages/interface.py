"""What is wrong before any sample is run: nodes that the exporter lacks, and inputs or outputs that a file lacks."""

from opblame.verifier.results.findings import Finding
from opblame.verifier.schema.reasons import Caveat
from opblame.verifier.sources.conversions import Conversions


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
    conversion = conversions.steps[0]
    changes = [
        f"takes {theirs.describe()} for {ours.describe()}"
        for ours, theirs in zip(model.inputs, conversions.inputs, strict=True)
        if ours != theirs
    ]
    changes += [
        f"lacks the input {value.name}" for value in model.inputs if value.name not in conversion.inputs.values()
    ]
    if changes:
        message = f"{name} {', and '.join(changes)}. It was checked as it is"
        findings.append(Finding("convert", "shape", (), message, caveat=Caveat.INTERFACE))
    for output in model.outputs:
        if output not in conversion.outputs.values():
            maker = model.producer.get(output)
            findings.append(Finding("convert", "shape", (maker,) if maker else (), f"{name} lacks the output {output}"))
    return findings
