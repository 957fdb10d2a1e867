"""Sweeps on real workers, and what a worker makes of the files that a part's job leaves."""

import json
import subprocess
import sys

import pytest

from opblame.verifier.schema.errors import InternalError
from opblame.verifier.schema.report import Finding
from opblame.verifier.schema.sweep import CaseResult, SweepOptions, SweepReport, SweptTarget
from opblame.workers.jobs.results import read_part
from opblame.workers.sandbox.job_folder import JobFolder, PartRequest
from tests.service.deployment import OPBLAME, freeze_job, is_gone
from tests.service.waiting import HUNG_SECONDS, wait_for

ASKED = ["--target=planted", "--suite=onnx", "--op=Softsign", "--op=Relu"]
TARGET = SweptTarget(name="onnxruntime", version="1")
CASE = CaseResult(case="a", suite="onnx", op="Add", target="onnxruntime", version="1", outcome="right")
ERROR = Finding(severity="error", target="onnxruntime", stage="execute", kind="values", nodes=[], ops=[], message="")


@pytest.mark.slow
def test_two_workers_share_a_sweep_and_one_is_killed(deployment, tmp_path):
    deployment.environment["OPBLAME_WORKER_TIMEOUT_SECONDS"] = "5"
    workers = [deployment.worker(), deployment.worker()]
    deployment.serve("--no-worker")
    wait_for(lambda: len(deployment.workers()) == 2, "the workers")
    client = deployment.start([*OPBLAME, "sweep", *ASKED, f"--server={deployment.url}", "--json=r.json", "--repro=out"])
    worker, job = freeze_job(*workers)
    worker.kill()
    assert client.wait(HUNG_SECONDS) == 1
    assert is_gone(job)
    assert "Taking over from a dead worker" in deployment.log.read_text()

    [sweep], report = deployment.api.get("/sweeps").json(), json.loads((tmp_path / "r.json").read_text())
    assert (sweep["parts"], sweep["parts_done"], sweep["results"][0]["not_checked"]) == (2, 2, [])
    assert {case["op"] for case in report["cases"]} == {"Softsign", "Relu"}
    wrong = [case for case in report["cases"] if case["outcome"] == "wrong"]
    assert {case["op"] for case in wrong} == {"Softsign"}
    folder = tmp_path / "out" / wrong[-1]["reproducer"]
    shown = subprocess.run([sys.executable, "repro.py"], cwd=folder, capture_output=True, text=True, check=False)
    assert (shown.returncode, shown.stderr.count("Traceback")) == (1, 0), shown


@pytest.mark.slow
def test_finished_parts_outlast_a_restart_and_a_failing_part_is_not_checked(deployment):
    server, worker = deployment.serve("--no-worker"), deployment.worker()
    wanted = {"targets": ["onnxruntime"], "suites": ["onnx"], "ops": ["Trilu", "Relu"]}
    path = deployment.api.post("/sweeps", json=wanted).headers["location"].removeprefix("/api/v1")
    first = wait_for(lambda: deployment.api.get(path).json()["results"], "the first part", pause=0.02)
    for process in (worker, server):
        process.kill()
        process.wait()
    deployment.serve(run_seconds=0.1, worker_timeout_seconds=5)
    sweep = wait_for(lambda: (now := deployment.api.get(path).json())["finished_at"] and now, "the sweep", pause=0.2)
    [result] = sweep["results"]
    assert (sweep["verdict"], sweep["parts_failed"], result["cases"]) == ("incomplete", 1, first[0]["cases"])
    assert "OPBLAME_RUN_SECONDS" in " ".join(result["not_checked"])


@pytest.mark.parametrize(
    ("change", "flaw"),
    [
        ({"parts": [9]}, "another part"),
        ({"targets": [TARGET, SweptTarget(name="openvino")]}, "not asked for"),
        ({"targets": [SweptTarget(name="onnxruntime", version="2"), TARGET]}, "two versions"),
        ({"cases": [CASE.model_copy(update={"version": "2"})]}, "no listed version"),
        ({"cases": [CASE, CASE]}, "twice"),
        ({"findings": [ERROR]}, "no case is wrong"),
        ({"cases": [CASE.model_copy(update={"op": "é" * 600})]}, "too long"),
        ({"cases": [CASE.model_copy(update={"reproducer": "../up"})]}, "leads out"),
        ({"cases": [CASE.model_copy(update={"reproducer": "a/b"})]}, "not a plain name"),
        ({"cases": [CASE.model_copy(update={"reproducer": "linked"})]}, "is missing"),
    ],
)
def test_what_a_parts_job_wrote_is_checked(tmp_path, change, flaw):
    job_folder, request = JobFolder(tmp_path).make(), PartRequest(options=SweepOptions(targets=["onnxruntime"]), part=8)
    sound = SweepReport(parts=[8], targets=[TARGET], cases=[CASE])
    job_folder.report.write_text(sound.model_dump_json())
    assert read_part(job_folder, 0, request) == sound
    job_folder.reproducer(0).symlink_to(job_folder.report)
    job_folder.report.write_text(sound.model_copy(update=change).model_dump_json())
    with pytest.raises(InternalError, match=flaw):
        read_part(job_folder, 0, request)
