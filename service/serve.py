"""`opblame serve`: the API and the dashboard, with a worker in a process beside them."""

import gc
import logging
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing
from threading import Event, Lock, Thread
from types import FrameType

import uvicorn

from opblame.service.app import make_app
from opblame.store.access import new_secret
from opblame.store.core import Store
from opblame.store.logs import configure_logs
from opblame.store.secrets import write_once
from opblame.store.settings import Settings
from opblame.verifier.schema.errors import InputError
from opblame.workers.sandbox.confinement import script

log = logging.getLogger(__name__)

RESTART_SECONDS = 2
REQUESTS_FINISH_SECONDS = 20
MISCONFIGURED = 2


class EmbeddedWorker(Thread):
    """Keeps one worker running. It stops when its stdin closes, so it can't outlive this process."""

    def __init__(self, settings: Settings, address: str, give_up: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self.command = [*script("embedded"), str(settings.data), address]
        self.give_up = give_up
        self.status = 0
        self._stopping, self._starting = Event(), Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def run(self) -> None:
        while True:
            with self._starting:
                if self._stopping.is_set():
                    return
                self._process = subprocess.Popen(self.command, stdin=subprocess.PIPE, start_new_session=True)
            status = self._process.wait()
            if status == MISCONFIGURED:
                self.status = status
                self.give_up()
                return
            if not self._stopping.is_set():
                log.error("The worker died; starting another", extra={"status": status})
            self._stopping.wait(RESTART_SECONDS)

    def stop(self, number: int) -> None:
        with self._starting:
            self._stopping.set()
            if self._process:
                self._process.send_signal(number)


class Server(uvicorn.Server):
    worker: EmbeddedWorker | None = None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's own, this does not raise the signal again at the end, while the worker still drains."""
        self.force_exit, self.should_exit = self.should_exit, True
        if self.worker:
            Thread(target=self.worker.stop, args=[sig]).start()  # A signal handler must not wait for a lock.


def serve(settings: Settings, host: str, port: int, with_worker: bool) -> int:
    configure_logs(settings)
    with _listen(host, port) as listener, closing(Store(settings)) as store:
        is_new = not (settings.data / "token").exists()
        token = settings.token.get_secret_value() if settings.token else _saved_token(settings)
        config = uvicorn.Config(
            make_app(store, token),
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=REQUESTS_FINISH_SECONDS,
        )
        server = Server(config)
        # A large report makes 100,000 objects. With the defaults, collecting takes half of its page's time.
        gc.freeze()
        gc.set_threshold(50_000)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        if with_worker:
            server.worker = EmbeddedWorker(
                settings, listener.getsockname()[0], lambda: server.handle_exit(signal.SIGTERM, None)
            )
            server.worker.start()

        shown = "localhost" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        url = f"http://{shown}:{listener.getsockname()[1]}"
        print(f"Serving at {url}", flush=True)
        if not settings.token:
            # In the fragment, which a browser sends to no server or proxy. A log has more readers than a terminal.
            print(f"Sign in at {url}/sign-in" + (f"#{token}" if is_new or sys.stdout.isatty() else ""))
            print(f"The admin token is in {settings.data / 'token'}", flush=True)
        server.run([listener])
        if not server.worker:
            return 0
        server.worker.join()
        return server.worker.status


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except (OSError, OverflowError) as error:
        raise InputError(f"Can't listen on {host} port {port}: {error}. Choose another --host or --port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio skips this on a socket of protocol 0.
    return listener


def _saved_token(settings: Settings) -> str:
    path = settings.data / "token"
    if not path.exists():
        write_once(path, new_secret())
    if not (token := path.read_text(encoding="utf-8").strip()):
        raise InputError(f"{path} is empty. Delete it to have a new admin token made.")
    return token
