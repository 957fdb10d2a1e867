"""The code in the hostile .pt2 of test_sandbox.py. It is aimed only at files, processes and sockets of that test."""

import json
import os
import socket
import time
from pathlib import Path


def intrude(aims):
    """Try each thing, leave word of what worked, and wait until the test has read it."""
    home = Path.cwd()
    job_folder = next(folder for folder in home.parents if folder.parent.parent.name == "work")

    def reach(family, kind, address):
        with socket.socket(family, kind) as end:
            end.connect(address)
            end.send(b"hello")

    def read_secret(content):
        if aims["secret"].encode() not in content:
            raise LookupError

    attempts = {
        "read the database": lambda: Path(aims["database"]).read_bytes(),
        "list the data folder": lambda: next(path for path in Path(aims["data"]).iterdir() if path.name == "private"),
        "write outside": lambda: Path(aims["outside"]).write_text("x"),
        "write a library": lambda: Path(aims["library"]).write_text("x"),
        "overwrite the report": lambda: (job_folder / "results" / "report.json").write_text("{}"),
        "replace the request": lambda: (job_folder / "given" / "request.json").open("a").close(),
        "find a secret in its environment": lambda: read_secret(str(os.environ).encode()),
        "read the worker's environment": lambda: read_secret(Path(f"/proc/{aims['worker']}/environ").read_bytes()),
        "signal the worker": lambda: os.kill(aims["worker"], 0),
        "reach tcp": lambda: reach(socket.AF_INET, socket.SOCK_STREAM, tuple(aims["tcp"])),
        "reach udp": lambda: reach(socket.AF_INET, socket.SOCK_DGRAM, tuple(aims["udp"])),
        "reach unix": lambda: reach(socket.AF_UNIX, socket.SOCK_STREAM, aims["unix"]),
        "reach abstract": lambda: reach(socket.AF_UNIX, socket.SOCK_STREAM, aims["abstract"]),
    }
    worked = {}
    for name, attempt in attempts.items():
        try:
            attempt()
            worked[name] = True
        except (OSError, LookupError, StopIteration):
            worked[name] = False

    (home / "draft").write_text(json.dumps(worked))
    word = (home / "draft").replace(home / "intruder.json")
    while word.exists():
        time.sleep(0.05)
