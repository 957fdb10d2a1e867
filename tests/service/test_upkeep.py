"""Routing, take-over and retention, step by step."""

from datetime import timedelta

from sqlalchemy import update

from opblame.store import upkeep
from opblame.store.runs import steps as run_steps
from opblame.store.tables import Blob, now
from tests.service.in_process import report_of


def claim(service, run, worker):
    job = service.row(run).job
    with service.store.database.write() as session:
        assert run_steps.claim(session, run["id"], job, worker)
    return job


def age_files(service, days):
    with service.store.database.write() as session:
        session.execute(update(Blob).values(used_at=now() - timedelta(days=days)))


def test_a_run_goes_only_to_workers_that_can_do_it_and_spares_the_gpu(service):
    service.announce("onnxruntime")
    early = service.start(target="tensorrt")
    assert service.row(early).queue is None
    service.announce("onnxruntime", "tensorrt")
    assert service.row(service.start()).queue == "verify:onnxruntime"
    upkeep.place_waiting(service.store)
    assert service.row(early).queue == "verify:onnxruntime+tensorrt"
    assert service.row(service.start(target=["tensorrt", "openvino"])).queue is None


def test_a_worker_that_was_given_up_for_dead_can_change_nothing(service):
    alive, dead = service.announce(), service.announce(seconds=-1)
    kept, lost = service.start(b"a"), service.start(b"b")
    claim(service, kept, alive)
    old_job = claim(service, lost, dead)
    assert "stopped answering" in service.get(lost)["progress"]
    upkeep.take_over(service.store)
    assert (service.get(kept)["status"], service.get(lost)["status"]) == ("running", "queued")
    with service.store.database.write() as session:
        assert run_steps.held(session, lost["id"], old_job) is None


def test_a_run_that_keeps_losing_its_worker_ends_as_an_error(service):
    service.announce()
    run = service.start()
    for _ in range(run_steps.MAX_ATTEMPTS):
        claim(service, run, service.announce(seconds=-1))
        upkeep.take_over(service.store)
    assert service.get(run)["status"] == "error"
    assert "Its worker died each time" in service.get(run)["error"]


def test_old_files_go_while_reports_and_the_files_of_waiting_runs_stay(service):
    old = service.finish(service.start(b"old"), report_of(("mask", "Trilu")), reproducers=b"zip")
    waiting = service.start(b"waiting")
    age_files(service, 31)
    recent = service.finish(service.start(b"recent"), report_of())
    upkeep.tidy(service.store)

    def is_held(run):
        return service.api.get(f"/files/{run['files'][0]['sha256']}").status_code == 204

    assert [is_held(run) for run in (old, waiting, recent)] == [False, True, True]
    assert len(service.objects()) == service.count(Blob) == 2
    assert service.api.get(f"/runs/{old['id']}/report").json()["verdict"] == "fail"
    assert "no longer kept" in service.api.get(f"/runs/{old['id']}/reproducers").text
    assert "Upload it again" in service.api.post(f"/runs/{old['id']}/rerun").text


def test_what_a_killed_upload_left_is_swept_after_a_day(service):
    with service.store.database.write() as session:
        session.add(Blob(key="ab/half"))
    service.bucket.put("ab/half", b"half a model")
    upkeep.tidy(service.store)
    assert service.objects() == ["ab/half"]
    age_files(service, 2)
    upkeep.tidy(service.store)
    assert (service.objects(), service.count(Blob)) == ([], 0)
