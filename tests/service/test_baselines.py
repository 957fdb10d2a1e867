"""Where a run comes from, and which run is its baseline."""

import pytest

from tests.service.in_process import report_of

MAIN = {"repository": "acme/nets", "branch": "main", "default_branch": "main"}
PULL = MAIN | {"branch": "wider", "pull_request": 7, "commit": "c0ffee"}


def test_a_run_and_its_rerun_keep_their_origin(service):
    run = service.start(**PULL)
    again = service.api.post(f"/runs/{run['id']}/rerun").json()
    for each in (service.get(run), again):
        assert each.items() >= (PULL | {"name": "model.onnx", "baseline": None}).items()


def test_the_baseline_is_the_last_earlier_report_on_the_default_branch(service):
    first = service.finish(service.start(**MAIN), report_of())
    second = service.start(**MAIN)
    run = service.start(**PULL)
    assert run["baseline"] == first["id"]
    service.finish(second, report_of())
    service.finish(service.start(**MAIN), report_of())
    service.finish(run, report_of())
    assert [service.get(each)["baseline"] for each in (first, second, run)] == [None, first["id"], second["id"]]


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
def test_no_other_run_is_a_baseline(service, other):
    service.finish(service.start(**MAIN | other), report_of())
    assert service.start(**PULL)["baseline"] is None


def test_running_an_old_commit_again_leaves_the_baseline(service):
    old = service.finish(service.start(**MAIN), report_of(("mask", "Trilu")))
    mended = service.finish(service.start(**MAIN), report_of())
    service.finish(service.api.post(f"/runs/{old['id']}/rerun").json(), report_of(("mask", "Trilu")))
    assert service.start(**PULL)["baseline"] == mended["id"]


def test_a_reused_report_gets_its_own_baseline(service):
    service.announce()
    first = service.finish(service.start(**MAIN), report_of())
    run = service.start(**PULL)
    assert (run["reused_from"], run["baseline"], run["branch"]) == (first["id"], first["id"], "wider")


def test_an_idempotency_key_is_for_one_origin(service):
    key = {"Idempotency-Key": "once"}
    assert service.start(headers=key, **PULL)["id"] == service.start(headers=key, **PULL)["id"]
    assert service.post(headers=key, **MAIN).status_code == 409


def test_findings_are_new_known_or_fixed_against_the_baseline_or_any_run(service):
    def compared(run, **where):
        found = service.api.get(f"/runs/{run['id']}/comparison", params=where).raise_for_status().json()
        return found.pop("baseline"), {key: [each["ops"][0] for each in found[key]] for key in found if found[key]}

    main = service.finish(service.start(**MAIN), report_of(("mask", "Trilu"), ("pool", "MaxPool")))
    run = service.finish(service.start(**PULL), report_of(("renamed", "Trilu"), ("zoom", "Resize")))
    assert compared(main) == (None, {"new": ["Trilu", "MaxPool"]})
    assert compared(run) == (main["id"], {"new": ["Resize"], "known": ["Trilu"], "fixed": ["MaxPool"]})
    assert compared(main, baseline=run["id"])[1]["fixed"] == ["Resize"]
    theirs = service.finish(service.start(project="speech"), report_of())
    member = service.member("default")
    assert member.get(f"/runs/{run['id']}/comparison", params={"baseline": theirs["id"]}).status_code == 404
