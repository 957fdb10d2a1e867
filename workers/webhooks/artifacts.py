"""Brings a pipeline's models into a project. The worker only moves bytes: `inventory` opens them, in the sandbox."""

import asyncio
import errno
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from pydantic import ValidationError

from opblame.ci.waivers import Waiver
from opblame.integrations.errors import ArtifactError
from opblame.integrations.provider import Artifact, Provider, shorten
from opblame.store import files
from opblame.store.runs.steps import File
from opblame.verifier.schema.errors import InputError
from opblame.workers.context import AbandonedError, WorkerContext
from opblame.workers.sandbox.confinement import script
from opblame.workers.sandbox.file_names import check_distinct
from opblame.workers.sandbox.job_folder import JobFolder, chunks, open_result, read_result
from opblame.workers.sandbox.manifest import MAX_MODELS, Manifest, Model, remarks
from opblame.workers.sandbox.supervise import DISK_FULL, new_job_folder, supervise

MAX_MANIFEST_BYTES = 64 * 1024**2
NAME_CHARACTERS = 80


class ArtifactFetcher:
    def __init__(self, context: WorkerContext, provider: Provider, project: str, dropped: Event) -> None:
        self.context, self.store, self.provider = context, context.store, provider
        self.project, self.dropped = project, dropped
        self.problems: list[str] = []
        self.notes: list[str] = []
        self._found: list[tuple[str, Model, list[File]]] = []
        self._to_download: int = self.store.settings.max_upload_bytes
        self._to_keep: int = self.store.settings.run_disk_bytes

    def models(self) -> Iterator[tuple[str, list[File], list[Waiver]]]:
        """Each is called by its path, and by its artifact only where it must be, as that name may vary by commit."""
        paths = Counter(model.path for _, model, _ in self._found)
        for artifact, model, parts in self._found:
            yield model.path if paths[model.path] == 1 else f"{artifact}/{model.path}", parts, model.waivers

    async def add(self, artifact: Artifact) -> None:
        try:
            with new_job_folder(self.context.folder) as job_folder:
                await self._download(artifact, job_folder)
                manifest = await self._survey(artifact, job_folder)
                if len(self._found) + len(manifest.models) > MAX_MODELS:
                    raise InputError(f"It takes the pipeline over {MAX_MODELS} models.")
                hashes: dict[int, str] = {}
                for model in manifest.models:
                    self._found.append((artifact.name, model, await self._keep(model, job_folder, hashes)))
        except (ArtifactError, InputError) as error:
            manifest = Manifest(problems=remarks([str(error)]))
        label = f"Artifact {shorten(artifact.name, NAME_CHARACTERS)}: "
        self.problems = remarks(self.problems + [label + text for text in manifest.problems])
        self.notes = remarks(self.notes + [label + text for text in manifest.notes])

    async def _download(self, artifact: Artifact, job_folder: JobFolder) -> None:
        if self._to_download >= artifact.size > shutil.disk_usage(job_folder.path).free:
            raise InputError(DISK_FULL)
        with (job_folder.given / "artifact").open("xb") as file:
            try:
                await self.provider.download(artifact, file, self._to_download)
            finally:
                self._to_download -= file.tell()

    async def _survey(self, artifact: Artifact, job_folder: JobFolder) -> Manifest:
        def tick() -> None:
            if self.dropped.is_set():
                raise AbandonedError

        filename = "".join(c if c.isprintable() and c != "/" else "_" for c in artifact.filename[-NAME_CHARACTERS:])
        command = [*script("sandboxed.inventory"), str(job_folder.path), filename, str(self._to_keep)]
        sandbox = self.context.sandbox.model_copy(update={"gpu": None})
        with ThreadPoolExecutor(1) as pool:  # Leaving waits for the job's end, so that its folder can be removed.
            job = pool.submit(supervise, command, job_folder, sandbox, self.store.settings, tick)
            status = await asyncio.wrap_future(job)
        if status:
            raise InputError(DISK_FULL if status == errno.ENOSPC else f"Unpacking it ended with exit status {status}.")
        try:
            return Manifest.model_validate_json(read_result(job_folder.report, MAX_MANIFEST_BYTES))
        except ValidationError:
            raise InputError("The list of its files is not valid.") from None

    async def _keep(self, model: Model, job_folder: JobFolder, hashes: dict[int, str]) -> list[File]:
        if model.parts[0].role != "model":
            raise InputError("The list of its files is not valid.")
        for role in ("model", "converted"):
            check_distinct(part.name for part in model.parts if part.role.startswith(role))
        check_distinct(part.name for part in model.parts if part.role == "inputs" and "/" in part.name)
        for part in model.parts:
            if part.number not in hashes:
                hashes[part.number] = await self._put(job_folder, part.number)
        return [File(part.role, part.name, hashes[part.number]) for part in model.parts]

    async def _put(self, job_folder: JobFolder, number: int) -> str:
        if not (file := open_result(job_folder.results / str(number))):
            raise InputError("The list of its files is not valid.")
        with file:
            if os.fstat(file.fileno()).st_size > self._to_keep:
                raise InputError("It takes the pipeline's models over their limit (OPBLAME_RUN_DISK_BYTES).")
            upload = await self.store.files.put(chunks(file, self._to_keep))
        self._to_keep -= upload.size
        try:
            with self.store.database.write() as session:
                files.keep(session, self.project, upload)
        finally:
            self.store.files.discard([upload.key])
        return upload.sha256
