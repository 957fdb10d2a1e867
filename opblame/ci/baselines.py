"""Reads `--baseline`: the file that `--json` wrote in an earlier run."""

import shlex
from collections.abc import Callable
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from opblame.ci.gate import Summary
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.report import Report


def read_baselines(path: Path, names: list[str], is_rewritten: bool, warn: Callable[[str], None]) -> dict[str, Report]:
    """By the name of the model. `names` are those of the models to check.

    A file that each run rewrites gains no known errors that way: what was new in it stays new.
    """
    baselines = _read(path, names, warn)
    for report in baselines.values() if is_rewritten else ():
        report.findings = [each for each in report.findings if each.change != "new" or each.severity != "error"]
    return baselines


def _read(path: Path, names: list[str], warn: Callable[[str], None]) -> dict[str, Report]:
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
    if (known_as := document.model.known_as or document.model.name) != names[0]:
        warn(
            f"The baseline {path} is the report of {known_as}, so it is not used for {names[0]}. If they are versions "
            f"of one model, give --name {shlex.quote(known_as)}."
        )
        return {}
    return {names[0]: document}
