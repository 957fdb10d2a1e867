"""Carries out one part of a sweep, and stores its cases and reproducers."""

import asyncio
from collections.abc import AsyncIterator

from sqlalchemy.orm import Session

from opblame.store import sweeps
from opblame.store.sweep_tables import SweepPart
from opblame.verifier.schema.sweep import SweepOptions
from opblame.workers.assignment import REPORT_PATIENCE_SECONDS, Assignment, chunks
from opblame.workers.cell import Cell, SweepOrder, open_result, reproducer_names
from opblame.workers.results import read_part


class Sweeping(Assignment[SweepPart]):
    table = SweepPart

    def load(self, session: Session, part: SweepPart) -> str:
        self.logged["sweep"] = part.sweep_id
        return part.sweep.project

    def fail(self, message: str) -> None:
        """A part has no file of a user's that could be at fault, so another attempt may fare better."""
        self.retry(message)

    def perform(self, part: SweepPart, cell: Cell) -> None:
        options = SweepOptions.model_validate(part.sweep.options | {"targets": [part.target]})
        order = SweepOrder(options=options, part=part.number)
        cell.order.write_text(order.model_dump_json(), encoding="utf-8")
        report = read_part(cell, self.run_job("sweep_job", cell), order)
        names = reproducer_names(report)
        stored = asyncio.run(self._store(cell, names)) if names else None
        try:
            self.settle(lambda session, held: sweeps.finish(session, held, report, stored), REPORT_PATIENCE_SECONDS)
        finally:
            self.store.files.discard([stored.upload.key] if stored else [])

    async def _store(self, cell: Cell, names: list[str]) -> sweeps.Reproducers:
        stretches: dict[str, range] = {}

        async def end_to_end() -> AsyncIterator[bytes]:
            end = 0
            for position, name in enumerate(names):
                start = end
                if file := open_result(cell.reproducer(position)):
                    with file:
                        async for chunk in chunks(file, self.store.settings.run_disk_bytes - start):
                            end += len(chunk)
                            yield chunk
                stretches[name] = range(start, end)

        return sweeps.Reproducers(await self.store.files.put(end_to_end()), stretches)
