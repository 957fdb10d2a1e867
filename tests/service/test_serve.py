"""The whole path: `opblame serve`, its worker, the sandbox and the verifier, driven by curl and `opblame submit`."""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import httpx
import numpy as np
import onnx
import pytest

import opblame
from tests import models
from tests.gpu import require_gpu
from tests.service.deployment import TOKEN, Deployment, is_gone
from tests.service.test_dashboard import csrf
from tests.service.waiting import wait_for

pytestmark = pytest.mark.slow

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.fixture(scope="module")
def service(tmp_path_factory, new_backing):
    with Deployment(tmp_path_factory.mktemp("serve"), new_backing()) as deployment:
        deployment.server = deployment.serve(max_nodes=500, max_tensor_bytes=2**24)
        wait_for(deployment.workers, "the worker")
        yield deployment


def save_graph(path, text, **saving):
    weights = onnx.numpy_helper.from_array(np.linspace(-1, 1, 1024, dtype=np.float32).reshape(2, 512), "w")
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g {text}')
    model.graph.initializer.append(weights)
    onnx.save(model, path, **saving)
    return path


def with_external_data(folder):
    text = "(float[N, 2] x) => (float[N, 512] y) { y = MatMul(x, w) }"
    np.savez(folder / "inputs.npz", x=np.ones((7, 2), np.float32))
    return save_graph(folder / "model.onnx", text, save_as_external_data=True, location="weights.bin")


def test_the_worker_announces_itself(service):
    [worker] = service.workers()
    assert {"onnxruntime", "tensorrt-network", "planted", "pt2"} <= set(worker["abilities"])
    assert {"opblame", "onnxruntime"} <= set(worker["versions"])
    assert (worker["gpu"], "tensorrt" in worker["problems"]) == (None, True)


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_gets_the_guilty_op_of_a_converted_file(service, tmp_path):
    model, converted = models.faulty_pair(tmp_path)
    form = ["-F", f"model=@{model}", "-F", f"converted=@{converted}", "-F", "target=onnxruntime"]
    curl = ["curl", "-fsS", "-H", f"Authorization: Bearer {TOKEN}", *form, f"{service.url}/api/v1/runs"]
    run_id = json.loads(subprocess.check_output(curl))["id"]
    report = service.report(run_id)
    assert [finding["nodes"] for finding in report["findings"] if finding["severity"] == "error"] == [["softmax"]]
    guilty = service.api.get(f"/runs/{run_id}/ops", params={"status": "guilty"}).json()
    assert [row["node"] for row in guilty] == ["softmax"]


def test_submit_fails_as_verify_does_and_fetches_the_reproducer(service, tmp_path):
    outputs = ["--json", tmp_path / "report.json", "--repro", tmp_path / "repro"]
    done = service.command("submit", models.planted(tmp_path), "--target=planted", *outputs)
    assert done.returncode == 1, done.stderr
    assert "Softsign at squash" in done.stdout
    finding = json.loads((tmp_path / "report.json").read_text())["findings"][0]
    assert finding["reproducer"]
    assert list((tmp_path / "repro" / finding["reproducer"]).iterdir())
    assert "Softsign" in [row["op"] for row in service.api.get("/ops").json()]


def test_submit_sends_external_data_once_and_reuses_the_report(service, tmp_path):
    arguments = ["submit", with_external_data(tmp_path), "--inputs", tmp_path / "inputs.npz", "--target=onnxruntime"]
    first, second = service.command(*arguments), service.command(*arguments)
    assert (first.returncode, second.returncode) == (0, 0), first.stderr
    assert "Uploading weights.bin" in first.stderr
    assert "Uploading" not in second.stderr
    assert "An earlier report was reused" in second.stderr
    assert second.stdout == first.stdout


def test_an_archive_brings_its_external_data_and_inputs(service, tmp_path):
    with_external_data(tmp_path)
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        for name in ("model.onnx", "weights.bin", "inputs.npz"):
            archive.write(tmp_path / name, f"export/{name}")
            archive.writestr(f"__MACOSX/export/._{name}", b"litter")
    report = service.report(service.upload(tmp_path / "export.zip"))
    assert report["verdict"] == "pass"
    assert [sample["tensors"] for sample in report["samples"]] == [{"x": "float32[7,2]"}]


def sample_names(report):
    assert report["verdict"] == "pass"
    return [sample["name"] for sample in report["samples"]], report["metrics"][0]["samples"]


@pytest.fixture
def data_set(tmp_path):
    for folder in ("cats", "dogs"):
        (tmp_path / "inputs" / folder).mkdir(parents=True)
        for number in range(2):
            np.savez(tmp_path / "inputs" / folder / f"{number}.npz", x=models.normal(2, 8, seed=number + len(folder)))
    (tmp_path / "inputs" / "labels.txt").write_text("cats dogs")
    return ["cats/0.npz", "cats/1.npz", "dogs/0.npz", "dogs/1.npz"], 4


@pytest.mark.parametrize("inputs", ["inputs", "inputs/**/*.npz"])
def test_submit_names_the_samples_of_a_data_set_as_verify_does(service, tmp_path, data_set, inputs):
    config = f'targets = "onnxruntime"\n[[models]]\npath = "{models.healthy(tmp_path).name}"\ninputs = "{inputs}"'
    (tmp_path / "opblame.toml").write_text(config)
    done = service.command("submit", "--config", tmp_path / "opblame.toml", "--json", tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    assert sample_names(json.loads((tmp_path / "out.json").read_text())["models"][0]["report"]) == data_set
    assert ("labels.txt" in done.stdout) == (inputs == "inputs")


def test_an_archive_brings_a_data_set_and_says_what_it_left(service, tmp_path, data_set):
    models.healthy(tmp_path)
    (tmp_path / "sample.safetensors").write_text("not named as inputs")
    report = service.report(service.upload(Path(shutil.make_archive(f"{tmp_path}-export", "zip", tmp_path))))
    assert sample_names(report) == data_set
    assert "sample.safetensors, inputs/labels.txt" in report["notes"][-1]


def test_inputs_may_be_an_archive_and_stray_model_data_is_named(service, tmp_path, data_set):
    packed = Path(shutil.make_archive(f"{tmp_path}/data", "gztar", tmp_path / "inputs"))
    files = {"model": models.healthy(tmp_path), "inputs": packed, "model_data": tmp_path / "inputs/labels.txt"}
    sent = {role: (path.name, path.read_bytes()) for role, path in files.items()}
    report = service.report(service.api.post("/runs", files=sent, data={"target": "onnxruntime"}).json()["id"])
    assert sample_names(report) == data_set
    assert report["notes"][-1].startswith("Not used: labels.txt.")


def test_an_engine_is_opened_and_can_not_pass_with_no_gpu(service, tmp_path):
    (engine := tmp_path / "model.plan").write_bytes(b"ftrt" + bytes(100))
    model = models.healthy(tmp_path)
    done = service.command("submit", model, "--engine", engine, "--target=onnxruntime")
    assert done.returncode in (2, 3), done.stdout + done.stderr
    assert "engine" in done.stdout + done.stderr
    as_data = service.api.post("/runs", files={"model": ("m.onnx", b"m"), "model_data": ("m.engine", b"e")})
    assert (as_data.status_code, "is an engine" in as_data.text) == (422, True)


def test_a_converted_files_weights_are_found_under_either_role(service, tmp_path):
    converted = with_external_data(tmp_path)
    onnx.save(onnx.load(converted), model := tmp_path / "source.onnx")
    files = {"model": model, "converted": converted, "model_data": tmp_path / "weights.bin"}
    sent = {role: (path.name, path.read_bytes()) for role, path in files.items()}
    report = service.report(service.api.post("/runs", files=sent, data={"target": "onnxruntime"}).json()["id"])
    assert (report["verdict"], [note for note in report["notes"] if "weights.bin" in note]) == ("pass", [])


def test_submit_and_the_server_agree_on_waivers(service, tmp_path):
    def submit(*flags):
        done = service.command("submit", models.planted(tmp_path), "--target=planted", "--name=waived", *flags)
        return done.returncode, service.api.get("/runs").json()[0]["result"]

    (config := tmp_path / "opblame.toml").write_text('[[waivers]]\nops = "Softsign"\nreason = "Reported"')
    assert [submit("--config", config), submit("--config", config, "--from-fork")] == [(0, "accepted"), (1, "fail")]
    [finding] = service.api.get("/findings", params={"limit": 1}).json()
    waiver = {key: finding[key] for key in ("run", "fingerprint")} | {"reason": "Known", "author": "Kim"}
    service.api.post("/waivers", json=waiver | {"expires": "2999-01-01"}).raise_for_status()
    assert submit() == (0, "accepted")


def test_a_failed_run_is_fixed_from_its_page_and_by_submit(service, tmp_path):
    model, converted = models.faulty_pair(tmp_path)
    arguments = ["submit", model, "--converted", converted, "--target=onnxruntime", "--name=to-fix"]
    assert service.command(*arguments, "--fix", "-o", converted).returncode == 2
    assert service.command(*arguments).returncode == 1
    failed = service.api.get("/runs").json()[0]
    done = service.command(*arguments, "--fix", "-o", output := tmp_path / "out" / "mended.onnx")
    assert (done.returncode, f"{output}" in done.stdout) == (0, True), done.stdout + done.stderr
    assert opblame.verify(model, targets="onnxruntime", converted=output).verdict == "pass"

    run = service.ended(service.api.post(f"/runs/{failed['id']}/fix").raise_for_status().json()["id"])
    assert (run["verdict"], run["fix_of"], run["baseline"]) == ("pass", failed["id"], None)
    assert service.api.get(f"/runs/{run['id']}/fixed").content == output.read_bytes()
    assert service.api.post(f"/runs/{run['id']}/fix").status_code == 409
    assert service.api.get(f"/models/{run['model_id']}").json()["result"] == "fail"
    with httpx.Client(base_url=service.url, follow_redirects=True) as browser:
        browser.post("/sign-in", data={"token": TOKEN, "csrf": csrf(browser.get("/sign-in"))})
        assert f"/runs/{failed['id']}/fix" in browser.get(f"/runs/{failed['id']}").text
        page = browser.get(f"/runs/{run['id']}").text
        assert all(
            text in page for text in ("Repaired, with 1 change", "Download healthy.fixed.onnx", "Before", "After")
        )
        assert browser.get(f"/runs/{run['id']}/fixed").content == output.read_bytes()


def state_dict(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", b"\x80\x02}.")


def too_many_nodes(path):
    chain = " ".join(f"t{n + 1} = Neg(t{n})" for n in range(501))
    save_graph(path, f"(float[2] t0) => (float[2] t501) {{ {chain} }}")


UNREADABLE = {
    "is empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:40]),
    "git lfs pull": lambda path: path.write_bytes(LFS_POINTER),
    "HTML": lambda path: path.write_bytes(b"<!DOCTYPE html><title>404</title>"),
    "state_dict": state_dict,
    "weights.bin, which is missing": lambda path: path.with_name("weights.bin").unlink(),
}
TOO_LARGE = {
    "OPBLAME_MAX_NODES": too_many_nodes,
    "OPBLAME_MAX_TENSOR_BYTES": lambda path: save_graph(
        path, "(float[99999999] x) => (float[99999999] y) {y = Neg(x)}"
    ),
}


@pytest.mark.parametrize("cause", [*UNREADABLE, *TOO_LARGE])
def test_a_bad_upload_ends_with_one_message(service, tmp_path, cause):
    (UNREADABLE | TOO_LARGE)[cause](model := with_external_data(tmp_path))
    run = service.ended(service.upload(model))
    assert (run["status"], run["verdict"]) == ("error", None)
    assert cause in run["error"]
    assert "model.onnx" in run["error"] or cause in TOO_LARGE
    assert str(service.data) not in run["error"]


@pytest.mark.parametrize("cause", ["git lfs pull", "OPBLAME_MAX_NODES"])
def test_submit_exits_2_with_that_message(service, tmp_path, cause):
    (UNREADABLE | TOO_LARGE)[cause](model := with_external_data(tmp_path))
    done = service.command("submit", model)
    assert (done.returncode, done.stdout, "Traceback" in done.stderr) == (2, "", False)
    assert cause in done.stderr.splitlines()[-1]


def test_submit_explains_a_wrong_token(service, tmp_path):
    done = service.command("submit", models.healthy(tmp_path), OPBLAME_TOKEN="wrong")
    assert done.returncode == 2
    assert "OPBLAME_TOKEN" in done.stderr


def test_a_tensorrt_run_waits_for_a_gpu_worker_and_holds_up_no_other(service, tmp_path):
    model = models.healthy(tmp_path)
    waiting = service.upload(model, target="tensorrt")
    assert service.report(service.upload(model))["verdict"] == "pass"
    run = service.run(waiting)
    assert run["status"] == "queued"
    assert run["progress"].startswith("Waiting for a GPU worker that can run tensorrt.")


def test_logs_are_json_and_hold_no_token(service):
    lines = service.log.read_text().splitlines()
    assert "Worker ready" in [json.loads(line)["message"] for line in lines]
    assert not [line for line in lines if TOKEN in line]


def test_reports_and_accepted_runs_outlast_kill_9(service, tmp_path):
    model = models.healthy(tmp_path)
    report = service.report(finished := service.upload(model))
    accepted = service.upload(model, seed=9)
    children = service.server.children(recursive=True)
    service.server.kill()
    wait_for(lambda: all(map(is_gone, children)), "the worker to follow its server")
    service.server = service.serve()
    assert service.report(finished) == report
    assert service.report(accepted)["verdict"] == "pass"


@pytest.mark.gpu
def test_a_gpu_worker_hands_back_the_engine_that_passed(deployment, tmp_path):
    require_gpu()
    del deployment.environment["CUDA_VISIBLE_DEVICES"]
    deployment.serve()
    [worker] = wait_for(deployment.workers, "the worker")
    assert worker["gpu"], worker["problems"]
    engine = tmp_path / "model.engine"
    done = deployment.command("submit", models.healthy(tmp_path), "--target=tensorrt", "--save-engine", engine)
    assert done.returncode == 0, done.stdout + done.stderr
    assert engine.stat().st_size > 0
