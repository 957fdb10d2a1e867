"""Reads what a job left. A model may have taken the job over, so this is checked like any upload."""

import errno
import re
import signal

from pydantic import ValidationError

from opblame.verifier.errors import InputError
from opblame.verifier.options import Options
from opblame.verifier.report import Report
from opblame.workers.cell import Cell, read_result
from opblame.workers.supervise import DISK_FULL, last_words

MAX_REPORT_BYTES = 256 * 1024**2
MAX_MESSAGE_BYTES = 4000


def read_report(cell: Cell, status: int, options: Options) -> Report:
    """Raises InputError with what the run's `error` should say."""
    if status == errno.ENOSPC:
        raise InputError(DISK_FULL)
    if status == 128 + signal.SIGKILL:
        raise InputError("The verifier was killed, most likely for lack of memory on the worker.")
    if status:
        raise InputError(
            f"The verifier ended with exit status {status}. {_without_folders(cell, last_words(cell))}".strip()
        )
    if message := read_result(cell.error, MAX_MESSAGE_BYTES):
        raise InputError(_without_folders(cell, message.decode(errors="replace")))
    try:
        report = Report.model_validate_json(read_result(cell.report, MAX_REPORT_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"The verifier's report is not valid, at {first['loc']}: {first['msg']}."[:500]) from None
    if flaw := _contradiction(report, options):
        raise InputError(f"The verifier's report was rejected: {flaw}.")
    return report


def _without_folders(cell: Cell, text: str) -> str:
    """The job's words, with files called what the user called them."""
    return re.sub(rf"{re.escape(str(cell.folder))}/\w+/(model|converted|inputs/\d+)/", "", text)


def _contradiction(report: Report, options: Options) -> str:
    has_error = any(finding.severity == "error" for finding in report.findings)
    if has_error != (report.verdict == "fail"):
        return f"its verdict, {report.verdict}, does not follow from its findings"
    if report.verdict == "pass":
        passed = {target.name for target in report.targets if target.verdict == "pass" and not target.not_checked}
        asked = {*(options.targets or ["onnxruntime"]), *(target.name for target in report.targets)}
        if missing := sorted(asked - passed):
            return f"it passes without a pass on {missing[0][:50]}"
    return ""
