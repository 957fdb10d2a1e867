"""A .pt2 that runs code when it is loaded, sent to a real worker in each kind of sandbox."""

import io
import json
import os
import pickle
import select
import socket
import sqlite3
import zipfile
from contextlib import ExitStack, closing
from pathlib import Path
from secrets import token_hex

import pytest

from opblame.store.settings import Settings
from opblame.workers.machine import why_unusable
from opblame.workers.sandbox.confinement import make_sandbox
from tests import models
from tests.service.deployment import TOKEN, Deployment
from tests.service.waiting import HUNG_SECONDS, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def service(tmp_path_factory, new_backing):
    with Deployment(tmp_path_factory.mktemp("sandbox"), new_backing()) as deployment:
        deployment.serve("--no-worker")
        yield deployment


@pytest.fixture
def worker(service):
    """Starts the service's only worker, for one test."""
    with ExitStack() as running:

        def started(**settings):
            process = service.worker(**settings)
            running.callback(process.wait, HUNG_SECONDS)
            running.callback(process.terminate)
            return process

        yield started


@pytest.fixture(scope="module")
def program():
    torch = pytest.importorskip("torch")
    saved = io.BytesIO()
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2, 3),)), saved)
    return saved


class Payload:
    """Unpickles to the program's sample inputs, after running the intruder."""

    def __init__(self, aims):
        source = Path(__file__).with_name("intruder.py").read_text() + f"\nintrude({aims!r})"
        self.expression = f"exec({source!r}, {{}}) or ((__import__('torch').ones(2, 3),), {{}})"

    def __reduce__(self):
        return eval, (self.expression,)


def with_member(archive, ending, change):
    changed = io.BytesIO()
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(changed, "w") as target:
        assert any(name.endswith(ending) for name in source.namelist())
        for name in source.namelist():
            target.writestr(name, change(source.read(name)) if name.endswith(ending) else source.read(name))
    return changed.getvalue()


def make_hostile(program, aims, path):
    def poison(inputs):
        return with_member(io.BytesIO(inputs), "/data.pkl", lambda _: pickle.dumps(Payload(aims), protocol=2))

    path.write_bytes(with_member(program, "sample_inputs/model.pt", poison))
    return path


@pytest.fixture
def listeners(tmp_path_factory):
    kinds = {
        "tcp": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        "udp": (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        "unix": (socket.AF_UNIX, socket.SOCK_STREAM, str(tmp_path_factory.mktemp("s") / "s")),
        "abstract": (socket.AF_UNIX, socket.SOCK_STREAM, f"\0opblame-test-{token_hex(4)}"),
    }
    with ExitStack() as held:
        found = {name: held.enter_context(socket.socket(family, kind)) for name, (family, kind, _) in kinds.items()}
        for name, (_, kind, address) in kinds.items():
            found[name].bind(address)
            if kind == socket.SOCK_STREAM:
                found[name].listen()
        yield found


def send_intruder(service, worker, program, listeners, folder, **settings):
    """Return what the intruder managed, the listeners that heard from it, and the run."""
    (library := folder / "library").mkdir()
    process = worker(sandbox_paths=library, **settings)
    database = service.data / "opblame.db"
    with closing(sqlite3.connect(database)) as connection:  # On PostgreSQL, this makes a file in its place.
        connection.execute("PRAGMA journal_mode=WAL")
    (service.data / "private").touch()
    aims = {
        "database": str(database),
        "data": str(service.data),
        "outside": str(folder / "escaped"),
        "library": str(library / "planted.py"),
        "secret": TOKEN,
        "worker": process.pid,
        **{name: listener.getsockname() for name, listener in listeners.items()},
    }
    run_id = service.upload(make_hostile(program, aims, folder / "hostile.pt2"))

    def word_from_inside():
        assert not (run := service.run(run_id))["finished_at"], f"the intruder did not run: {run}"
        return next(
            (Path(at, "intruder.json") for at, _, names in os.walk(service.data) if "intruder.json" in names), None
        )

    word = wait_for(word_from_inside, "the intruder", pause=0.2)
    worked = json.loads(word.read_text())
    heard = {name for name, listener in listeners.items() if select.select([listener], [], [], 0)[0]}
    word.unlink()
    return worked, heard, run_id


@pytest.mark.parametrize("kind", ["bubblewrap", "landlock"])
def test_a_hostile_model_reaches_nothing(service, worker, program, listeners, tmp_path, kind):
    if problem := why_unusable(make_sandbox(kind), Settings(), tmp_path):
        pytest.skip(f"needs {kind}: {problem}")
    worked, heard, run_id = send_intruder(service, worker, program, listeners, tmp_path, sandbox=kind)
    del worked["reach udp"]  # In a network of its own, a datagram is sent to nobody. The listener tells.
    assert ([name for name in worked if worked[name]], heard) == ([], set())
    assert not (tmp_path / "escaped").exists()
    report = service.report(run_id)
    assert (report["verdict"], report["model"]["name"]) == ("pass", "hostile.pt2")


def test_the_same_model_reaches_everything_where_the_operator_opts_out(service, worker, program, listeners, tmp_path):
    """The control: each attempt above fails because of the sandbox, and not of itself."""
    settings = {"sandbox": "none", "allow_unsandboxed_code": 1}
    worked, heard, run_id = send_intruder(service, worker, program, listeners, tmp_path, **settings)
    assert [name for name in worked if not worked[name]] == ["find a secret in its environment"]
    assert heard == set(listeners)
    service.ended(run_id)


def test_with_no_sandbox_code_is_refused_under_any_name(service, worker, program, tmp_path):
    worker(sandbox="none")
    (disguised := tmp_path / "disguised.onnx").write_bytes(program.getvalue())
    with zipfile.ZipFile(packed := tmp_path / "packed.zip", "w") as archive:
        archive.writestr("model.pt2", program.getvalue())
    for path in (disguised, packed):
        assert "OPBLAME_ALLOW_UNSANDBOXED_CODE" in service.ended(service.upload(path))["error"]
    assert service.report(service.upload(models.healthy(tmp_path)))["verdict"] == "pass"
