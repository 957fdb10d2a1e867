"""File contents, in a folder or an S3 bucket, found by project and SHA-256.

An upload's hash is known only at its end, and S3 can't rename. So an object has a random key, and its row in `blobs`
gives it a hash. The row is written first and deleted last: whatever a crash leaves behind is on record, and nothing
that is not on record is ever deleted.
"""

import errno
import hashlib
import os
from asyncio import to_thread
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING

from obstore.exceptions import BaseError
from obstore.store import LocalStore, S3Store
from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from opblame.store.database import UNAVAILABLE, Database
from opblame.store.errors import DamagedError, StorageError, StorageFullError
from opblame.store.settings import Settings
from opblame.store.tables import Blob, now
from opblame.verifier.schema.errors import InputError

if TYPE_CHECKING:
    from obstore import BytesStream, GetOptions

CHUNK_BYTES = 1024**2
PARTS_IN_FLIGHT = 3
"""Of 5 MiB each. This bounds the memory that an upload takes."""


@dataclass(frozen=True)
class Upload:
    """Content that is in the store, but in no project until `keep` puts it there."""

    key: str
    sha256: str
    size: int


class Files:
    def __init__(self, settings: Settings, database: Database) -> None:
        self._database = database
        self._objects: LocalStore | S3Store
        self.folder: Path | None = None
        url = settings.files_url or str(settings.data / "files")
        if url.startswith("s3://"):
            with _translated():
                self._objects = S3Store.from_url(
                    url,
                    client_options={
                        "allow_http": True,  # Used only if AWS_ENDPOINT_URL says http.
                        "timeout": timedelta(days=1),  # It covers the whole body, which may be a large model.
                        "read_timeout": timedelta(minutes=1),
                    },
                    retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=30)},
                )
        elif "://" in url:
            raise InputError(f"OPBLAME_FILES_URL must be a folder or s3://bucket/prefix, not {url!r}.")
        else:
            self.folder = Path(url).resolve()
            self._objects = LocalStore(self.folder, mkdir=True)

    async def put(self, chunks: AsyncIterable[bytes]) -> Upload:
        """Stream content in. The caller ends with `discard`, whether or not it called `keep`."""
        key, digest, size = await to_thread(self._reserve), hashlib.sha256(), 0

        async def measured() -> AsyncIterator[bytes]:
            nonlocal size
            async for chunk in chunks:
                digest.update(chunk)
                size += len(chunk)
                yield chunk

        try:
            with _translated():
                await self._objects.put_async(key, measured(), max_concurrency=PARTS_IN_FLIGHT)
                await to_thread(self._flush, key)
        except Exception:
            await to_thread(self.discard, [key])
            raise
        return Upload(key, digest.hexdigest(), size)

    def discard(self, keys: Iterable[str]) -> None:
        """Delete those of the objects that no project holds. What can't be deleted now is left to the next upkeep."""
        with suppress(StorageError, *UNAVAILABLE):
            for key in keys:
                # Through the lock, so as to wait for a `keep` whose commit is still under way.
                with self._database.write() as session:
                    blob = session.get(Blob, key, with_for_update=True)
                if blob and not blob.sha256:
                    self._delete(key)
                    with self._database.write() as session:
                        session.execute(delete(Blob).where(Blob.key == key))

    def stream(self, blob: Blob, byte_range: range | None = None) -> "BytesStream":
        options: GetOptions = {"range": (byte_range.start, byte_range.stop)} if byte_range else {}
        with _translated():
            return self._objects.get(blob.key, options=options).stream(CHUNK_BYTES)

    def read(self, blob: Blob) -> Iterator[bytes]:
        """The content, with an error at its end if it is not what was uploaded."""
        digest = hashlib.sha256()
        with _translated():
            for chunk in self.stream(blob):
                digest.update(chunk)
                yield chunk
        if digest.hexdigest() != blob.sha256:
            raise DamagedError(f"The object {blob.key} does not match its hash.")

    def check(self) -> None:
        """Raise unless the store answers."""
        with _translated():
            if self.folder:
                self.folder.stat()
            else:
                self._objects.list_with_delimiter("ready")

    def _reserve(self) -> str:
        key = f"{token_hex(1)}/{token_hex(15)}"
        with self._database.write() as session:
            session.add(Blob(key=key))
        return key

    def _flush(self, key: str) -> None:
        """obstore does not sync a local file, and an accepted run must outlast a power cut."""
        if self.folder:
            for path in (self.folder / key, (self.folder / key).parent, self.folder):
                descriptor = os.open(path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def _delete(self, key: str) -> None:
        with _translated():
            if self.folder:
                for path in self.folder.glob(f"{key}*"):  # obstore writes to KEY#1, which a killed process leaves.
                    path.unlink(missing_ok=True)
            else:
                self._objects.delete(key)


def find(session: Session, project: str, sha256: str) -> Blob | None:
    return session.scalars(select(Blob).filter_by(project=project, sha256=sha256)).first()


def use(session: Session, project: str, sha256: str) -> int | None:
    """Start the content's retention anew and return its size, or None if the project does not hold it."""
    touch = update(Blob).filter_by(project=project, sha256=sha256).values(used_at=now())
    return session.scalars(touch.returning(Blob.size)).first()


def keep(session: Session, project: str, upload: Upload) -> None:
    """Give the upload to the project, unless that has the same content already."""
    if use(session, project, upload.sha256) is None:
        blob = session.get_one(Blob, upload.key, with_for_update=True)
        blob.project, blob.sha256, blob.size, blob.used_at = project, upload.sha256, upload.size, now()


def forget(session: Session, blob: Blob) -> None:
    """Take a damaged object from its project, so that the next upload of that content is not skipped."""
    session.execute(update(Blob).filter_by(key=blob.key).values(sha256=None))


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise DamagedError(str(error).partition("\n")[0]) from error
    except (BaseError, OSError) as error:
        cause = str(error).partition("\n")[0]
        full = any(os.strerror(code).lower() in cause.lower() for code in (errno.ENOSPC, errno.EDQUOT))
        raise (StorageFullError if full else StorageError)(cause) from error
