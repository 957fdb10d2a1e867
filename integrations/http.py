"""The one outbound HTTP client. It checks each address as it connects, and bounds the time that an exchange takes."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cache
from importlib.metadata import version
from ipaddress import ip_address
from ssl import SSLContext

import httpx

from opblame.integrations.addresses import PLAIN_HTTP, Address, Networks, is_allowed, may_go_plain
from opblame.integrations.errors import RemoteError, TransientError

TIMEOUT = httpx.Timeout(60, connect=10)
MAX_WAIT_SECONDS = 24 * 3600


def parse_url(text: str) -> httpx.URL:
    """A URL that a user gave. Raises ValueError. Its host is not looked up, since the answer may change."""
    try:
        url = httpx.URL(text)
        has_host = bool(url.host) and b"%" not in url.raw_host
    except (httpx.InvalidURL, ValueError):
        raise ValueError("it is not a URL") from None
    if url.scheme not in ("http", "https") or not has_host or not 0 < (url.port or 80) < 2**16:
        raise ValueError("write it in full, as https://HOST/PATH")
    if url.userinfo:
        raise ValueError("it may not hold a user name or a password")
    return url.copy_with(fragment=None)


@asynccontextmanager
async def exchange(
    method: str, url: httpx.URL, headers: Mapping[str, str], body: bytes | None, private: Networks, seconds: float
) -> AsyncIterator[httpx.Response]:
    """Send one request, following no redirect. The block reads the response, within `seconds` of the start."""
    fixed = {"Host": url.netloc.decode(), "User-Agent": f"opblame/{version('opblame')}", "Accept-Encoding": "identity"}
    host = url.raw_host.decode()
    try:
        async with asyncio.timeout(seconds), httpx.AsyncHTTPTransport(verify=_certificates()) as transport:
            addresses = await _allowed_addresses(host, private)
            if url.scheme == "http" and "Authorization" in headers:
                addresses = [address for address in addresses if may_go_plain(address, private)]
                if not addresses:
                    raise RemoteError(PLAIN_HTTP.format(host))
            for address in addresses:
                # To the very address that was checked, or DNS could give another the second time.
                request = httpx.Request(
                    method,
                    url.copy_with(host=str(address)),
                    headers={**fixed, **headers},
                    content=body,
                    extensions={"sni_hostname": host, "timeout": TIMEOUT.as_dict()},
                )
                try:
                    response = await transport.handle_async_request(request)
                    break
                except (httpx.ConnectError, httpx.ConnectTimeout):
                    if address == addresses[-1]:
                        raise
            async with aclosing(response):
                yield response
    except (TimeoutError, httpx.TimeoutException):
        raise TransientError(f"{host} did not answer in time.") from None
    except httpx.ConnectError as error:
        raise TransientError(f"Can't connect to {host}: {error}") from None
    except httpx.TransportError as error:  # Its text may quote what either side sent.
        raise TransientError(f"The exchange with {host} broke off ({type(error).__name__}).") from None


async def read(response: httpx.Response, max_bytes: int) -> bytes:
    """The start of the body, as it was sent."""
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) >= max_bytes:
            break
    return bytes(body[:max_bytes])


def retry_after(headers: httpx.Headers) -> float:
    """The seconds that the server asks for: in HTTP's way, or until GitHub's or GitLab's rate limit resets."""
    waits = [0.0]
    with suppress(KeyError, ValueError, OverflowError):
        asked = headers["retry-after"]
        waits.append(int(asked) if asked.isdecimal() else parsedate_to_datetime(asked).timestamp() - time.time())
    for prefix in ("x-ratelimit", "ratelimit"):
        with suppress(KeyError, ValueError, OverflowError):
            if headers[f"{prefix}-remaining"] == "0":
                waits.append(int(headers[f"{prefix}-reset"]) - time.time())
    return min(max(waits), MAX_WAIT_SECONDS)


async def _allowed_addresses(host: str, private: Networks) -> list[Address]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise TransientError(f"The name {host} can't be resolved.") from None
    addresses = dict.fromkeys(ip_address(entry[4][0]) for entry in found)
    if allowed := [address for address in addresses if is_allowed(address, private)]:
        return allowed
    raise RemoteError(f"{host} has a private address. The operator can allow it in OPBLAME_PRIVATE_NETWORKS.")


@cache
def _certificates() -> SSLContext:
    return httpx.create_ssl_context()
