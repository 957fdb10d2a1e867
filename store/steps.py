"""The steps that runs and sweeps' parts share, so that workers and their chores treat both alike."""

from typing import Any, Protocol, TypeVar

from sqlalchemy.orm import Session

from opblame.store import runs, sweeps
from opblame.store.core import Store
from opblame.store.sweep_tables import SweepPart
from opblame.store.tables import Run, Work, Worker

W = TypeVar("W", bound=Work)


class Steps(Protocol[W]):
    def claim(self, session: Session, work_id: str, job: str, worker: Worker, /) -> W | None: ...

    def held(self, session: Session, work_id: str, job: str, /) -> W | None: ...

    def retry(self, store: Store, session: Session, work: W, cause: str, /) -> None: ...


STEPS: dict[type[Work], Steps[Any]] = {Run: runs, SweepPart: sweeps}
NOUNS: dict[type[Work], str] = {Run: "run", SweepPart: "part"}
"""The field of the log that holds its id."""
