"""`make demo`: starts the service, submits the example models and serves until Ctrl-C."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from examples.models import build_all

OPBLAME = [sys.executable, "-m", "opblame"]
DATA = Path("opblame-data")
USUAL_PORT = 8000
VERDICTS = {0: "pass", 1: "fail", 3: "incomplete"}


def choose_port() -> int:
    """The port that `opblame submit` assumes, or 0 for any other if that is taken."""
    with suppress(OSError), socket.create_server(("127.0.0.1", USUAL_PORT)):
        return USUAL_PORT
    return 0


def submit_examples(url: str, environment: dict[str, str]) -> None:
    print("Building the example models", flush=True)
    summary = []
    for example in build_all(DATA / "examples"):
        print(f"\n=== {example.model.name}: {example.about}", flush=True)
        flags = [f"--target={name}" for name in example.targets]
        flags += [f"--inputs={path}" for path in example.inputs]
        command = [*OPBLAME, "submit", str(example.model), f"--server={url}", *flags]
        status = subprocess.run(command, env=environment, check=False).returncode
        summary.append(f"{VERDICTS.get(status, 'error'):10} {example.model.name}")
    print("", *summary, sep="\n")


def main() -> int:
    # The demo keeps to SQLite and a folder, whatever service this shell is set up for.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OPBLAME_")}
    (DATA / "examples").mkdir(parents=True, exist_ok=True)
    command = [*OPBLAME, "serve", f"--port={choose_port()}", f"--data={DATA}"]
    with (
        (DATA / "demo.log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        assert server.stdout
        try:
            if announcement := server.stdout.readline():
                url, token = announcement.split()[-1], (DATA / "token").read_text(encoding="utf-8").strip()
                submit_examples(url, environment | {"OPBLAME_TOKEN": token})
                print(f"\nDashboard: {url}/sign-in#{token}\nServing until Ctrl-C.", flush=True)
            if status := server.wait():
                print((DATA / "demo.log").read_text(encoding="utf-8"), file=sys.stderr)
            return status
        except KeyboardInterrupt:
            return 0
        finally:
            server.terminate()


if __name__ == "__main__":
    sys.exit(main())
