"""The outbound client. Addresses other than this test's own listeners are only ever given to pure functions."""

import asyncio
import socket
import ssl
import subprocess
import time
from email.utils import formatdate
from ipaddress import ip_address, ip_network

import httpx
import pytest

from opblame.integrations import http
from opblame.integrations.addresses import is_allowed
from opblame.integrations.errors import RemoteError, TransientError
from tests.integrations.server import LOOPBACK, Reply, Server

NOT_PUBLIC = """
    127.0.0.1 127.9.9.9 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 192.0.0.192
    168.63.129.16 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00:ec2::254 fec0::1 ff02::1
    ::ffff:127.0.0.1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1:: 2001::1
"""


def get(url, private=LOOPBACK, seconds=30, max_bytes=100):
    async def once():
        async with http.exchange("GET", httpx.URL(url), {}, None, private, seconds) as response:
            return response.status_code, await http.read(response, max_bytes)

    return asyncio.run(once())


@pytest.fixture
def server():
    with Server() as server:
        yield server


def test_only_public_addresses_are_allowed():
    assert [text for text in NOT_PUBLIC.split() if is_allowed(ip_address(text), [])] == []
    public = ["140.82.112.5", "2606:4700::1111", "::ffff:140.82.112.5", "64:ff9b::140.82.112.5"]
    assert all(is_allowed(ip_address(text), []) for text in public)


def test_an_allowed_network_opens_only_itself():
    texts = ["10.1.0.5", "::ffff:10.1.0.5", "10.2.0.5", "169.254.169.254"]
    assert [is_allowed(ip_address(text), [ip_network("10.1.0.0/16")]) for text in texts] == [True, True, False, False]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"])
def test_loopback_is_refused_however_it_is_spelled(server, host):
    with pytest.raises(RemoteError, match="private address"):
        get(f"http://{host}:{server.server_port}/", private=[])
    assert server.connections == 0


def test_the_address_that_was_checked_is_the_one_used(server, monkeypatch):
    real, asked = socket.getaddrinfo, []

    def resolve(host, *arguments, **options):
        asked.append(host)
        return real("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    assert get(f"http://hooks.test:{server.server_port}/")[0] == 204
    assert asked == ["hooks.test"]
    assert server.calls[0].headers["host"] == f"hooks.test:{server.server_port}"


def test_the_certificate_is_checked_against_the_name(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    making = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=DNS:localhost"
    subprocess.run([*making.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Server(tls) as server:
        by_name = f"https://localhost:{server.server_port}/"
        with pytest.raises(TransientError, match="certificate"):
            get(by_name)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        monkeypatch.setattr(http, "_certificates", http._certificates.__wrapped__)
        assert get(by_name)[0] == 204
        with pytest.raises(TransientError, match="certificate"):
            get(server.url)


def test_an_endless_answer_is_cut_off_in_size_and_in_time(server):
    def drip(stream):
        while stream.write(b"x"):
            time.sleep(0.01)

    server.mishaps += [("/", Reply(200, drip))] * 2
    assert get(server.url, max_bytes=3) == (200, b"xxx")
    with pytest.raises(TransientError, match="in time"):
        get(server.url, seconds=0.2, max_bytes=10**6)


def test_the_wait_is_read_from_any_of_the_headers():
    later = int(time.time()) + 1000
    for headers, expected in [
        ({"Retry-After": "1000"}, 1000),
        ({"Retry-After": formatdate(later, usegmt=True)}, 1000),
        ({"X-RateLimit-Remaining": "0", "X-RateLimit-Reset": str(later)}, 1000),
        ({"RateLimit-Remaining": "0", "RateLimit-Reset": str(later)}, 1000),
        ({"X-RateLimit-Remaining": "5", "X-RateLimit-Reset": str(later)}, 0),
        ({"Retry-After": "soon"}, 0),
        ({"Retry-After": "9" * 400}, http.MAX_WAIT_SECONDS),
    ]:
        assert http.retry_after(httpx.Headers(headers)) == pytest.approx(expected, abs=60)
