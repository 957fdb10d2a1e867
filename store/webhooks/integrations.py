"""Switching integrations off, and what a token has set up."""

from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from opblame.store.runs.tables import Run, StoredWaiver
from opblame.store.tables import Token
from opblame.store.webhooks import checks
from opblame.store.webhooks.tables import Endpoint, Integration


def disable(session: Session, integration: Integration) -> list[Run]:
    """Returns the runs that are no longer wanted, as does `remove`."""
    checks.lock(session, integration.id).enabled = False
    return checks.end_all(session, integration, "The integration was disabled.")


def remove(session: Session, integration: Integration) -> list[Run]:
    checks.lock(session, integration.id).deleted = True
    unwanted = checks.end_all(session, integration, "The integration was deleted.")
    checks.purge(session)
    return unwanted


@dataclass(frozen=True)
class SetUp:
    """What goes on working once a token is revoked."""

    integrations: list[Integration]
    endpoints: list[Endpoint]
    waivers: list[StoredWaiver]
    unknown: int
    """How many of the project's other webhooks are older than the record of who set each up."""


def set_up_by(session: Session, token: Token) -> SetUp:
    integrations = session.scalars(
        select(Integration).filter_by(project=token.project, deleted=False, enabled=True)
    ).all()
    endpoints = session.scalars(select(Endpoint).filter_by(project=token.project, enabled=True)).all()
    return SetUp(
        [each for each in integrations if each.made_by == token.id],
        [each for each in endpoints if each.made_by == token.id],
        list(session.scalars(select(StoredWaiver).filter_by(made_by=token.id))),
        [*(each.made_by for each in integrations), *(each.made_by for each in endpoints)].count(None),
    )
