"""Routing, take-over and retention, step by step."""

from datetime import timedelta

from sqlalchemy import update

from opblame.store import upkeep
from opblame.store.runs import steps as run_steps
from opblame.store.tables import Blob, now
from tests.service.desk import report_of


def claim(desk, run, worker):
    job = desk.row(run).job
    with desk.store.database.write() as session:
        assert run_steps.claim(session, run["id"], job, worker)
    return job


def age_files(desk, days):
    with desk.store.database.write() as session:
        session.execute(update(Blob).values(used_at=now() - timedelta(days=days)))


def test_a_run_goes_only_to_workers_that_can_do_it_and_spares_the_gpu(desk):
    desk.announce("onnxruntime")
    early = desk.start(target="tensorrt")
    assert desk.row(early).queue is None
    desk.announce("onnxruntime", "tensorrt")
    assert desk.row(desk.start()).queue == "verify:onnxruntime"
    upkeep.place_waiting(desk.store)
    assert desk.row(early).queue == "verify:onnxruntime+tensorrt"
    assert desk.row(desk.start(target=["tensorrt", "openvino"])).queue is None


def test_a_worker_that_was_given_up_for_dead_can_change_nothing(desk):
    alive, dead = desk.announce(), desk.announce(seconds=-1)
    kept, lost = desk.start(b"a"), desk.start(b"b")
    claim(desk, kept, alive)
    old_job = claim(desk, lost, dead)
    assert "stopped answering" in desk.get(lost)["progress"]
    upkeep.take_over(desk.store)
    assert (desk.get(kept)["status"], desk.get(lost)["status"]) == ("running", "queued")
    with desk.store.database.write() as session:
        assert run_steps.held(session, lost["id"], old_job) is None


def test_a_run_that_keeps_losing_its_worker_ends_as_an_error(desk):
    desk.announce()
    run = desk.start()
    for _ in range(run_steps.MAX_ATTEMPTS):
        claim(desk, run, desk.announce(seconds=-1))
        upkeep.take_over(desk.store)
    assert desk.get(run)["status"] == "error"
    assert "Its worker died each time" in desk.get(run)["error"]


def test_old_files_go_while_reports_and_the_files_of_waiting_runs_stay(desk):
    old = desk.finish(desk.start(b"old"), report_of(("mask", "Trilu")), reproducers=b"zip")
    waiting = desk.start(b"waiting")
    age_files(desk, 31)
    recent = desk.finish(desk.start(b"recent"), report_of())
    upkeep.tidy(desk.store)

    def is_held(run):
        return desk.api.get(f"/files/{run['files'][0]['sha256']}").status_code == 204

    assert [is_held(run) for run in (old, waiting, recent)] == [False, True, True]
    assert len(desk.objects()) == desk.count(Blob) == 2
    assert desk.api.get(f"/runs/{old['id']}/report").json()["verdict"] == "fail"
    assert "no longer kept" in desk.api.get(f"/runs/{old['id']}/reproducers").text
    assert "Upload it again" in desk.api.post(f"/runs/{old['id']}/rerun").text


def test_what_a_killed_upload_left_is_swept_after_a_day(desk):
    with desk.store.database.write() as session:
        session.add(Blob(key="ab/half"))
    desk.bucket.put("ab/half", b"half a model")
    upkeep.tidy(desk.store)
    assert desk.objects() == ["ab/half"]
    age_files(desk, 2)
    upkeep.tidy(desk.store)
    assert (desk.objects(), desk.count(Blob)) == ([], 0)
