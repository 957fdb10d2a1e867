"""The steps that runs and sweeps' parts share, so that workers and their chores treat both alike."""

from typing import Any, Protocol, TypeVar

from sqlalchemy import select
from sqlalchemy.orm import Session

from opblame.store.core import Store
from opblame.store.runs import steps as run_steps
from opblame.store.runs.tables import Run
from opblame.store.sweeps import steps as sweep_steps
from opblame.store.sweeps.tables import SweepPart
from opblame.store.tables import Work, Worker

W = TypeVar("W", bound=Work)


class Steps(Protocol[W]):
    def claim(self, session: Session, work_id: str, job: str, worker: Worker, /) -> W | None: ...

    def held(self, session: Session, work_id: str, job: str, /) -> W | None: ...

    def retry(self, store: Store, session: Session, work: W, cause: str, /) -> None: ...


STEPS: dict[type[Work], Steps[Any]] = {Run: run_steps, SweepPart: sweep_steps}
NOUNS: dict[type[Work], str] = {Run: "run", SweepPart: "part"}
"""The field of the log that holds its id."""


def busy_workers(session: Session) -> set[str | None]:
    """In any project. That a worker is busy tells nothing of the work."""
    return {it for table in STEPS for it in session.scalars(select(table.worker).filter_by(status="running"))}
