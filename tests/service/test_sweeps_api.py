"""A sweep's life in the store and the API, step by step."""

import io
import zipfile

import pytest
from prometheus_client.parser import text_string_to_metric_families

from opblame.store import upkeep
from opblame.store.runs import steps as run_steps
from opblame.store.sweeps import steps as sweep_steps
from opblame.store.sweeps.tables import SweepCase, SweepPart, SweptVersion
from tests.service.swept import finish, get, parts, start, swept
from tests.service.test_upkeep import age_files


def claim(service, part, worker):
    with service.store.database.write() as session:
        assert sweep_steps.claim(session, part.id, session.get_one(SweepPart, part.id).job, worker)


def test_a_sweep_counts_its_parts_and_ends_with_the_last(service):
    worker, sweep = service.announce("onnxruntime", "openvino"), start(service, "onnxruntime", "openvino")
    first, second, *rest = parts(service, sweep)
    assert (sweep["status"], first.target, second.target) == ("queued", "onnxruntime", "openvino")
    finish(service, first, cases={"Gather/plain": "right", "Gather/empty": "wrong"})
    claim(service, second, worker)
    under_way = get(service, sweep)
    assert (under_way["status"], under_way["progress"]) == ("running", f"1 of {sweep['parts']} parts done, 1 running")
    assert under_way["results"][0]["cases"] == {"right": 1, "wrong": 1}
    assert service.api.get(f"/sweeps/{sweep['id']}/report").status_code == 409

    for part in (second, *rest):
        finish(service, part, cases={f"Op{part.number}/plain": "right"})
    [ended] = service.api.get("/sweeps", params={"status": "done"}).json()
    assert (ended["verdict"], [each["verdict"] for each in ended["results"]]) == ("fail", ["fail", "pass"])
    assert len(get(service, sweep, "/report")["cases"]) == sweep["parts"] + 1
    assert service.api.post(f"/sweeps/{sweep['id']}/cancel").status_code == 409


def test_each_reproducer_comes_as_a_zip_of_its_own(service):
    sweep = swept(service, "onnxruntime", "1.0", {"Gather/a": "wrong", "Gather/b": "wrong", "Gather/c": "wrong"})
    for case in get(service, sweep, "/report")["cases"]:
        content = service.api.get(f"/sweeps/{sweep['id']}/reproducers/{case['reproducer']}").content
        assert zipfile.ZipFile(io.BytesIO(content)).namelist() == [f"{case['reproducer']}/repro.py"]
    assert service.api.get(f"/sweeps/{sweep['id']}/reproducers/other").status_code == 404


def test_a_part_goes_only_to_a_worker_that_announces_its_target(service):
    longest = "t" * 32 + "@" + "c" * 31
    service.announce("onnxruntime")
    service.announce("onnxruntime@old", longest, seconds=-1)
    sweep = start(service, "onnxruntime", "onnxruntime@old", longest)
    assert {(part.target, part.queue) for part in parts(service, sweep) if part.queue} == {
        ("onnxruntime", "verify:onnxruntime")
    }
    assert "Waiting for a worker that can run onnxruntime@old" in sweep["progress"]
    service.announce("onnxruntime@old", longest)
    upkeep.place_waiting(service.store)
    assert all(part.target in part.queue for part in parts(service, sweep))
    finish(service, parts(service, sweep, target=longest)[0], cases={"Gather/a": "right"})
    assert get(service, sweep)["results"][0]["target"] == longest


def test_pytorchs_probes_go_to_a_worker_that_has_pytorch(service):
    service.announce("onnxruntime")
    service.announce("onnxruntime", "pt2")
    assert {part.queue for part in parts(service, start(service, suites=["aten"]))} == {"verify:onnxruntime+pt2"}


def test_runs_go_before_parts_and_a_later_sweep_need_not_wait_for_a_whole_one(service):
    service.announce()
    long, short, run = start(service), start(service, ops=["Gather"]), service.start()
    priorities = {job.workflow_id: job.priority for job in service.store.queues.client.list_workflows()}
    of_long, of_short = ([priorities[part.job] for part in parts(service, sweep)] for sweep in (long, short))
    assert priorities[service.row(run).job] < min(of_long) == of_short[0] < of_long[1]


def test_a_worker_of_a_new_kind_gets_its_share(service):
    service.announce("onnxruntime")
    sweep = start(service)
    service.announce("onnxruntime", "openvino")
    upkeep.place_waiting(service.store)
    jobs = [part.job for part in parts(service, sweep)]
    assert len(parts(service, sweep, queue="verify:onnxruntime")) == sweep["parts"] // 2
    upkeep.place_waiting(service.store)
    assert [part.job for part in parts(service, sweep)] == jobs


def test_a_part_that_keeps_failing_is_not_checked(service):
    service.announce()
    sweep = start(service)
    doomed, *others = parts(service, sweep)
    for part in others:
        finish(service, part, cases={f"Op{part.number}/plain": "right"})
    for _ in range(run_steps.MAX_ATTEMPTS):
        claim(service, doomed, service.announce(seconds=-1))
        upkeep.take_over(service.store)
    ended, [target] = get(service, sweep), get(service, sweep, "/report")["targets"]
    assert (ended["status"], ended["verdict"], ended["parts_failed"]) == ("done", "incomplete", 1)
    assert "Its worker died each time" in target["not_checked"][0]


def test_parts_that_ran_on_different_versions_stay_apart_and_neither_passes(service):
    sweep = start(service)
    for part in parts(service, sweep):
        finish(service, part, "2.0" if part.turn else "1.0", {f"Op{part.number}/plain": "right"})
    old, new = get(service, sweep)["results"]
    assert (old["version"], old["cases"], new["version"]) == ("1.0", {"right": 1}, "2.0")
    assert (old["verdict"], new["verdict"]) == ("incomplete", "incomplete")
    assert "1 of the parts ran only on 1.0" in new["not_checked"][0]


def test_a_target_with_no_case_does_not_pass(service):
    sweep = start(service, "onnxruntime", "openvino", ops=["Gather"])
    for part in parts(service, sweep):
        finish(service, part, cases={"Gather/plain": "right"} if part.target == "openvino" else {})
    assert get(service, sweep)["verdict"] == "incomplete"


def test_a_misspelt_op_among_right_ones_does_not_pass(service):
    sweep = start(service, ops=["gather", "Trliu"])
    for part in parts(service, sweep):
        finish(service, part, cases={} if part.turn else {"Gather/plain": "right"})
    [result] = get(service, sweep)["results"]
    assert (result["verdict"], result["not_checked"][0][:24]) == ("incomplete", "No case of Trliu was run")


def test_cancelling_keeps_what_is_done_and_disowns_the_jobs(service):
    worker, sweep = service.announce(), start(service)
    done, running, *_ = parts(service, sweep)
    finish(service, done, cases={"Gather/plain": "right"})
    claim(service, running, worker)
    for _ in range(2):
        assert service.api.post(f"/sweeps/{sweep['id']}/cancel").json()["status"] == "cancelled"
    report = get(service, sweep, "/report")
    assert (report["verdict"], len(report["cases"])) == ("incomplete", 1)
    with service.store.database.write() as session:
        assert sweep_steps.held(session, running.id, running.job) is None


def test_deleting_a_sweep_stops_it_and_leaves_nothing(service):
    service.announce()
    sweep = start(service)
    done, waiting, *_ = parts(service, sweep)
    finish(service, done, cases={"Gather/empty": "wrong"})
    assert [service.api.delete(f"/sweeps/{sweep['id']}").status_code for _ in range(2)] == [204, 404]
    with service.store.database.write() as session:
        assert sweep_steps.held(session, waiting.id, waiting.job) is None
    upkeep.tidy(service.store)
    assert [service.objects(), *map(service.count, (SweepPart, SweepCase, SweptVersion))] == [[], 0, 0, 0]


def test_reproducers_are_kept_while_the_matrix_shows_their_sweep(service):
    displaced, standing = (swept(service, "onnxruntime", "1.0", {"Gather/a": "wrong"}) for _ in range(2))
    age_files(service, 31)
    upkeep.tidy(service.store)
    old, new = (service.api.get(f"/sweeps/{it['id']}/reproducers/onnxruntime-Gather-a") for it in (displaced, standing))
    assert (old.status_code, new.status_code, get(service, displaced, "/report")["verdict"]) == (404, 200, "fail")


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"targets": []}, "at least 1"),
        ({"targets": ["onnxruntme"]}, "Did you mean onnxruntime?"),
        ({"targets": ["onnxruntime@gone"]}, "No worker has announced"),
        ({"targets": [f"target{number}" for number in range(17)]}, "at most 16"),
        ({"suites": ["nodes"]}, "'node'"),
        ({"ops": ["Gather, Add"]}, "Write an op's name"),
        ({"targets": ["torch-tensorrt-network"], "ops": ["Gather"]}, "leave no case"),
        ({"op": ["Gather"]}, "'op'"),
    ],
)
def test_a_bad_request_starts_nothing(service, change, advice):
    response = service.api.post("/sweeps", json={"targets": ["onnxruntime"]} | change)
    assert (response.status_code, advice in response.text, service.api.get("/sweeps").json()) == (422, True, [])


def test_a_repeated_request_gives_the_same_sweep(service):
    def post(*ops):
        return service.api.post(
            "/sweeps", json={"targets": ["onnxruntime"], "ops": ops}, headers={"Idempotency-Key": "k"}
        )

    assert post("Add").json()["id"] == post("Add").json()["id"]
    assert post("Mul").status_code == 409


def test_the_limit_on_sweeps_holds_up_neither_runs_nor_other_projects(service, configure):
    configure(max_active_sweeps=1, max_queued_runs=1)
    start(service)
    refused = service.api.post("/sweeps", json={"targets": ["onnxruntime"]})
    assert (refused.status_code, "OPBLAME_MAX_ACTIVE_SWEEPS" in refused.text) == (429, True)
    assert start(service, project="vision")["status"] == service.start()["status"] == "queued"


def test_a_sweep_is_its_projects_alone(service):
    sweep = swept(service, "onnxruntime", "1.0", {"Gather/a": "wrong"}, project="vision")
    reader, stranger, path = service.member("vision", "read"), service.member("speech"), f"/sweeps/{sweep['id']}"
    for end in ("", "/report", "/reproducers/onnxruntime-Gather-a"):
        assert [client.get(path + end).status_code for client in (reader, stranger)] == [200, 404]
    for method, address in [("POST", f"{path}/cancel"), ("DELETE", path)]:
        assert [client.request(method, address).status_code for client in (reader, stranger)] == [403, 404]
    assert [len(client.get("/sweeps").json()) for client in (reader, stranger)] == [1, 0]
    wanted = {"targets": ["onnxruntime"], "project": "vision"}
    assert [client.post("/sweeps", json=wanted).status_code for client in (reader, stranger)] == [403, 403]


def test_metrics_count_sweeps_and_the_parts_that_no_worker_serves(service):
    sweep = start(service)
    families = text_string_to_metric_families(service.api.get("http://testserver/metrics").text)
    values = {(it.name, *it.labels.values()): it.value for family in families for it in family.samples}
    assert values["opblame_sweeps", "queued"] == 1
    assert values["opblame_sweep_parts", "queued"] == values[("opblame_sweep_parts_without_worker",)] == sweep["parts"]
