"""Reads `--baseline`: the file that `--json` wrote in an earlier run."""

from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from opblame.ci.gate import Summary
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.report import Report


def read_baselines(path: Path, names: list[str]) -> dict[str, Report]:
    """By the name of the model. `names` are those of the models to check."""
    if not path.exists():
        raise InputError(f"The baseline {path} does not exist. Write it with --json, on the default branch.")
    try:
        document = TypeAdapter[Report | Summary](Report | Summary).validate_json(path.read_text(encoding="utf-8-sig"))
    except (UnicodeDecodeError, ValidationError):
        raise InputError(f"The baseline {path} is not a report. Give the file as --json wrote it, in UTF-8.") from None
    if isinstance(document, Summary):
        return {outcome.name: outcome.report for outcome in document.models if outcome.report}
    if len(names) > 1:
        raise InputError(f"The baseline {path} is the report of one model. Write one for all with --json and no MODEL.")
    return {names[0]: document}
