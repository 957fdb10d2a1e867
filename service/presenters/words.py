"""Says in a sentence what kind of thing a finding is."""

from opblame.verifier.schema.report import ONNX, Finding, Kind, Stage

SYMPTOMS: dict[Kind, str] = {
    "values": "gives wrong values",
    "nan": "gives NaN or infinity",
    "shape": "gives a wrong shape",
    "dtype": "gives another type",
    "unsupported": "is refused",
    "crash": "fails to run",
}
BEFORE_TARGETS: dict[Stage, str] = {
    "export": "when it is exported to ONNX",
    "precision": "in the lower precision",
    "convert": "in the converted file",
}
ON_TARGETS: dict[Stage, str] = {
    "convert": "when {} converts it",
    "optimize": "when {} optimises it together with its neighbours",
    "precision": "on {} in the lower precision",
}


def predicate(finding: Finding) -> str:
    """What follows the names of its ops, as in "Trilu gives wrong values on tensorrt"."""
    if finding.target == ONNX:
        place = BEFORE_TARGETS.get(finding.stage, "in the ONNX graph")
    else:
        place = ON_TARGETS.get(finding.stage, "on {}").format(finding.target)
    return f"{f'misses the bound on {finding.requirement}' if finding.requirement else SYMPTOMS[finding.kind]} {place}"


def sentence(finding: Finding) -> str:
    ops = list(dict.fromkeys(finding.ops))
    if finding.requirement or not ops:
        return f"The model {predicate(finding)}."
    subject = ops[0] if len(ops) == 1 else f"A group of {', '.join(ops[:4])}{' and more' if ops[4:] else ''}"
    return f"{subject} {predicate(finding)}."
