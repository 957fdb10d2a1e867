"""Finds out, as a worker starts, which sandbox works here and what can be verified inside it."""

import hashlib
import json
import logging
import socket
import sys
from importlib.metadata import distributions, version
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from opblame.store.core import Store
from opblame.store.runs import PT2
from opblame.store.settings import Settings
from opblame.store.tables import Worker, now
from opblame.verifier.errors import InputError
from opblame.workers.sandbox import PACKAGES, PASSED_ON, Kind, Sandbox, make_sandbox, script, split
from opblame.workers.supervise import last_words, new_cell, supervise

log = logging.getLogger(__name__)

START_UP_LIMITS = {"run_seconds": 600, "run_memory_bytes": None, "run_disk_bytes": sys.maxsize}
"""An operator's limits are for runs, and must not keep a worker from starting."""


def choose_sandbox(store: Store, folder: Path, gpu: str | None) -> Sandbox:
    settings = store.settings
    kinds: list[Kind] = ["bubblewrap", "landlock"] if settings.sandbox == "auto" else [settings.sandbox]
    problems: dict[str, str] = {}
    for kind in kinds:
        sandbox = make_sandbox(kind, settings.sandbox_paths, gpu)
        if not (problem := why_unusable(sandbox, settings, folder)):
            _check_hidden(store, sandbox)
            return sandbox
        problems[kind] = problem
    if settings.sandbox != "auto":
        raise InputError(f"OPBLAME_SANDBOX is {settings.sandbox}, which does not work here: {problem}")
    log.warning("No sandbox works here. Install bubblewrap, or Linux 6.2 or later and libseccomp", extra=problems)
    return make_sandbox("none", gpu=gpu)


def why_unusable(sandbox: Sandbox, settings: Settings, folder: Path) -> str:
    """Try both levels of the sandbox, since some systems allow the first and not the second."""
    with new_cell(folder) as cell:
        inner = sandbox.wrap([sys.executable, "-c", ""], read=[cell.given], write=[cell.temporary], nested=True)
        status = supervise(inner, cell, sandbox, settings.model_copy(update=START_UP_LIMITS))
        return last_words(cell) or f"exit status {status}" if status else ""


def describe(worker_id: str, sandbox: Sandbox, settings: Settings, folder: Path) -> Worker:
    with new_cell(folder) as cell:
        if supervise([*script("survey"), str(cell.folder)], cell, sandbox, settings.model_copy(update=START_UP_LIMITS)):
            raise InputError(
                f"The verifier does not start in the sandbox: {last_words(cell)} If it needs libraries outside "
                "Python's own folders, list theirs in OPBLAME_SANDBOX_PATHS."
            )
        states = json.loads(cell.report.read_bytes())
    problems = {state["name"]: state["problem"] for state in states}
    problems[PT2] = "" if find_spec("torch") else "needs the torch extra: pip install '.[torch]'"
    abilities = sorted(name for name, problem in problems.items() if not problem)
    versions = {name: text for state in states if not state["problem"] for name, text in state["versions"].items()}
    if PT2 in abilities:
        versions["torch"] = version("torch")
    return Worker(
        id=worker_id,
        host=socket.gethostname(),
        abilities=abilities,
        problems={name: problem for name, problem in problems.items() if problem},
        gpu=versions.get("gpu"),
        versions={"opblame": version("opblame"), **versions},
        sandbox=sandbox.kind,
        fingerprint=_fingerprint(sandbox, [abilities, versions]),
        draining=False,
        started_at=now(),
    )


def _check_hidden(store: Store, sandbox: Sandbox) -> None:
    for private in (store.settings.data, store.database.file, store.files.folder):
        for library in sandbox.libraries:
            if private and private.is_relative_to(library) and sandbox.kind != "none":
                raise InputError(f"{private} lies in {library}, which sandboxed models may read. Move it elsewhere.")


def _fingerprint(sandbox: Sandbox, announced: object) -> str:
    """Covers opblame's source as well as its version, which installs from two commits can share."""
    environment = sandbox.environment(Path())
    packages = sorted({f"{package.name}=={package.version}" for package in distributions()})
    limits = [environment.get(name) for name in PASSED_ON]
    digest = hashlib.sha256(json.dumps([announced, packages, limits, sys.version], sort_keys=True).encode())
    sources = [path for package in PACKAGES for path in sorted(Path(str(files(package))).rglob("*.py"))]
    for path in [*sources, *split(environment.get("OPBLAME_TENSORRT_PLUGINS", ""))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()
