"""Reads what a job left. A model may have taken the job over, so this is checked like any upload."""

import errno
import re
import signal
from contextlib import suppress
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from opblame.converters.specs import USER_ENGINE
from opblame.verifier.schema.errors import InputError, InternalError
from opblame.verifier.schema.fix import Fix
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.progress import Live
from opblame.verifier.schema.report import ONNX, Report
from opblame.verifier.schema.sweep import SweepReport
from opblame.workers.sandbox.file_names import MAX_FILES, relative_name
from opblame.workers.sandbox.job_folder import JobFolder, PartRequest, read_result, reproducer_names
from opblame.workers.sandbox.supervise import DISK_FULL, last_log_line

MAX_REPORT_BYTES = 256 * 1024**2
MAX_LIVE_BYTES = 1024**2
MAX_MESSAGE_BYTES = 4000
MAX_PART_CASES = 10_000
MAX_KEY_BYTES = 1000
"""Of a case's name, its op or a version. Two share an index, whose entries PostgreSQL limits to 2,700 bytes."""

Document = TypeVar("Document", bound=BaseModel)


def read_report(job_folder: JobFolder, status: int, options: Options, has_engine: bool = False) -> Report:
    """Raises InputError or InternalError, with what the run's `error` should say."""
    report = _read(job_folder, status, Report)
    _reject(_contradiction(report, [*options.targets, USER_ENGINE] if has_engine else options.required_targets))
    return report


def read_live(job_folder: JobFolder) -> Live | None:
    with suppress(ValidationError):
        return Live.model_validate_json(read_result(job_folder.live, MAX_LIVE_BYTES))
    return None


def read_fix(job_folder: JobFolder, status: int, options: Options) -> Fix:
    fix = _read(job_folder, status, Fix)
    _reject(_contradiction(fix.after, options.required_targets))
    _reject("it passes, though its result does not" if fix.verdict == "pass" != fix.after.verdict else "")
    _reject("it passes with no file" if fix.verdict == "pass" and not read_result(job_folder.fixed[0], 1) else "")
    fix.files = [relative_name(name).name for name in fix.files[: len(job_folder.fixed)]]
    return fix


def read_part(job_folder: JobFolder, status: int, request: PartRequest) -> SweepReport:
    report = _read(job_folder, status, SweepReport)
    _reject(_flaw_of_part(report, request) or _flaw_of_reproducers(job_folder, reproducer_names(report)))
    return report


def _reject(flaw: str) -> None:
    if flaw:
        raise InternalError(f"The verifier's report was rejected: {flaw}.")


def _read(job_folder: JobFolder, status: int, kind: type[Document]) -> Document:
    if status == errno.ENOSPC:
        raise InputError(DISK_FULL)
    if status == 128 + signal.SIGKILL:
        raise InternalError("The verifier was killed, most likely for lack of memory on the worker.")
    if status:
        cause = _without_folders(job_folder, last_log_line(job_folder))
        raise InternalError(f"The verifier ended with exit status {status}. {cause}".strip())
    if message := read_result(job_folder.error, MAX_MESSAGE_BYTES):
        raise InputError(_without_folders(job_folder, message.decode(errors="replace")))
    try:
        return kind.model_validate_json(read_result(job_folder.report, MAX_REPORT_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        raise InternalError(f"The verifier's report is not valid, at {first['loc']}: {first['msg']}."[:500]) from None


def _without_folders(job_folder: JobFolder, text: str) -> str:
    """The job's words, with files called what the user called them."""
    return re.sub(rf"{re.escape(str(job_folder.path))}/\w+/(model|converted|inputs/\d+)/", "", text)


def _contradiction(report: Report, required: list[str]) -> str:
    has_error = any(finding.severity == "error" for finding in report.findings)
    if has_error != (report.verdict == "fail"):
        return f"its verdict, {report.verdict}, does not follow from its findings"
    if report.verdict == "pass":
        if report.stopped:
            return "it passes, though it was stopped"
        passed = {target.name for target in report.targets if target.verdict == "pass" and not target.not_checked}
        asked = {*required, *(target.name for target in report.targets)}
        if missing := sorted(asked - passed):
            return f"it passes without a pass on {missing[0][:50]}"
    return ""


def _flaw_of_part(report: SweepReport, request: PartRequest) -> str:
    versions = {target.name: target.version for target in report.targets}
    failing = {case.target for case in report.cases if case.outcome in ("wrong", "crashed")}
    keys = [*versions.values(), *(text for case in report.cases for text in (case.case, case.op))]
    flaws = {
        "it is of another part": report.parts != [request.part],
        "it speaks of a target that was not asked for": not versions.keys() <= {*request.options.targets, ONNX},
        "it has two versions of one target": len(versions) < len(report.targets),
        "a case is of no listed version": any(versions.get(case.target) != case.version for case in report.cases),
        "a case is listed twice": len({(case.target, case.case) for case in report.cases}) < len(report.cases),
        "it has an error, but no case is wrong": any(
            finding.severity == "error" and finding.target not in failing for finding in report.findings
        ),
        "it has too many cases": len(report.cases) > MAX_PART_CASES,
        "a name is too long, or holds NUL": any(len(key.encode()) > MAX_KEY_BYTES or "\0" in key for key in keys),
    }
    return next((flaw for flaw, is_found in flaws.items() if is_found), "")


def _flaw_of_reproducers(job_folder: JobFolder, names: list[str]) -> str:
    if len(names) > MAX_FILES:
        return "it has too many reproducers"
    for position, name in enumerate(names):
        try:
            parts = relative_name(name).parts
        except InputError as error:
            return str(error).removesuffix(".")
        if parts != (name,):
            return f"the reproducer {name[:80]!r} is not a plain name"
        if not read_result(job_folder.reproducer(position), 1):
            return f"the reproducer {name[:80]!r} is missing"
    return ""
