"""Carries out one part of a sweep, and stores its cases and reproducers."""

import asyncio
from collections.abc import AsyncIterator

from sqlalchemy.orm import Session

from opblame.store.sweeps import steps as sweep_steps
from opblame.store.sweeps.tables import SweepPart
from opblame.verifier.schema.sweep import SweepOptions
from opblame.workers.jobs.base import REPORT_PATIENCE_SECONDS, Job
from opblame.workers.jobs.results import read_part
from opblame.workers.sandbox.job_folder import JobFolder, PartRequest, chunks, open_result, reproducer_names


class SweepPartJob(Job[SweepPart]):
    table = SweepPart

    def load(self, session: Session, part: SweepPart) -> str:
        self.logged["sweep"] = part.sweep_id
        return part.sweep.project

    def fail(self, message: str, crashed: bool = False) -> None:
        """A part has no file of a user's that could be at fault, so another attempt may fare better."""
        self.retry(message)

    def perform(self, part: SweepPart, job_folder: JobFolder) -> None:
        options = SweepOptions.model_validate(part.sweep.options | {"targets": [part.target]})
        request = PartRequest(options=options, part=part.number)
        job_folder.request.write_text(request.model_dump_json(), encoding="utf-8")
        report = read_part(job_folder, self.run_sandboxed("sweep_part", job_folder), request)
        names = reproducer_names(report)
        stored = asyncio.run(self._store(job_folder, names)) if names else None
        try:
            self.settle(
                lambda session, held: sweep_steps.finish(session, held, report, stored), REPORT_PATIENCE_SECONDS
            )
        finally:
            self.store.files.discard([stored.upload.key] if stored else [])

    async def _store(self, job_folder: JobFolder, names: list[str]) -> sweep_steps.Reproducers:
        byte_ranges: dict[str, range] = {}

        async def end_to_end() -> AsyncIterator[bytes]:
            end = 0
            for position, name in enumerate(names):
                start = end
                if file := open_result(job_folder.reproducer(position)):
                    with file:
                        async for chunk in chunks(file, self.store.settings.run_disk_bytes - start):
                            end += len(chunk)
                            yield chunk
                byte_ranges[name] = range(start, end)

        return sweep_steps.Reproducers(await self.store.files.put(end_to_end()), byte_ranges)
