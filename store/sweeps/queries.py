"""Reads of sweeps on behalf of a caller, who sees only its own project's."""

from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from opblame.store import files
from opblame.store.access import DEFAULT_PROJECT, Caller
from opblame.store.errors import ConflictError, NotFoundError
from opblame.store.sweeps.tables import Sweep, SweepPart, SweepReproducer
from opblame.store.tables import ACTIVE, Blob


def sweep(session: Session, caller: Caller, sweep_id: str) -> Sweep:
    if not (found := session.scalar(select(Sweep).where(caller.sees(Sweep.project), Sweep.id == sweep_id))):
        raise NotFoundError("There is no such sweep.")
    return found


def sweeps(session: Session, caller: Caller, *, limit: int, offset: int = 0, **wanted: str | None) -> Sequence[Sweep]:
    """Newest first."""
    query = (
        select(Sweep).where(caller.sees(Sweep.project)).filter_by(**{k: v for k, v in wanted.items() if v is not None})
    )
    return session.scalars(query.order_by(Sweep.created_at.desc(), Sweep.id).limit(limit).offset(offset)).all()


def usual_project(session: Session) -> str:
    """One that stays the same as further sweeps are started."""
    order = Sweep.project != DEFAULT_PROJECT, Sweep.created_at
    return session.scalar(select(Sweep.project).order_by(*order).limit(1)) or DEFAULT_PROJECT


def active(session: Session, caller: Caller) -> Sequence[Sweep]:
    query = select(Sweep).where(caller.sees(Sweep.project), Sweep.status.in_(ACTIVE))
    return session.scalars(query.order_by(Sweep.created_at)).all()


def parts(session: Session, shown: Sequence[Sweep]) -> dict[str, list[SweepPart]]:
    found: dict[str, list[SweepPart]] = {each.id: [] for each in shown}
    for part in session.scalars(select(SweepPart).where(SweepPart.sweep_id.in_(found)).order_by(SweepPart.turn)):
        found[part.sweep_id].append(part)
    return found


def report(session: Session, caller: Caller, sweep_id: str) -> str:
    found = sweep(session, caller, sweep_id)
    if not found.report:
        raise ConflictError(f"The sweep has no report yet: its status is {found.status}.")
    return found.report


def reproducer(session: Session, caller: Caller, sweep_id: str, name: str) -> tuple[Blob, range]:
    found = sweep(session, caller, sweep_id)
    if not (place := session.get(SweepReproducer, (found.id, name))):
        raise NotFoundError("The sweep has no such reproducer.")
    if not (blob := files.find(session, found.project, place.sha256)):
        raise NotFoundError("The reproducer is no longer kept. A later sweep has checked its case again.")
    return blob, range(place.start, place.start + place.size)
