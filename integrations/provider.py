"""What GitHub and GitLab have in common: the things that they tell of, and the manners of their APIs."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Annotated, BinaryIO, ClassVar, Literal, TypeVar

import httpx
from pydantic import BaseModel, Field, StringConstraints, ValidationError

from opblame.integrations import http
from opblame.integrations.addresses import Networks
from opblame.integrations.errors import ArtifactError, RefusedError, RemoteError, TransientError

T = TypeVar("T")
State = Literal["pending", "success", "failure", "error"]
Id = Annotated[int, Field(ge=0, lt=2**63)]
Number = Annotated[int, Field(ge=1, lt=2**31)]
Commit = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{40}([0-9a-f]{24})?$")]
Name = Annotated[str, StringConstraints(max_length=1000)]

UNDER_WAY = -1
"""The `attempt` of a pipeline that has not ended."""
CALL_SECONDS = 30
DOWNLOAD_SECONDS = 2 * 3600
MAX_REDIRECTS = 5
MAX_PAGES = 20
MAX_PAGE_BYTES = 16 * 1024**2
MAX_MESSAGE_BYTES = 4096
RATE_LIMIT_SECONDS = 60
"""GitHub's advice for a limit that comes with no time."""


class Pipeline(BaseModel):
    """A GitHub workflow run or a GitLab pipeline that has ended, or one of GitLab's that is under way."""

    id: int
    attempt: int
    """Grows when it is run again. With `id`, it tells a repeated event from a new one."""
    repository: str
    workflow: str
    context: str
    """The name of its commit status."""
    slot: str
    """Pipelines with the same slot write over each other's status."""
    commit: str
    branch: str | None
    default_branch: str | None
    pull_request: int | None
    from_fork: bool
    succeeded: bool | None
    """None where only `Provider.ended` can tell."""
    is_paused: bool = False
    """It rests at a manual or delayed job, and may go on."""


@dataclass(frozen=True)
class Artifact:
    id: int
    name: str
    filename: str
    """Its suffix says what the download is, unless that turns out to be a zip."""
    size: int
    expired: bool
    sha256: str | None = None


@dataclass(frozen=True)
class Status:
    state: State
    description: str
    url: str


@dataclass(frozen=True)
class Provider(ABC):
    title: ClassVar[str]
    home: ClassVar[str]
    headers: ClassVar[dict[str, str]] = {}
    permissions: ClassVar[str]

    base_url: str
    repository: str
    token: str = field(repr=False)
    private: Networks

    @staticmethod
    @abstractmethod
    def api_url(url: httpx.URL) -> httpx.URL:
        """The API's root, given that or the site's own address."""

    @staticmethod
    @abstractmethod
    def is_authentic(secret: str, headers: Mapping[str, str], body: bytes) -> bool: ...

    @staticmethod
    @abstractmethod
    def read_event(headers: Mapping[str, str], body: bytes) -> Pipeline | None:
        """None for an event of any other kind. Raises ValidationError."""

    async def ended(self, pipeline: Pipeline) -> Pipeline | None:
        """The pipeline with its attempt and whether it succeeded, or None while it goes on."""
        return pipeline

    @abstractmethod
    async def artifacts(self, pipeline: Pipeline) -> list[Artifact]: ...

    @abstractmethod
    async def post_status(self, pipeline: Pipeline, status: Status) -> None: ...

    @abstractmethod
    def _download_path(self, artifact: Artifact) -> str: ...

    async def download(self, artifact: Artifact, file: BinaryIO, max_bytes: int) -> None:
        expired = ArtifactError("It has expired or was deleted. Run the pipeline again.")
        too_large = ArtifactError("It takes the artifacts over their limit (OPBLAME_MAX_UPLOAD_BYTES).")
        if artifact.expired:
            raise expired
        if artifact.size > max_bytes:
            raise too_large
        digest, size = hashlib.sha256(), 0
        try:
            async with self._call("GET", self._download_path(artifact), seconds=DOWNLOAD_SECONDS) as response:
                async for chunk in response.aiter_raw():
                    if (size := size + len(chunk)) > max_bytes:
                        raise too_large
                    digest.update(chunk)
                    file.write(chunk)
        except RefusedError as error:
            raise (expired if error.status in (404, 410) else error) from None
        if artifact.sha256 not in (None, digest.hexdigest()):
            raise TransientError(f"The download of {artifact.name} does not match its digest.")

    async def _pages(self, path: str, parse: Callable[[bytes], list[T]]) -> list[T]:
        """Counts pages itself: behind a proxy, the address in a Link header may not be one that we can use."""
        items: list[T] = []
        for page in range(1, MAX_PAGES + 1):
            async with self._call("GET", f"{path}?per_page=100&page={page}") as response:
                try:
                    items += parse(await http.read(response, MAX_PAGE_BYTES))
                except ValidationError:
                    raise RemoteError(f"The answer is not one of {self.title}'s API. Check base_url.") from None
            if "next" not in response.links and not response.headers.get("x-next-page"):
                return items
        raise RemoteError(f"The pipeline has more than {MAX_PAGES} pages of artifacts or jobs.")

    async def _post(self, path: str, fields: Mapping[str, object]) -> None:
        async with self._call("POST", path, json.dumps(fields).encode()) as response:
            if response.status_code != 201:
                raise RemoteError(f"The answer is not one of {self.title}'s API. Check base_url.")

    @asynccontextmanager
    async def _call(
        self, method: str, path: str, body: bytes | None = None, seconds: float = CALL_SECONDS
    ) -> AsyncIterator[httpx.Response]:
        """A successful response. Once a redirect leaves the API's scheme, host or port, the token stays behind."""
        url, at_home = httpx.URL(self.base_url + path), True
        own = {**self.headers, "Authorization": f"Bearer {self.token}"}
        own |= {"Content-Type": "application/json"} if body else {}
        for _ in range(MAX_REDIRECTS + 1):
            async with http.exchange(method, url, own if at_home else {}, body, self.private, seconds) as response:
                if response.is_success:
                    yield response
                    return
                if not response.has_redirect_location:
                    raise await self._failure(response, url, at_home)
            target = _redirected(url, response.headers["location"])
            at_home = at_home and (target.scheme, target.netloc) == (url.scheme, url.netloc)
            if body and not at_home:
                raise RemoteError(f"{url.host} sends statuses on to {target.scheme}://{target.host}. Check base_url.")
            url = target
        raise RemoteError(f"{self.title} redirected more than {MAX_REDIRECTS} times.")

    async def _failure(self, response: httpx.Response, url: httpx.URL, at_home: bool) -> RemoteError:
        status, wait = response.status_code, http.retry_after(response.headers)
        if not at_home:  # A link into the provider's storage is soon stale, and the next try gets a new one.
            return TransientError(f"{url.host}, to which {self.title} redirected, answered {status}.", wait)
        said = ""
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            said = str(json.loads(await http.read(response, MAX_MESSAGE_BYTES))["message"])
        said = shorten(said.replace(self.token, "[token]"), 200).rstrip(".")
        message = f"{self.title} answered {status}" + (f": {said}." if said else ".")
        if status == 429 or (status == 403 and (wait or "rate limit" in said.lower())):
            return TransientError(f"{self.title}'s rate limit was reached.", wait or RATE_LIMIT_SECONDS)
        if status in (408, 409) or status >= 500:
            return TransientError(message, wait)
        advice = f" Check that the token is valid and has {self.permissions}." if status in (401, 403, 404) else ""
        return RefusedError(message + advice, status, said)


def shorten(text: str, length: int) -> str:
    """One line that both providers take. GitHub refuses a character of four bytes."""
    line = "".join(c if c.isprintable() and c <= "\uffff" else "?" for c in " ".join(text[: 10 * length].split()))
    return line if len(line) <= length else line[: length - 1] + "…"


def _redirected(url: httpx.URL, location: str) -> httpx.URL:
    try:
        target = http.parse_url(str(url.join(location)))
    except (httpx.InvalidURL, ValueError):
        raise RemoteError(f"{url.host} redirected to something that is not an HTTP address.") from None
    if (url.scheme, target.scheme) == ("https", "http"):
        raise RemoteError(f"{url.host} redirected from HTTPS to plain HTTP.")
    return target
