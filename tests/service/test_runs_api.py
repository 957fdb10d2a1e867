"""Starting, reading, cancelling and repeating runs."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from opblame.store.runs.tables import Run
from opblame.store.tables import Blob
from tests.service.in_process import report_of

WEIGHTS = hashlib.sha256(b"weights").hexdigest()


def test_a_form_becomes_a_queued_run_with_its_files_and_options(service):
    files = [
        ("model", ("C:/models/é m.onnx", b"weights")),
        ("converted", ("c.onnx", b"c")),
        ("inputs", ("a.npz", b"a")),
        ("inputs", ("a.npz", b"b")),
    ]
    fields = {"target": ["onnxruntime", "openvino"], "precision": "fp16", "project": "vision", "shape": "x=2x3"}
    service.make_project("vision")
    response = service.api.post("/runs", files=files, data=fields)
    run = response.json()
    assert (response.status_code, response.headers["location"]) == (202, f"/api/v1/runs/{run['id']}")
    assert (run["status"], run["verdict"], run["project"], run["model"]) == ("queued", None, "vision", "é m.onnx")
    assert (run["options"]["targets"], run["options"]["shapes"]) == (["onnxruntime", "openvino"], {"x": [[2, 3]]})
    assert [file["role"] for file in run["files"]] == ["model", "converted", "inputs", "inputs"]
    assert run["files"][0]["sha256"] == WEIGHTS
    assert len(service.objects()) == 4


def test_a_form_takes_steps_and_feeds(service):
    options = service.start(steps="4", feed=["h_out=h", "Identity:0=c:0"])["options"]
    assert (options["steps"], options["feed"]) == (4, {"h_out": "h", "Identity:0": "c:0"})
    assert "OUTPUT=INPUT" in service.post(feed="h_out").json()["detail"]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"targets": "tensorrt"}, "no field 'targets'"),
        ({"target": "tensorflow"}, "tensorrt-network"),
        ({"precision": "int3"}, "'fp16'"),
        ({"precision": ["fp16", "fp32"]}, "only once"),
        ({"project": "../other"}, "project"),
        ({"shape": "x=two"}, "NAME=DIMS"),
        ({"atol": "nan"}, "atol"),
        ({"converted": "converted.onnx"}, "-F converted=@FILE"),
        ({"shape": "x" * 5000}, "over 4096 bytes"),
    ],
)
def test_a_bad_field_is_named_and_nothing_is_kept(service, fields, words):
    parts = [("model", ("model.onnx", b"weights"))]
    for name, values in fields.items():
        parts += [(name, (None, value)) for value in (values if isinstance(values, list) else [values])]
    response = service.api.post("/runs", files=parts)
    assert response.status_code == 422
    assert words in response.json()["detail"]
    assert (service.count(Run), service.count(Blob), service.objects()) == (0, 0, [])


@pytest.mark.parametrize("name", ["../weights.bin", "/tmp/weights.bin", "model.onnx", "model.onnx/weights", "w" * 300])
def test_external_data_must_lie_beside_the_model(service, name):
    response = service.api.post("/runs", files={"model": ("model.onnx", b"m"), "model_data": (name, b"w")})
    assert (response.status_code, service.objects()) == (422, [])


def test_a_body_that_is_no_whole_form_is_refused(service):
    cut = b'--b\r\nContent-Disposition: form-data; name="model"; filename="m.onnx"\r\n\r\nhalf a mod'
    form = {"Content-Type": "multipart/form-data; boundary=b"}
    assert service.api.post("/runs", content=cut, headers=form).status_code == 400
    assert service.api.post("/runs", json={"model": "m.onnx"}).status_code == 415
    assert "model is missing" in service.api.post("/runs", files={"target": (None, "onnxruntime")}).text
    assert (service.count(Run), service.objects()) == (0, [])


def test_an_upload_past_the_limit_is_refused_whether_or_not_it_declares_its_size(service, configure):
    configure(max_upload_bytes="1KiB")
    declared = service.post(bytes(2000))
    undeclared = service.api.put(f"/files/{WEIGHTS}", content=iter([bytes(600)] * 4))
    assert (declared.status_code, undeclared.status_code, service.objects()) == (413, 413, [])
    assert "OPBLAME_MAX_UPLOAD_BYTES" in declared.text


def test_a_full_queue_refuses_new_runs_but_answers_a_retry(service, configure):
    configure(max_queued_runs=1)
    first = service.start(headers={"Idempotency-Key": "k"})
    refused = service.post(b"other")
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "5")
    assert service.start(headers={"Idempotency-Key": "k"})["id"] == first["id"]
    assert len(service.objects()) == 1


def test_retries_with_one_idempotency_key_make_one_run_even_at_once(service):
    key = {"Idempotency-Key": "build-7"}
    with ThreadPoolExecutor(8) as threads:
        ids = set(threads.map(lambda _: service.start(headers=key)["id"], range(8)))
    assert (len(ids), service.count(Run), len(service.objects())) == (1, 1, 1)
    assert service.post(b"another model", headers=key).status_code == 409


def test_content_is_stored_once_and_can_be_named_by_its_hash(service):
    by_hash = {"model": (None, f"sha256:{WEIGHTS}/model.onnx")}
    assert service.api.get(f"/files/{WEIGHTS}").status_code == 404
    assert service.api.post("/runs", files=by_hash).status_code == 409
    assert service.api.put(f"/files/{WEIGHTS}", content=b"not the weights").status_code == 422
    assert service.api.put(f"/files/{WEIGHTS}", content=b"weights").status_code == 204
    assert service.api.get(f"/files/{WEIGHTS}").status_code == 204
    assert service.api.post("/runs", files=by_hash).json()["files"][0]["size"] == len(b"weights")
    service.start(b"weights")
    assert len(service.objects()) == 1


def test_a_run_says_what_it_waits_for(service):
    run = service.start(target="tensorrt")
    assert "Waiting for a GPU worker that can run tensorrt. No worker is ready" in run["progress"]
    service.announce("onnxruntime", problems={"tensorrt": "no CUDA device"})
    assert service.get(run)["progress"].endswith(" on box can't: no CUDA device")
    assert "PyTorch models" in service.start(name="model.pt2")["progress"]
    assert service.start()["progress"] == "Waiting for its turn"


def test_the_same_files_options_and_versions_reuse_the_report(service):
    service.announce()
    first = service.finish(service.start(), report_of(("softmax", "Softmax")), reproducers=b"zip")
    again = service.start()
    assert (again["status"], again["verdict"], again["reused_from"]) == ("done", "fail", first["id"])
    for part in ("report", "ops", "reproducers"):
        copy, original = (service.api.get(f"/runs/{run['id']}/{part}").raise_for_status() for run in (again, first))
        assert copy.content == original.content
    assert service.start(b"retrained")["status"] == service.start(precision="fp16")["status"] == "queued"
    assert service.api.post(f"/runs/{first['id']}/rerun").json()["status"] == "queued"


@pytest.mark.parametrize(
    ("report", "fingerprint"),
    [
        (report_of(), "older versions"),
        (report_of(verdict="incomplete"), "versions"),
        (report_of(("conv", "Conv"), kind="crash"), "versions"),
    ],
)
def test_a_report_that_might_come_out_differently_is_not_reused(service, report, fingerprint):
    service.announce()
    service.finish(service.start(), report, fingerprint)
    assert service.start()["status"] == "queued"


def test_a_cancelled_run_has_no_report_and_can_be_run_again(service):
    run = service.start(precision="fp16")
    for _ in range(2):
        assert service.api.post(f"/runs/{run['id']}/cancel").json()["status"] == "cancelled"
    assert service.api.get(f"/runs/{run['id']}/report").status_code == 409
    again = service.api.post(f"/runs/{run['id']}/rerun").json()
    assert (again["rerun_of"], again["files"], again["options"]) == (run["id"], run["files"], run["options"])
    service.finish(again, report_of())
    assert service.api.post(f"/runs/{again['id']}/cancel").status_code == 409


def test_a_stored_engine_is_downloaded(service):
    saved = service.finish(service.start(target="tensorrt", save_engine="true"), report_of(), engine=b"plan")
    response = service.api.get(f"/runs/{saved['id']}/engine")
    assert (response.content, response.headers["content-disposition"][:10]) == (b"plan", "attachment")
    unsaved = service.finish(service.start(), report_of())
    assert service.api.get(f"/runs/{unsaved['id']}/engine").status_code == 404


def test_findings_and_op_results_can_be_queried(service):
    first = service.finish(service.start(b"a"), report_of(("mask", "Trilu"), ("pool", "AveragePool")))
    service.finish(service.start(b"b", "other.onnx"), report_of(("tri", "Trilu")))
    service.finish(service.start(b"c"), report_of())

    def listed(path, key, **where):
        return [row[key] for row in service.api.get(path, params=where).raise_for_status().json()]

    assert listed("/ops", "op") == ["Trilu", "AveragePool"]
    assert listed("/ops", "models") == [2, 1]
    assert listed("/ops", "op", stage="export") == []
    assert listed("/findings", "nodes", op="Trilu") == [["tri"], ["mask"]]
    assert listed(f"/runs/{first['id']}/ops", "node") == ["mask", "pool", "first"]
    assert listed(f"/runs/{first['id']}/ops", "node", status="agrees") == ["first"]
    assert listed("/runs", "id", verdict="fail", offset=1) == [first["id"]]
    assert service.api.get("/runs", params={"verdicts": "fail"}).status_code == 422


def test_names_that_a_database_dislikes_are_stored(service):
    node, op = "a\0b'; DROP TABLE runs; --", "".join(hashlib.sha256(bytes(n)).hexdigest() for n in range(200)) + "\0"
    run = service.finish(service.start(), report_of((node, op)))
    assert service.api.get(f"/runs/{run['id']}/report").json()["findings"][0]["nodes"] == [node]
    assert service.api.get("/findings").json()[0]["ops"] == [op]
    assert service.api.get("/findings", params={"op": "\0"}).json() == []
