"""Writes down which targets work. It runs in the sandbox, so that a worker announces only what works there."""

import json
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path

from opblame.verifier.execution.self_check import PASSED
from opblame.verifier.execution.targets import survey
from opblame.workers.sandbox.confinement import Sandbox
from opblame.workers.sandbox.job_folder import JobFolder


def main(job_folder: JobFolder) -> None:
    sandbox = Sandbox.model_validate_json(job_folder.request.read_bytes())
    states = survey(bool(sandbox.gpu), partial(job_folder.confine, sandbox))
    passed = ":".join(state.self_check for state in states if state.self_check)
    found = {"states": list(map(asdict, states)), "environment": {PASSED: passed}}
    job_folder.report.write_text(json.dumps(found), encoding="utf-8")


if __name__ == "__main__":
    main(JobFolder(Path(sys.argv[1])))
