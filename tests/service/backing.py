"""A real PostgreSQL and a real S3 server on loopback, each the tests' own."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path
from secrets import token_hex

import psycopg
import pytest

from tests.service.waiting import wait_for


def free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Postgres(ExitStack):
    def __init__(self):
        super().__init__()
        debians = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        if not (initdb := shutil.which("initdb") or next(iter(debians), None)):
            pytest.skip("needs PostgreSQL's server: apt-get install postgresql")
        self.programs = Path(initdb).resolve().parent
        self.user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="opblame-pg-")))
        if self.user:
            shutil.chown(self.folder, self.user)
        [self.port] = free_ports(1)
        self._run("initdb", "--username=opblame", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
        self.start()
        self.callback(self.crash)

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -k {self.folder}"
        self._run("pg_ctl", "start", "--wait", f"--log={self.folder / 'log'}", f"--options={options}")

    def crash(self):
        """With no checkpoint, so the next start recovers from the log."""
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def new_database(self):
        server, name = f"postgresql://opblame@127.0.0.1:{self.port}", f"test_{token_hex(4)}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return {"OPBLAME_DATABASE_URL": f"{server}/{name}"}

    def _run(self, program, *arguments):
        command = [self.programs / program, f"--pgdata={self.folder / 'data'}", *arguments]
        subprocess.run(command, user=self.user, cwd=self.folder, stdout=subprocess.DEVNULL, check=True)


class S3(ExitStack):
    KEY, SECRET = "test-key", "test-secret"

    def __init__(self):
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="opblame-s3-")))
        self.port, *others = free_ports(8)
        if shutil.which("weed"):
            command = self._seaweed(others)
        elif shutil.which("moto_server"):
            command = ["moto_server", "--host=127.0.0.1", f"--port={self.port}"]
        else:
            pytest.skip("needs an S3 server on PATH: weed, from SeaweedFS, or moto_server")
        log = self.enter_context((self.folder / "log").open("w"))
        self.callback(self.enter_context(subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)).kill)
        self.url = f"http://127.0.0.1:{self.port}"
        wait_for(lambda: self._put("models"), "the S3 server to make a bucket", pause=0.5)
        wait_for(lambda: self._put("models/first", "--data-binary", "x"), "the S3 server to store", pause=0.5)

    def new_prefix(self):
        return {
            "OPBLAME_FILES_URL": f"s3://models/{token_hex(4)}",
            "AWS_ENDPOINT_URL": self.url,
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": self.KEY,
            "AWS_SECRET_ACCESS_KEY": self.SECRET,
        }

    def _seaweed(self, ports):
        credentials = [{"accessKey": self.KEY, "secretKey": self.SECRET}]
        identity = {"name": "tests", "credentials": credentials, "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        return [
            *("weed", "server", "-dir=.", "-ip=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=1024"),
            *("-volume.max=32", "-s3", "-s3.config=s3.json", "-s3.port.iceberg=0"),
            *(f"-{part}.localSocket={self.folder / part}.sock" for part in ("s3", "filer")),
            *(f"-{name}={port}" for name, port in zip(names, [self.port, *ports], strict=True)),
        ]

    def _put(self, path, *arguments):
        signed = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"{self.KEY}:{self.SECRET}"]
        headers = ["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "-H", "Content-Type: application/octet-stream"]
        command = ["curl", "--fail", "-X", "PUT", *signed, *headers, *arguments, f"{self.url}/{path}"]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0
