"""Encrypts what must be used again, and so can't be hashed: providers' tokens, and webhooks' secrets and URLs."""

import base64
import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from secrets import token_urlsafe

from cryptography.fernet import Fernet, InvalidToken

from opblame.store.errors import WrongKeyError
from opblame.store.settings import Settings
from opblame.verifier.schema.errors import InputError

WRONG_KEY = (
    "This machine lacks the key under which the secret was stored. Set OPBLAME_SECRET_KEY, for the API and every "
    "worker, to the content of secret.key in the data folder of the machine that stored it. If that is lost, enter the "
    "token and the secret again."
)


class Secrets:
    """The key is `OPBLAME_SECRET_KEY`, or else a file that is made when the first secret is stored."""

    def __init__(self, settings: Settings) -> None:
        self._given = settings.secret_key.get_secret_value() if settings.secret_key else ""
        self.file = settings.data / "secret.key"

    def encrypt(self, text: str) -> str:
        if not self._given and not self.file.exists():
            write_once(self.file, token_urlsafe(32))
        return self._cipher().encrypt(text.encode()).decode()

    def decrypt(self, stored: str) -> str:
        try:
            return self._cipher().decrypt(stored).decode()
        except (FileNotFoundError, InvalidToken):
            raise WrongKeyError(WRONG_KEY) from None

    def _cipher(self) -> Fernet:
        if not (key := self._given or self.file.read_text(encoding="utf-8").strip()):
            raise InputError(f"{self.file} is empty. Restore it from a backup, or delete it to have a new key made.")
        return cipher(key)


def cipher(key: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(key.encode()).digest()))


def write_once(path: Path, secret: str) -> None:
    """Readable only by its owner, and whole or absent. Of two processes that race, the first one's stays."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
        print(secret, file=draft, flush=True)
        os.fsync(draft.fileno())
        os.link(draft.name, path)
