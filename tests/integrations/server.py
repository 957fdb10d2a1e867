"""An HTTP server on loopback that records what it is sent."""

import json
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_network
from threading import Thread
from urllib.parse import parse_qsl, urlsplit

LOOPBACK = [ip_network("127.0.0.1/32")]


@dataclass
class Call:
    method: str
    path: str
    query: dict
    headers: Message
    body: bytes


@dataclass
class Reply:
    status: int = 200
    body: object = b""
    """Bytes, a function that writes them, or anything to send as JSON."""
    headers: dict = field(default_factory=dict)


class Server(ThreadingHTTPServer):
    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.calls, self.connections = [], 0
        self.mishaps = []
        """(part of a path, reply) pairs. Each takes the place of one answer."""
        Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def verify_request(self, request, address):
        self.connections += 1
        return True

    def answer(self, call):
        return Reply(204)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers.get("content-length", 0)))
        call = Call(self.command, url.path, dict(parse_qsl(url.query)), self.headers, body)
        self.server.calls.append(call)
        if mishap := next((each for each in self.server.mishaps if each[0] in call.path), None):
            self.server.mishaps.remove(mishap)
        reply = mishap[1] if mishap else self.server.answer(call)
        self.send_response(reply.status)
        for name, value in reply.headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        try:
            if callable(reply.body):
                reply.body(self.wfile)
            else:
                self.wfile.write(reply.body if isinstance(reply.body, bytes) else json.dumps(reply.body).encode())
        except ConnectionError:
            pass

    do_POST = do_GET

    def log_message(self, *_):
        pass
