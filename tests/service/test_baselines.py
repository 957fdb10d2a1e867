"""Where a run comes from, and which run is its baseline."""

import pytest

from tests.service.desk import report_of

MAIN = {"repository": "acme/nets", "branch": "main", "default_branch": "main"}
PULL = MAIN | {"branch": "wider", "pull_request": 7, "commit": "c0ffee"}


def test_a_run_and_its_rerun_keep_their_origin(desk):
    run = desk.start(**PULL)
    again = desk.api.post(f"/runs/{run['id']}/rerun").json()
    for each in (desk.get(run), again):
        assert each.items() >= (PULL | {"name": "model.onnx", "baseline": None}).items()


def test_the_baseline_is_the_last_earlier_report_on_the_default_branch(desk):
    first = desk.finish(desk.start(**MAIN), report_of())
    second = desk.start(**MAIN)
    run = desk.start(**PULL)
    assert run["baseline"] == first["id"]
    desk.finish(second, report_of())
    desk.finish(desk.start(**MAIN), report_of())
    desk.finish(run, report_of())
    assert [desk.get(each)["baseline"] for each in (first, second, run)] == [None, first["id"], second["id"]]


@pytest.mark.parametrize(
    "other",
    [
        {"name": "other.onnx"},
        {"project": "speech"},
        {"repository": "acme/else"},
        {"precision": "fp16"},
        {"branch": "wider"},
        {"pull_request": 3},
        {"branch": "", "default_branch": ""},
    ],
    ids=str,
)
def test_no_other_run_is_a_baseline(desk, other):
    desk.finish(desk.start(**MAIN | other), report_of())
    assert desk.start(**PULL)["baseline"] is None


def test_running_an_old_commit_again_leaves_the_baseline(desk):
    old = desk.finish(desk.start(**MAIN), report_of(("mask", "Trilu")))
    mended = desk.finish(desk.start(**MAIN), report_of())
    desk.finish(desk.api.post(f"/runs/{old['id']}/rerun").json(), report_of(("mask", "Trilu")))
    assert desk.start(**PULL)["baseline"] == mended["id"]


def test_a_reused_report_gets_its_own_baseline(desk):
    desk.announce()
    first = desk.finish(desk.start(**MAIN), report_of())
    run = desk.start(**PULL)
    assert (run["reused_from"], run["baseline"], run["branch"]) == (first["id"], first["id"], "wider")


def test_an_idempotency_key_is_for_one_origin(desk):
    key = {"Idempotency-Key": "once"}
    assert desk.start(headers=key, **PULL)["id"] == desk.start(headers=key, **PULL)["id"]
    assert desk.post(headers=key, **MAIN).status_code == 409


def test_findings_are_new_known_or_fixed_against_the_baseline_or_any_run(desk):
    def compared(run, **where):
        found = desk.api.get(f"/runs/{run['id']}/comparison", params=where).raise_for_status().json()
        return found.pop("baseline"), {key: [each["ops"][0] for each in found[key]] for key in found if found[key]}

    main = desk.finish(desk.start(**MAIN), report_of(("mask", "Trilu"), ("pool", "MaxPool")))
    run = desk.finish(desk.start(**PULL), report_of(("renamed", "Trilu"), ("zoom", "Resize")))
    assert compared(main) == (None, {"new": ["Trilu", "MaxPool"]})
    assert compared(run) == (main["id"], {"new": ["Resize"], "known": ["Trilu"], "fixed": ["MaxPool"]})
    assert compared(main, baseline=run["id"])[1]["fixed"] == ["Resize"]
    theirs = desk.finish(desk.start(project="speech"), report_of())
    member = desk.member("default")
    assert member.get(f"/runs/{run['id']}/comparison", params={"baseline": theirs["id"]}).status_code == 404
