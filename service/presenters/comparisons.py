"""Sets one run beside another. A finding is called fixed only if something changed that could have fixed it."""

import hashlib

from sqlalchemy.orm import Session

from opblame.ci.gate import is_same_model
from opblame.service.schemas import runs as schemas
from opblame.store.runs import waivers
from opblame.store.runs.tables import Run
from opblame.verifier.schema.fingerprints import compare
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.report import Report

ROLES = {
    "model": ("model", "model_data"),
    "converted file": ("converted", "converted_data"),
    "engine": ("given_engine",),
}
REMEDIES = ("keep_fp32", "opset", "source_toolchain", "min_shapes", "opt_shapes", "max_shapes", "no_tf32")
"""The options that change what is deployed, and not how it is checked."""
HARDWARE = ("cpus", "machine")
Reported = tuple[Run, Report]


def show(session: Session, after: Reported, before: Reported | None) -> schemas.Comparison:
    run, report = after
    waivers.apply(session, run, report.findings)
    if not before:
        return schemas.Comparison(baseline=None, new=report.findings, known=[], fixed=[], not_checked=[])
    other, earlier = before
    shown = schemas.Comparison(baseline=other.id, **vars(compare(report, earlier)))
    has_other_inputs = _digest(run, "inputs") != _digest(other, "inputs")
    if run.name != other.name or not is_same_model(report, earlier):
        shown.caution = "These runs are of different models, so a finding that only one has was not fixed."
        shown.new, shown.known, shown.fixed, shown.not_checked = report.findings, [], [], earlier.findings
    elif (
        shown.fixed
        and _deployed(*after) == _deployed(*before)
        and (has_other_inputs or _options(run) != _options(other))
    ):
        changed = "inputs" if has_other_inputs else "options"
        shown.caution = f"Only the {changed} changed, so what no longer shows was not fixed."
        shown.fixed, shown.not_checked = [], [*shown.fixed, *shown.not_checked]
    elif shown.fixed and has_other_inputs:
        shown.caution = "The inputs changed too, so what is called fixed may only not show on the new ones."
    return shown


def differences(after: Reported, before: Reported) -> list[tuple[str, object, object]]:
    old, new = _facts(*before), _facts(*after)
    pairs = [(name, old.get(name) or "none", new.get(name) or "none") for name in old | new]
    return [(name, was, now) for name, was, now in pairs if was != now]


def _facts(run: Run, report: Report) -> dict[str, object]:
    verdicts = {f"verdict on {target.name}": target.verdict for target in report.targets}
    files = {label: _files(run, *roles) for label, roles in (ROLES | {"inputs": ("inputs",)}).items()}
    return {**verdicts, **files, "nodes": report.model.nodes, **_options(run), **report.environment}


def _options(run: Run) -> dict[str, object]:
    return Options.model_validate(run.options).model_dump(mode="json", exclude={"targets"})


def _deployed(run: Run, report: Report) -> object:
    versions = {name: text for name, text in report.environment.items() if name not in HARDWARE}
    options = {name: value for name in REMEDIES if (value := run.options.get(name))}
    return [_digest(run, *roles) for roles in ROLES.values()], options, versions, run.fix


def _files(run: Run, *roles: str) -> str:
    names = [file.name for file in run.files if file.role in roles]
    more = f" and {len(names) - 1} more" if names[1:] else ""
    return f"{names[0]}{more} ({_digest(run, *roles)[:12]})" if names else ""


def _digest(run: Run, *roles: str) -> str:
    hashes = sorted(file.sha256 for file in run.files if file.role in roles)
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()
