"""The service's HTTP client. Every request is safe to repeat, so it waits out a server that restarts."""

import hashlib
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from uuid import uuid4

import httpx
from pydantic import BaseModel

from opblame.ci.config import read_waivers
from opblame.ci.waivers import Waiver
from opblame.integrations.addresses import PLAIN_HTTP, may_go_plain, parse_networks
from opblame.verifier.schema.errors import InputError, InternalError
from opblame.verifier.schema.fix import Fix
from opblame.verifier.schema.report import Report

CHUNK_BYTES = 1024**2
FILES_NAMED = 20
PATIENCE_SECONDS = 300
"""How long a server may be away."""
BUSY = (429, 502, 503, 504)
FASTEST_POLL_SECONDS, SLOWEST_POLL_SECONDS = 0.1, 2.0

Document = TypeVar("Document", bound=BaseModel)
Fields = list[tuple[str, str]]


@dataclass(frozen=True)
class Attachment:
    field: str
    name: str
    path: Path


def interrupt_on_signals() -> None:
    """A CI runner that cancels a job, and a terminal that closes, then act as Ctrl-C. nohup keeps its meaning."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


def _check_is_encrypted(request: httpx.Request) -> None:
    if request.url.scheme != "http":
        return
    try:
        private = parse_networks(os.environ.get("OPBLAME_PRIVATE_NETWORKS", ""))
    except ValueError as error:
        raise InputError(f"OPBLAME_PRIVATE_NETWORKS: {error}.") from None
    try:
        found = socket.getaddrinfo(request.url.raw_host, None, type=socket.SOCK_STREAM)
    except OSError as error:
        raise httpx.ConnectError(str(error)) from None
    if not all(may_go_plain(ip_address(entry[4][0]), private) for entry in found):
        raise InputError(PLAIN_HTTP.format(request.url.host))


class Client:
    def __init__(
        self, server: str, token: str, project: str | None, progress: Callable[[str], None], patient: bool = False
    ) -> None:
        """Unless `patient`, a server that has never answered is taken for a wrong address, and not waited for."""
        self.server = server.rstrip("/")
        self.progress = progress
        self._project = {"project": project} if project else {}
        self._patient = patient
        if not (token.isascii() and token.isprintable()):
            raise InputError("OPBLAME_TOKEN holds characters that no token has. Copy it again.")
        try:
            self._http = httpx.Client(
                base_url=f"{self.server}/api/v1",
                headers={"Authorization": f"Bearer {token}"},
                timeout=httpx.Timeout(120, connect=10),
                trust_env=httpx.URL(server).scheme != "http",  # A proxy would be handed the token in the clear.
                event_hooks={"request": [_check_is_encrypted]},
            )
        except httpx.InvalidURL as error:
            raise InputError(f"--server {server!r} is not a URL: {error}") from None

    def close(self) -> None:
        self._http.close()

    def start(self, attachments: list[Attachment], fields: Fields) -> dict[str, Any]:
        stored, has_many = [], len(attachments) > FILES_NAMED
        for number, file in enumerate(attachments):
            share = f"Uploading {len(attachments):,} files: {10 * number // len(attachments) * 10}%" if has_many else ""
            stored.append((file.field, f"sha256:{self._store(file.path, share)}/{file.name}"))
        parts = [(name, (None, value)) for name, value in [*self._project.items(), *fields, *stored]]
        headers = {"Idempotency-Key": str(uuid4())}
        return self._run(lambda: self._http.post("/runs", files=parts, headers=headers))

    def wait(self, run: dict[str, Any]) -> dict[str, Any]:
        path, started = f"/runs/{run['id']}", time.monotonic()
        while run["status"] in ("queued", "running"):
            self.progress(run["progress"])
            time.sleep(min(FASTEST_POLL_SECONDS + (time.monotonic() - started) / 50, SLOWEST_POLL_SECONDS))
            run = self._run(lambda: self._http.get(path))
        return run

    def cancel(self, run_id: str) -> None:
        with suppress(httpx.HTTPError):
            self._http.post(f"/runs/{run_id}/cancel", timeout=5)

    def report(self, run_id: str) -> Report:
        return self._document(f"/runs/{run_id}/report", Report)

    def fix(self, run_id: str) -> Fix:
        return self._document(f"/runs/{run_id}/fix", Fix)

    def _document(self, path: str, kind: type[Document]) -> Document:
        response = self._send(lambda: self._http.get(path))
        try:
            return kind.model_validate_json(response.content)
        except ValueError:
            raise InputError(f"The report from {self.server} can't be read. Upgrade opblame to match it.") from None

    def waivers(self, run_id: str) -> list[Waiver]:
        return read_waivers(self._send(lambda: self._http.get(f"/runs/{run_id}/waivers")).json())

    def download(self, run_id: str, output: dict[str, Any], target: BinaryIO) -> None:
        """`output` is one of the run's `files`."""

        def fetch() -> httpx.Response:
            target.seek(0)
            target.truncate()
            digest = hashlib.sha256()
            with self._http.stream("GET", f"/runs/{run_id}/{output['role']}") as response:
                if not response.is_success:
                    response.read()
                    return response
                for chunk in response.iter_bytes():
                    digest.update(chunk)
                    target.write(chunk)
            if digest.hexdigest() != output["sha256"]:
                raise InputError(f"{output['name']} arrived damaged from {self.server}. Submit the model again.")
            return response

        self.progress(f"Downloading {output['name']}")
        self._send(fetch)

    def save(self, run_id: str, output: dict[str, Any], path: Path) -> None:
        """The file is replaced only by a whole one."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder) / path.name
            with draft.open("wb") as file:
                self.download(run_id, output, file)
            draft.replace(path)

    def _store(self, path: Path, step: str) -> str:
        """Upload the file unless the project has it, and return its hash."""
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        url, size = f"/files/{sha256}", path.stat().st_size

        def chunks() -> Iterator[bytes]:
            with path.open("rb") as file:
                while chunk := file.read(CHUNK_BYTES):
                    share = f": {10 * file.tell() // size * 10}%" if size > 10 * CHUNK_BYTES else ""
                    self.progress(step if step and not share else f"Uploading {path.name}{share}")
                    yield chunk

        if self._send(lambda: self._http.get(url, params=self._project), allowed=404).status_code != 204:
            headers = {"Content-Length": str(size)}
            self._send(lambda: self._http.put(url, params=self._project, content=chunks(), headers=headers))
        return sha256

    def _run(self, request: Callable[[], httpx.Response]) -> dict[str, Any]:
        response = self._send(request)
        with suppress(ValueError):
            if isinstance(run := response.json(), dict) and {"id", "status", "progress"} <= run.keys():
                return run
        raise InputError(f"{self.server} does not answer as opblame does. Check --server.")

    def _send(self, request: Callable[[], httpx.Response], allowed: int = 200) -> httpx.Response:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                response = request()
            except httpx.TransportError as error:
                problem = f"Can't reach {self.server}: {str(error).rstrip('.') or type(error).__name__}."
                if not self._patient:
                    raise InputError(f"{problem} Check --server, or start one with `opblame serve`.") from None
            else:
                self._patient = True
                if response.is_success or response.status_code == allowed:
                    return response
                problem = self._refusal(response)
                if response.status_code == httpx.codes.INTERNAL_SERVER_ERROR:
                    raise InternalError(f"{problem} The server's log has the traceback.")
                if response.status_code not in BUSY:
                    raise InputError(problem)
            if time.monotonic() > deadline:
                self._patient = False  # Or every further model would wait as long again.
                raise InputError(problem)
            self.progress(f"{problem} Trying again")
            time.sleep(SLOWEST_POLL_SECONDS)

    def _refusal(self, response: httpx.Response) -> str:
        if response.is_redirect:
            return f"{self.server} redirects to {response.headers.get('location')}. Give --server the final address."
        with suppress(ValueError, KeyError, TypeError):
            return f"{self.server} answered {response.status_code}: {response.json()['detail']}"
        return f"{self.server} answered {response.status_code} {response.reason_phrase}."
