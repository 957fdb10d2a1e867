"""Projects, tokens and browser sessions. Secrets are random and long, so a plain hash is enough to store."""

import hashlib
import hmac
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from secrets import token_hex, token_urlsafe

from sqlalchemy import ColumnElement, delete, select, true
from sqlalchemy.orm import InstrumentedAttribute, Session

from opblame.store.errors import NotFoundError
from opblame.store.tables import Project, Scope, SignIn, Token, insert_into, now

DEFAULT_PROJECT = "default"
SIGN_IN_LASTS = timedelta(days=14)


@dataclass(frozen=True)
class Caller:
    project: str | None
    """None for the admin, who sees every project."""
    writes: bool
    token: str = "admin"
    """The id of its token."""

    def sees(self, project: InstrumentedAttribute[str]) -> ColumnElement[bool]:
        """The condition that every query on this caller's behalf puts on a row's project."""
        return true() if self.project is None else project == self.project


ADMIN = Caller(project=None, writes=True)


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def new_secret() -> str:
    return f"opb_{token_urlsafe(32)}"


def lock_project(session: Session, name: str) -> None:
    """Make the project if it is new, and hold it until the transaction ends, so that its submissions take turns."""
    session.execute(insert_into(session, Project).values(name=name).on_conflict_do_nothing())
    session.get_one(Project, name, with_for_update={"key_share": True})


def projects(session: Session, caller: Caller) -> Sequence[str]:
    return [caller.project] if caller.project else session.scalars(select(Project.name).order_by(Project.name)).all()


def check_project(session: Session, caller: Caller, name: str) -> None:
    """A misspelt project must not look like one in which nothing fails."""
    if name != (caller.project or DEFAULT_PROJECT) and (caller.project or not session.get(Project, name)):
        raise NotFoundError(f"There is no project {name[:80]!r} that this token can see. Check its spelling.")


def make_token(session: Session, project: str, name: str, scope: Scope) -> tuple[Token, str]:
    lock_project(session, project)
    secret = new_secret()
    token = Token(id=token_hex(8), project=project, name=name, scope=scope, digest=digest(secret))
    session.add(token)
    return token, secret


def tokens(session: Session) -> Sequence[Token]:
    return session.scalars(select(Token).order_by(Token.created_at)).all()


def find_token(session: Session, token_id: str) -> Token:
    if not (token := session.get(Token, token_id)):
        raise NotFoundError("There is no such token.")
    return token


def revoke_token(session: Session, token_id: str) -> Token:
    token = find_token(session, token_id)
    token.revoked_at = token.revoked_at or now()
    return token


def identify(session: Session, token_digest: str, admin_digest: str) -> Caller | None:
    if hmac.compare_digest(token_digest, admin_digest):
        return ADMIN
    token = session.scalar(select(Token).filter_by(digest=token_digest, revoked_at=None))
    return Caller(token.project, token.scope == "write", token.id) if token else None


def sign_in(session: Session, token_digest: str) -> str:
    """Open a browser session, and return the secret for its cookie."""
    secret = new_secret()
    session.add(SignIn(digest=digest(secret), token_digest=token_digest, expires_at=now() + SIGN_IN_LASTS))
    return secret


def sign_out(session: Session, secret: str) -> None:
    session.execute(delete(SignIn).filter_by(digest=digest(secret)))


def identify_browser(session: Session, secret: str, admin_digest: str) -> Caller | None:
    found = session.get(SignIn, digest(secret))
    return identify(session, found.token_digest, admin_digest) if found and found.expires_at > now() else None
