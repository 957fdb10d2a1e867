"""Writes down which targets work. It runs in the sandbox, so that a worker announces only what works there."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path

from opblame.verifier.execution.targets import survey
from opblame.workers.sandbox.job_folder import JobFolder


def main(job_folder: JobFolder) -> None:
    states = survey(gpu=bool(os.environ.get("CUDA_VISIBLE_DEVICES")))
    job_folder.report.write_text(json.dumps(list(map(asdict, states))), encoding="utf-8")


if __name__ == "__main__":
    main(JobFolder(Path(sys.argv[1])))
