"""Finds out, as a worker starts, which sandbox works here and what can be verified inside it."""

import json
import logging
import os
import socket
import sys
from importlib.metadata import distributions, version
from pathlib import Path

from opblame.converters.toolchains import ToolchainError, having, toolchains
from opblame.store.core import Store
from opblame.store.settings import Settings
from opblame.store.tables import Worker, now
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.model_names import PADDLE, PT2
from opblame.workers.sandbox.confinement import KINDS, Sandbox, make_sandbox, script
from opblame.workers.sandbox.installed import fingerprint
from opblame.workers.sandbox.supervise import last_log_line, new_job_folder, supervise

log = logging.getLogger(__name__)

START_UP_LIMITS = {"run_seconds": 600, "run_memory_bytes": None, "run_disk_bytes": sys.maxsize}
"""An operator's limits are for runs, and must not keep a worker from starting."""
FRAMEWORKS = {
    PT2: ("torch", ["torch"], "In a clone of opblame, run: pip install '.[torch]'"),
    PADDLE: (
        "paddle2onnx",
        ["paddlepaddle", "paddle2onnx"],
        "Run: opblame toolchain add paddle paddlepaddle paddle2onnx packaging",
    ),
}
"""For each kind of model: the module that it needs, the packages whose versions matter, and how to get them."""


def choose_sandbox(store: Store, folder: Path, gpu: str | None, on_loopback: bool = False) -> Sandbox:
    """Only the worker of a server `on_loopback`, which takes files from this machine alone, may go without."""
    settings = store.settings
    kinds = KINDS if settings.sandbox == "auto" else [settings.sandbox]
    problems: dict[str, str] = {}
    for kind in kinds:
        sandbox = make_sandbox(kind, settings.sandbox_paths, gpu)
        if not (problem := why_unusable(sandbox, settings, folder)):
            _check_hidden(store, sandbox)
            return sandbox
        problems[kind] = problem
    if settings.sandbox != "auto":
        raise InputError(f"OPBLAME_SANDBOX is {settings.sandbox}, which does not work here: {problem}")
    advice = "Install bubblewrap, or Linux 6.2 or later and libseccomp"
    if not on_loopback:
        causes = "; ".join(f"{kind}: {problem}" for kind, problem in problems.items())
        raise InputError(f"No sandbox works here ({causes}). {advice}. To go without, set OPBLAME_SANDBOX=none.")
    log.warning(f"No sandbox works here. {advice}", extra=problems)
    return make_sandbox("none", gpu=gpu)


def why_unusable(sandbox: Sandbox, settings: Settings, folder: Path) -> str:
    """Try both levels of the sandbox, since some systems allow the first and not the second."""
    with new_job_folder(folder) as job_folder:
        inner = sandbox.wrap(
            [sys.executable, "-c", ""], read=[job_folder.given], write=[job_folder.temporary], nested=True
        )
        status = supervise(inner, job_folder, sandbox, settings.model_copy(update=START_UP_LIMITS))
        return last_log_line(job_folder) or f"exit status {status}" if status else ""


def describe(worker_id: str, sandbox: Sandbox, settings: Settings, folder: Path) -> tuple[Worker, dict[str, str]]:
    """With the variables that tell its jobs which self-checks have passed."""
    with new_job_folder(folder) as job_folder:
        job_folder.request.write_text(sandbox.model_dump_json(), encoding="utf-8")
        if supervise(
            [*script("sandboxed.survey"), str(job_folder.path)],
            job_folder,
            sandbox,
            settings.model_copy(update=START_UP_LIMITS),
        ):
            raise InputError(
                f"The verifier does not start in the sandbox: {last_log_line(job_folder)} If it needs libraries "
                "outside Python's own folders, list theirs in OPBLAME_SANDBOX_PATHS."
            )
        found = json.loads(job_folder.report.read_bytes())
    states = found["states"]
    problems = {state["name"]: state["problem"] for state in states}
    sources, source_versions = _sources()
    problems |= sources
    abilities = sorted(name for name, problem in problems.items() if not problem)
    versions = {name: text for state in states if not state["problem"] for name, text in state["versions"].items()}
    versions |= source_versions
    worker = Worker(
        id=worker_id,
        host=socket.gethostname(),
        pid=os.getpid(),
        abilities=abilities,
        problems={name: problem for name, problem in problems.items() if problem},
        gpu=versions.get("gpu"),
        versions={"opblame": version("opblame"), **versions},
        sandbox=sandbox.kind,
        fingerprint=fingerprint(sandbox, [abilities, versions]),
        draining=False,
        started_at=now(),
    )
    return worker, found["environment"]


def _sources() -> tuple[dict[str, str], dict[str, str]]:
    """Why each kind of model can't be opened here ('' where it can), and the versions of the frameworks."""
    problems = {}
    for kind, (module, _, install) in FRAMEWORKS.items():
        try:
            having([module], "", install, "source_toolchain=")
            problems[kind] = ""
        except ToolchainError as error:
            problems[kind] = str(error)
    names = [package for _, packages, _ in FRAMEWORKS.values() for package in packages]
    versions = {package.name: package.version for name in names for package in distributions(name=name)}
    for toolchain in toolchains().values():
        for name in names:
            for package in distributions(name=name, path=toolchain.import_path):
                versions[f"{name}@{toolchain.name}"] = package.version
                problems[f"@{toolchain.name}"] = ""
    return problems, versions


def _check_hidden(store: Store, sandbox: Sandbox) -> None:
    for private in (store.settings.data, store.database.file, store.files.folder):
        for library in sandbox.libraries:
            if private and private.is_relative_to(library) and sandbox.kind != "none":
                raise InputError(f"{private} lies in {library}, which sandboxed models may read. Move it elsewhere.")
