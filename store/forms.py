"""Has a form that is sent twice act once, whichever processes its two copies reach."""

import time
from collections.abc import Callable
from datetime import timedelta

from sqlalchemy import delete, update

from opblame.store.access import digest
from opblame.store.core import Store
from opblame.store.secrets import cipher
from opblame.store.tables import SentForm, insert_into

REMEMBERED = timedelta(seconds=10)
POLL_SECONDS = 0.05


def once(store: Store, key: str, act: Callable[[], str]) -> str:
    """The first copy's answer. That may hold a secret, so it is encrypted under `key`, which is not stored."""
    database, name = store.database, digest(f"form {key}")
    while True:
        with database.write() as session:
            moment = database.clock(session)
            session.execute(delete(SentForm).where(SentForm.expires_at < moment))
            claim = insert_into(session, SentForm).values(digest=name, expires_at=moment + REMEMBERED)
            if session.scalar(claim.on_conflict_do_nothing().returning(SentForm.digest)):
                break
            if (first := session.get(SentForm, name)) and first.answer:
                return cipher(key).decrypt(first.answer).decode()
        time.sleep(POLL_SECONDS)
    try:
        answer = act()
    except BaseException:
        with database.write() as session:
            session.execute(delete(SentForm).filter_by(digest=name))
        raise
    with database.write() as session:
        sealed = cipher(key).encrypt(answer.encode()).decode()
        session.execute(update(SentForm).filter_by(digest=name).values(answer=sealed))
    return answer
