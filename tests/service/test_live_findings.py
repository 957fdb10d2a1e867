"""What a running job has found so far, and a report that a limit cut short."""

from opblame.store.runs import steps as run_steps
from opblame.store.runs.tables import Run
from opblame.verifier.schema.report import Timing
from tests import models
from tests.service.deployment import Deployment
from tests.service.in_process import report_of
from tests.service.test_dashboard import sign_in
from tests.service.test_models import MAIN, TRILU, failing_now
from tests.service.waiting import wait_for


def running(service, *guilty):
    worker, run = service.announce(), service.start(**MAIN)
    with service.store.database.write() as session:
        row = run_steps.claim(session, run["id"], service.row(run).job, worker)
        run_steps.watch(row, 0.4, report_of(*guilty).findings)
    return run


def found(service, run):
    return [finding["ops"][0] for finding in service.api.get(f"/runs/{run['id']}/found").raise_for_status().json()]


def test_findings_are_shown_as_they_are_found_and_count_nowhere(service):
    run = running(service, ("<script>\0", "Pad"), TRILU)
    assert (found(service, run), service.get(run)["share"], failing_now(service)) == (["Pad", "Trilu"], 0.4, {})
    assert service.member("speech").get(f"/runs/{run['id']}/found").status_code == 404
    page = sign_in(service)[0].get(f"/runs/{run['id']}").text
    assert [text in page for text in ("Found so far", "&lt;script&gt;", "40%", "Waive")] == [True, True, True, False]
    service.finish(run, report_of(TRILU))
    assert (found(service, run), service.get(run)["share"]) == (["Trilu"], None)


def test_another_attempt_starts_with_none(service):
    run = running(service, TRILU)
    with service.store.database.write() as session:
        run_steps.retry(service.store, session, session.get_one(Run, run["id"]), "Its worker died.")
    assert (found(service, run), service.get(run)["share"]) == ([], None)
    worker = service.announce()
    with service.store.database.write() as session:
        assert run_steps.claim(session, run["id"], service.row(run).job, worker)
    assert (found(service, run), service.get(run)["share"]) == ([], None)


def test_a_stopped_run_says_so_and_where_its_time_went_and_is_no_baseline(service):
    whole, report = service.finish(service.start(**MAIN), report_of(TRILU)), report_of(verdict="incomplete")
    report.stopped = "The run was stopped by its time limit of 60 s."
    report.timings = [Timing(stage="ops", target="onnxruntime", seconds=59.5)]
    run = service.finish(service.start(b"large", **MAIN), report)
    page = sign_in(service)[0].get(f"/runs/{run['id']}").text
    assert [text in page for text in (report.stopped, "Where the time went", "59.5 s")] == [True] * 3
    assert (service.get(run)["stopped"], service.start(branch="side")["baseline"]) == (True, whole["id"])


def test_a_real_job_tells_its_finding_while_it_runs(tmp_path, new_backing):
    nodes = "wrong = Tanh(x) fused = Cos(wrong) stalls_fused = Sin(fused) y = Abs(stalls_fused)"
    model = models.save(tmp_path, "m.onnx", models.parse(f"g (float[2,4] x) => (float[2,4] y) {{ {nodes} }}"))
    with Deployment(tmp_path, new_backing()) as deployment:
        deployment.serve()
        wait_for(lambda: deployment.api.get("/workers").json(), "the worker")
        run = deployment.upload(model, target="planted")
        [finding] = wait_for(lambda: deployment.api.get(f"/runs/{run}/found").json(), "the first finding")
        shown = deployment.run(run)
    assert (finding["nodes"], shown["status"], 0 < shown["share"] < 1) == (["wrong"], "running", True)
