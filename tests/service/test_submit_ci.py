"""`opblame submit` as a step in a pipeline, against a real server."""

import json
import signal
from xml.etree import ElementTree

import pytest

from tests.models import healthy, normal, parse, save
from tests.service.deployment import OPBLAME, freeze_job
from tests.service.waiting import wait_for

pytestmark = pytest.mark.slow

CONFIG = """targets = "onnxruntime"
[[models]]
path = "missing.onnx"
[[models]]
name = "net"
path = "v2.onnx"
converted = "converted.onnx"
"""
GITLAB = {
    "GITHUB_ACTIONS": "",
    "GITLAB_CI": "true",
    "CI_PROJECT_PATH": "acme/net",
    "CI_COMMIT_SHA": "a" * 40,
    "CI_DEFAULT_BRANCH": "trunk",
}


def export(folder, name, seed, axes):
    """Each seed has other weights and node names. The converted file is wrong where an axis is 0."""
    for file, (first, second) in {name: (1, 1), "converted.onnx": axes}.items():
        text = f"""g (float[3, 8] x) => (float[3, 8] y) {{
            [first_{seed}] a = Softmax<axis = {first}>(x)
            b = MatMul(a, w)
            [second_{seed}] y = Softmax<axis = {second}>(b)
        }}"""
        save(folder, file, parse(text, w=normal(8, 8, seed=seed)))


def test_a_merge_request_fails_only_on_what_the_default_branch_lacks(deployment, tmp_path):
    def submit(*arguments, **variables):
        done = deployment.command("submit", "--fail-on=new", *arguments, **GITLAB, **variables)
        return done, deployment.api.get("/runs").json()[0]

    # The job starts while the server is away.
    export(tmp_path, "v1.onnx", seed=1, axes=(1, 0))
    flags = ["--converted=converted.onnx", "--target=onnxruntime", "--name=net", "--fail-on=new"]
    variables = [f"{name}={value}" for name, value in (GITLAB | {"CI_COMMIT_BRANCH": "trunk"}).items()]
    early = deployment.start(["env", *variables, *OPBLAME, "submit", "v1.onnx", f"--server={deployment.url}", *flags])
    wait_for(lambda: "Trying again" in deployment.log.read_text(), "submit to miss the server")
    deployment.serve()
    assert early.wait(120) == 1
    [trunk] = deployment.api.get("/runs").json()

    # A fork's branch has the default branch's name, but never becomes the baseline.
    request = {"CI_MERGE_REQUEST_IID": "7", "CI_MERGE_REQUEST_SOURCE_BRANCH_NAME": "trunk"}
    export(tmp_path, "v2.onnx", seed=2, axes=(0, 1))
    (tmp_path / "opblame.toml").write_text(CONFIG)
    done, run = submit("--junit=junit.xml", "--markdown=summary.md", f"--commit={'b' * 40}", **request)
    assert done.returncode == 2, done.stderr
    assert "ERROR (new)  Softmax at first_2" in done.stdout
    assert "fixed: Softmax at second_1" in done.stdout
    keys = ["name", "repository", "commit", "branch", "pull_request", "baseline"]
    assert [run[key] for key in keys] == ["net", "acme/net", "b" * 40, "trunk", 7, trunk["id"]]
    totals = ElementTree.parse(tmp_path / "junit.xml").getroot().attrib
    assert (totals["failures"], totals["errors"]) == ("1", "1")
    assert f"(<{deployment.url}/runs/{run['id']}>)" in (tmp_path / "summary.md").read_text()

    export(tmp_path, "v2.onnx", seed=3, axes=(1, 0))
    done, run = submit("v2.onnx", "--config=opblame.toml", "--json=report.json", **request)
    assert done.returncode == 0, done.stdout + done.stderr
    [model] = json.loads((tmp_path / "report.json").read_text())["models"]
    assert (model["result"], run["verdict"], run["baseline"]) == ("accepted", "fail", trunk["id"])


def test_a_crash_on_the_worker_exits_3_and_a_refusal_2(deployment, tmp_path):
    deployment.serve("--no-worker")
    worker = deployment.worker()
    submit = deployment.start([*OPBLAME, "submit", healthy(tmp_path), f"--server={deployment.url}"])
    freeze_job(worker)[1].kill()
    assert submit.wait(120) == 3
    assert "opblame itself failed" in deployment.log.read_text()
    assert deployment.command("submit", healthy(tmp_path), "--shape=absent=1").returncode == 2
    runs = deployment.api.get("/runs").json()
    assert [(run["status"], run["crashed"]) for run in runs] == [("error", False), ("error", True)]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP], ids=["cancelled job", "closed terminal"])
def test_a_submit_that_is_ended_cancels_all_its_runs(deployment, tmp_path, number):
    export(tmp_path, "v2.onnx", seed=1, axes=(1, 1))
    (tmp_path / "opblame.toml").write_text(CONFIG.replace("missing", "converted"))
    deployment.serve("--no-worker")
    job = deployment.start([*OPBLAME, "submit", f"--server={deployment.url}"])
    wait_for(lambda: "Waiting" in deployment.log.read_text(), "submit to wait")
    job.send_signal(number)
    assert job.wait(30) == 130
    assert [run["status"] for run in deployment.api.get("/runs").json()] == ["cancelled", "cancelled"]


def test_fail_on_new_needs_a_default_branch(deployment):
    done = deployment.command("submit", "net.onnx", "--fail-on=new", GITHUB_ACTIONS="", GITLAB_CI="")
    assert (done.returncode, "--default-branch" in done.stderr) == (2, True)
