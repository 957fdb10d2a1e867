"""Carries out one run: fetches its files, verifies them in the sandbox and stores what comes of it."""

import asyncio
import logging
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path, PurePosixPath

from sqlalchemy.orm import Session

from opblame.store import files
from opblame.store.errors import DamagedError
from opblame.store.runs import steps as run_steps
from opblame.store.runs.tables import Run, RunFile
from opblame.store.tables import Role
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import Options
from opblame.workers.jobs.base import REPORT_PATIENCE_SECONDS, Job
from opblame.workers.jobs.results import read_fix, read_live, read_report
from opblame.workers.sandbox.file_names import in_test_data
from opblame.workers.sandbox.job_folder import JobFolder, RunRequest, chunks, open_result
from opblame.workers.sandbox.supervise import DISK_FULL

log = logging.getLogger(__name__)

FIXED_ROLES: tuple[Role, ...] = ("fixed", "fixed_data")


class RunJob(Job[Run]):
    table = Run

    def load(self, session: Session, run: Run) -> str:
        session.refresh(run, ["files"])
        return run.project

    def fail(self, message: str, crashed: bool = False) -> None:
        self.settle(lambda _, run: run_steps.fail(run, message, crashed))

    def pass_on(self, run: Run, job_folder: JobFolder) -> None:
        if live := read_live(job_folder):
            run_steps.watch(run, live.share, live.findings)

    def perform(self, run: Run, job_folder: JobFolder) -> None:
        settings, sandbox = self.store.settings, self.context.sandbox
        if sum(file.size for file in run.files) > settings.run_disk_bytes:
            raise InputError("The run's files alone pass its limit on disk (OPBLAME_RUN_DISK_BYTES).")
        paths: dict[Role, list[Path]] = {"model": [], "converted": [], "inputs": []}
        input_sets: dict[object, int] = {}
        company = Counter(PurePosixPath(file.name).parent for file in run.files if file.role == "inputs")
        for file in run.files:
            name = PurePosixPath(file.name)
            folder = job_folder.given / file.role.removesuffix("_data")
            in_folder = file.role == "inputs" and len(name.parts) > 1
            if file.role == "inputs":  # Each set has a folder of its own, since two may have one name.
                folder /= str(input_sets.setdefault(name.parent if in_folder else file.position, len(input_sets)))
            self._fetch(run, file, folder / name, job_folder)
            is_folder = in_folder and (company[name.parent] > 1 or in_test_data(name))
            paths.setdefault(file.role, []).append(folder / (name.parent if is_folder else name))
        _share_data(run, job_folder)
        request = RunRequest(
            model=paths["model"][0],
            converted=next(iter(paths["converted"]), None),
            inputs=list(dict.fromkeys(paths["inputs"])),
            data=[*paths.get("model_data", []), *paths.get("converted_data", [])],
            engine=next(iter(paths.get("given_engine", [])), None),
            fix=run.fix,
            options=Options.model_validate(run.options),
            save_engine=run.save_engine,
            sandbox=sandbox,
            may_run_code=sandbox.kind != "none" or settings.allow_unsandboxed_code,
            max_unpacked_bytes=settings.run_disk_bytes,
        )
        job_folder.request.write_text(request.model_dump_json(), encoding="utf-8")

        status = self.run_sandboxed("run", job_folder, can_stop=True)
        fix = read_fix(job_folder, status, request.options) if run.fix else None
        report = fix.after if fix else read_report(job_folder, status, request.options, bool(request.engine))

        wanted: list[tuple[Role, Path, str]] = [("reproducers", job_folder.reproducers, job_folder.reproducers.name)]
        wanted += [("engine", job_folder.engine, job_folder.engine.name)] if run.save_engine else []
        wanted += zip(FIXED_ROLES, job_folder.fixed, fix.files if fix else [], strict=False)
        outputs: list[tuple[run_steps.File, files.Upload]] = []
        try:
            for role, path, shown in wanted:
                if result := open_result(path):
                    with result:
                        upload = asyncio.run(self.store.files.put(chunks(result, settings.run_disk_bytes)))
                    outputs.append((run_steps.File(role, shown, upload.sha256), upload))
            is_reusable = not report.stopped and self.fingerprint == self.context.fingerprint()
            fingerprint = self.fingerprint if is_reusable else None
            self.settle(
                lambda session, held: run_steps.finish(session, held, report, fingerprint, outputs, fix),
                REPORT_PATIENCE_SECONDS,
            )
        finally:
            self.store.files.discard(upload.key for _, upload in outputs)

    def _fetch(self, run: Run, file: RunFile, path: Path, job_folder: JobFolder) -> None:
        lost = InputError(f"{file.name} is missing from the file store, or damaged there. Upload it again.")
        if shutil.disk_usage(job_folder.path).free < file.size:
            raise InputError(DISK_FULL)
        blob = self.persist(lambda session: files.find(session, run.project, file.sha256))
        if not blob:
            raise lost
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with path.open("xb") as target:
                for chunk in self.store.files.read(blob):
                    target.write(chunk)
                    self.check_in(job_folder)
        except DamagedError as error:
            log.error("A stored file is lost", extra={"run": run.id, "cause": str(error)})
            self.persist(lambda session: files.forget(session, blob))
            raise lost from None


def _share_data(run: Run, job_folder: JobFolder) -> None:
    """Weights that were sent for one of two models are there for the other too: a name seldom says whose they are."""
    folders = {"model_data": ("model", "converted"), "converted_data": ("converted", "model")}
    roles = {file.role for file in run.files}
    for file in run.files if "converted" in roles and not roles >= folders.keys() else ():
        if file.role in folders:
            own, other = (job_folder.given / folder / file.name for folder in folders[file.role])
            with suppress(FileExistsError, NotADirectoryError):
                other.parent.mkdir(parents=True, exist_ok=True)
                other.hardlink_to(own)
