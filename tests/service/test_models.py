"""What is failing now: each model's state, as runs come, are waived, and are deleted."""

import hashlib
import json
import re
from datetime import timedelta
from random import Random

import pytest
from sqlalchemy import event, select

from opblame.store.runs import steps as run_steps
from opblame.store.runs.tables import Run, StoredWaiver
from opblame.store.stats.tables import DayTally, ModelTally, TraitTally, VersionTally
from opblame.store.tables import Project, now
from opblame.verifier.schema.report import Build, Measure
from tests.service.in_process import report_of
from tests.service.test_dashboard import csrf, sign_in
from tests.service.test_failing_ops import finish, with_rows

MAIN = {"branch": "main", "default_branch": "main"}
TRILU = ("mask", "Trilu")


def on(target, *guilty, verdict=None):
    report = report_of(*guilty, verdict=verdict)
    for each in (*report.findings, *report.ops):
        each.target = target
    report.targets[0].name = target
    return report


def failing_now(service, **where):
    return {row["op"]: row["op_failing_now"] for row in service.api.get("/ops", params=where).raise_for_status().json()}


def states(service):
    [model] = service.api.get("/models").raise_for_status().json()
    return {state["target"]: (state["result"], state["since"]["commit"]) for state in model["states"]}


def waive(service, run, client=None, **changes):
    [finding, *_] = service.api.get(f"/runs/{run['id']}/report").json()["findings"]
    wanted = {"run": run["id"], "fingerprint": finding["fingerprint"], "reason": "Reported", "author": "Kim"}
    return (client or service.api).post("/waivers", json=wanted | {"expires": "2999-01-01"} | changes)


def test_a_mended_op_drops_below_one_that_still_fails(service):
    for name in "abc":
        finish(service, report_of(TRILU), name=name, **MAIN)
    finish(service, report_of(("pad", "Pad")), days_ago=60, name="d", **MAIN)
    assert list(failing_now(service, days=7).items()) == [("Trilu", 3), ("Pad", 1)]
    for name in "abc":
        finish(service, report_of(), name=name, **MAIN)
    rows = service.api.get("/ops").json()
    assert [(row["op"], row["failing_now"], row["models"]) for row in rows] == [("Pad", 1, 1), ("Trilu", 0, 3)]


def test_ops_are_ranked_by_distinct_models_over_all_targets(service):
    for number in range(5):
        finish(service, on(["onnxruntime", "openvino", "tensorrt"][number % 3], TRILU), name=f"wide{number}")
    for number in range(3):
        finish(service, report_of(("pad", "Pad")), name=f"deep{number}")
    rows = service.api.get("/ops").json()
    assert [(row["op"], row["failing_now"]) for row in rows] == [("Trilu", 2), ("Trilu", 2), ("Trilu", 1), ("Pad", 3)]


@pytest.mark.parametrize(
    "other",
    [{"branch": "side", "default_branch": "main"}, MAIN | {"pull_request": 7}, MAIN | {"from_fork": "true"}, {}],
)
def test_only_the_default_branch_sets_the_state(service, other):
    finish(service, report_of(TRILU), commit="one", **MAIN)
    finish(service, report_of(), **other)
    assert states(service) == {"onnxruntime": ("fail", "one")}


def test_each_target_has_its_state_and_since_which_commit(service):
    finish(service, on("onnx", TRILU), commit="zero")
    for commit, guilty in [("one", []), ("two", [TRILU]), ("three", [TRILU])]:
        finish(service, on("tensorrt", *guilty), commit=commit)
    finish(service, on("openvino"), commit="four")
    finish(service, on("openvino", TRILU), days_ago=3, commit="late")
    assert states(service) == {"tensorrt": ("fail", "two"), "openvino": ("pass", "four")}


def test_a_repeat_stands_where_its_run_stood(service):
    old, latest = (finish(service, report, **MAIN) for report in (report_of(TRILU), report_of()))
    for run, result in [(old, "pass"), (latest, "fail")]:
        service.finish(service.api.post(f"/runs/{run['id']}/rerun").json(), report_of(TRILU))
        assert states(service)["onnxruntime"][0] == result


def test_a_commit_that_comes_again_stands_where_it_stood(service):
    old = finish(service, report_of(), commit="old", **MAIN)
    broken = finish(service, report_of(TRILU), commit="new", **MAIN)
    finish(service, report_of(), commit="old", **MAIN)
    assert states(service) == {"onnxruntime": ("fail", "new")}
    assert service.start(branch="side")["baseline"] == broken["id"]
    second_try = finish(service, report_of(TRILU), commit="new", **MAIN)
    assert service.get({"id": service.get(second_try)["baseline"]})["commit"] == old["commit"]
    finish(service, report_of(), commit="new", **MAIN)
    assert states(service)["onnxruntime"][0] == "pass"


def break_off(service, content=b"truncated", **fields):
    run = service.start(content, **fields)
    with service.store.database.write() as session:
        run_steps.fail(session.get_one(Run, run["id"]), "It is not a whole ONNX model.")
    return run


def test_a_model_whose_latest_run_has_no_report_does_not_pass(service):
    finish(service, on("tensorrt", TRILU), commit="one", **MAIN)
    good = finish(service, report_of(), commit="one", **MAIN)
    for other in ({"branch": "side"}, MAIN | {"precision": "fp16"}, MAIN | {"target": "openvino"}):
        break_off(service, **other)
    break_off(service, b"weights", **MAIN)
    assert states(service)["onnxruntime"][0] == "pass"

    run = break_off(service, **MAIN)
    assert states(service) == {"onnxruntime": ("incomplete", "one"), "tensorrt": ("fail", "one")}
    page = sign_in(service)[0].get(f"/models/{good['model_id']}").text
    assert f'href="/runs/{run["id"]}">A later run has no report' in page
    service.api.delete(f"/runs/{run['id']}").raise_for_status()
    assert states(service)["onnxruntime"][0] == "pass"
    break_off(service, **MAIN)
    finish(service, report_of(), **MAIN)
    assert states(service)["onnxruntime"][0] == "pass"


def test_a_pass_of_an_earlier_commit_is_shown_as_such(service):
    def behind():
        return {state["target"]: state["behind"] for state in service.api.get("/models").json()[0]["states"]}

    for target in ("tensorrt", "onnxruntime"):
        finish(service, on(target), commit="one", **MAIN)
    assert behind() == {"tensorrt": False, "onnxruntime": False}
    finish(service, report_of(), commit="two", **MAIN)
    assert behind() == {"tensorrt": True, "onnxruntime": False}
    page = sign_in(service)[0].get("/models").text
    assert (page.count("The model has changed since"), page.count("badge behind")) == (1, 1)


@pytest.mark.parametrize(
    ("path", "hint"), [("/?target=onxruntime", "target=onnxruntime"), ("/op?op=trilu", "op=Trilu")]
)
def test_a_slip_in_a_filter_does_not_look_healthy(service, path, hint):
    finish(service, report_of(TRILU))
    page = sign_in(service)[0].get(path).text
    assert f'Did you mean <a href="?{hint}"' in page
    assert "blamed" not in page


def test_a_slip_makes_no_project(service):
    service.make_project("vision")
    api, slip, digest = service.api, {"project": "vison"}, hashlib.sha256(b"x").hexdigest()
    answers = [
        service.post(**slip),
        api.get(f"/files/{digest}", params=slip),
        api.put(f"/files/{digest}", params=slip, content=b"x"),
        api.post("/sweeps", json=slip | {"targets": ["onnxruntime"]}),
        api.post("/endpoints", json=slip | {"url": "https://127.0.0.1/"}),
        api.post("/integrations", json=slip | {"provider": "github", "repository": "a/b", "token": "t"}),
    ]
    assert {(each.status_code, "Did you mean 'vision'?" in each.text) for each in answers} == {(422, True)}
    assert (service.count(Project), service.objects()) == (1, [])


def test_a_retired_model_fails_nothing_until_it_is_back(service):
    path = f"/models/{finish(service, on('tensorrt', TRILU))['model_id']}"
    for retired, count in [(True, 0), (False, 1), (True, 0)]:
        assert service.api.patch(path, json={"retired": retired}).json()["retired"] == retired
        assert failing_now(service) == {"Trilu": count}
    finish(service, report_of())
    assert (service.api.get(path).json()["retired"], list(states(service))) == (False, ["onnxruntime"])


def test_a_waiver_holds_for_its_model_until_it_ends(service):
    run, other = (finish(service, report_of(TRILU), name=name) for name in "ab")
    assert waive(service, run, expires="2001-01-01").status_code == 422
    assert waive(service, run, service.member("speech")).status_code == 404
    waiver = waive(service, run).raise_for_status().json()
    later = finish(service, report_of(TRILU, ("pad", "Pad")), name="a")
    assert [service.get(each)["result"] for each in (run, other, later)] == ["accepted", "fail", "fail"]
    assert failing_now(service) == {"Trilu": 1, "Pad": 1}
    with service.store.database.write() as session:
        session.get_one(StoredWaiver, waiver["id"]).expires = now().date() - timedelta(days=1)
    assert (service.get(run)["result"], failing_now(service)["Trilu"]) == ("fail", 2)
    assert service.api.delete(f"/waivers/{waiver['id']}").status_code == 204
    assert service.api.get("/waivers").json() == []


def test_a_waiver_excuses_nothing_that_was_not_checked(service):
    report = report_of(TRILU)
    report.targets[0].not_checked = ["y: an error may hide another"]
    waive(service, run := finish(service, report))
    assert (service.get(run)["result"], states(service)["onnxruntime"][0]) == ("incomplete", "incomplete")


def test_a_run_brings_its_waivers_and_a_fork_gets_those_of_the_default_branch(service):
    trilu, pad = (json.dumps({"ops": op, "reason": "Reported"}) for op in ("Trilu", "Pad"))
    main = finish(service, report_of(TRILU), waiver=trilu, **MAIN)
    both = {"waiver": [trilu, pad], "pull_request": 7}
    own, fork = (
        finish(service, report_of(TRILU, ("pad", "Pad")), from_fork=is_fork, **both) for is_fork in (False, True)
    )
    assert [(it["result"], it["waived"]) for it in map(service.get, (main, own, fork))] == [
        ("accepted", 1),
        ("accepted", 2),
        ("fail", 1),
    ]
    assert service.api.get(f"/runs/{fork['id']}/waivers").json() == [{"ops": ["Trilu"], "reason": "Reported"}]
    assert [service.post(waiver=text).status_code for text in ("{", '{"reason": "All"}')] == [422, 422]


def test_a_reused_report_does_not_bring_the_earlier_runs_waivers(service):
    service.announce()
    service.finish(service.start(waiver='{"ops": "Trilu", "reason": "Reported"}'), report_of(TRILU))
    again = service.start()
    assert (bool(again["reused_from"]), again["result"]) == (True, "fail")


def totals(service):
    with service.store.database.read() as session:
        tables = (ModelTally, DayTally, TraitTally, VersionTally)
        return [sorted(session.execute(select(*table.__table__.columns)).all()) for table in tables]


def test_deleting_runs_leaves_the_totals_as_if_they_had_never_been(service):
    random = Random(0)

    def add(count):
        for _ in range(count):
            guilty = [(op.lower(), op) for op in random.sample(["Pad", "Resize", "Trilu"], random.randrange(3))]
            report = with_rows(report_of(*guilty), ("Pad", "agrees", f"(float32[{random.randrange(3)}])"))
            report.environment = {"onnxruntime": random.choice(["1.9", "1.10"])}
            where = {"name": random.choice("ab"), "branch": random.choice(["main", "side"]), "default_branch": "main"}
            yield finish(service, report, days_ago=random.randrange(5), **where)

    list(add(8))
    before = totals(service), service.api.get("/ops").json(), service.api.get("/models").json()
    for run in list(add(12)):
        assert service.api.delete(f"/runs/{run['id']}").status_code == 204
    assert (totals(service), service.api.get("/ops").json(), service.api.get("/models").json()) == before


def test_deleting_a_run_takes_its_own_files_and_moves_baselines(service):
    first = service.finish(service.start(b"shared", **MAIN), report_of())
    second = service.finish(service.start(b"shared", **MAIN), report_of(TRILU), reproducers=b"zip")
    waiting = service.start(b"own", branch="side")
    assert service.member("speech").delete(f"/runs/{second['id']}").status_code == 404
    assert len(service.objects()) == 3
    service.api.delete(f"/runs/{second['id']}").raise_for_status()
    assert (len(service.objects()), service.get(waiting)["baseline"], failing_now(service)) == (2, first["id"], {})
    for run in (first, waiting):
        service.api.delete(f"/runs/{run['id']}").raise_for_status()
    assert (service.objects(), service.api.get("/models").json()) == ([], [])
    assert service.api.delete(f"/runs/{first['id']}").status_code == 404


def test_a_models_page_draws_the_trend_of_its_metrics(service):
    for mean in (60.0, "inf", 20.0, 40.0):
        report, figures = report_of(), {"mean": mean, "worst": mean, "quartiles": [mean] * 5, "rows": 1, "samples": 1}
        report.metrics = [Measure(target="onnxruntime", output="y", metric="snr_db", worst_sample="x", **figures)]
        run = finish(service, report, **MAIN)
    page = sign_in(service)[0].get(f"/models/{run['model_id']}").raise_for_status().text
    assert re.findall(r'cy="([\d.]+)%"', page) == ["12.0", "0", "88.0", "50.0"]
    assert "snr_db went from 60.0 to 40.0" in page


def test_findings_with_one_cause_are_one_card_and_are_waived_together(service):
    report = report_of(("a", "If"), ("b", "If"), kind="unsupported")
    for finding in report.findings:
        finding.cause, finding.advice, finding.waiver = "Its branches differ", "Pad them", '[[waivers]]\nops = "If"'
    shapes = {"min_shapes": {"x": [1, 4]}, "opt_shapes": {"x": [2, 4]}, "max_shapes": {"x": [16, 4]}}
    report.targets[0].profiles = [Build(**shapes, declared=True, run_at=["min", "opt"], command="trtexec --onnx=m")]
    report.targets[0].notes = ["The same build: trtexec --onnx=m"]
    run = finish(service, report)
    page = (browser := sign_in(service)[0]).get(f"/runs/{run['id']}")
    once = ["<article", "Its branches differ", "Pad them", "[[waivers]]", "trtexec --onnx=m", "16x4", ">not run<"]
    assert [page.text.count(text) for text in once] == [1] * len(once)
    form = {"run": run["id"], "fingerprint": re.search(r'name="fingerprint" value="(.*?)"', page.text)[1]}
    form |= {"reason": "Known", "author": "Kim", "expires": "2999-01-01", "csrf": csrf(page)}
    browser.post("/waivers", data=form).raise_for_status()
    assert service.get(run)["result"] == "accepted"


def test_what_fails_now_is_found_without_going_through_old_findings(service):
    """It takes one query. PostgreSQL's plan for tables this small says nothing, so only SQLite's is read."""
    database = service.store.database
    finish(service, report_of(TRILU))
    asked = []
    event.listen(database.engine, "before_cursor_execute", lambda *call: asked.append(call[2:4]))
    failing_now(service)
    [(statement, values)] = [each for each in asked if "model_states" in each[0]]
    if database.file:
        with database.engine.connect() as connection:
            plan = [row[-1] for row in connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}", values)]
        assert not [step for step in plan if step.startswith("SCAN finding")]
