"""`opblame sweep --server URL`: the same sweep, spread over a service's workers."""

import io
import os
import sys
import time
import zipfile
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote
from uuid import uuid4

import httpx

from opblame.client import Client, interrupt_on_signals
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.escaping import for_terminal
from opblame.verifier.schema.report import Finding
from opblame.verifier.schema.sweep import CaseResult, SweepOptions, SweepReport

POLL_SECONDS = 1


def run_remote(options: SweepOptions, args: Namespace, progress: Callable[[str], None]) -> SweepReport:
    if not (token := os.environ.get("OPBLAME_TOKEN", "").strip()):
        raise InputError("Set OPBLAME_TOKEN. `opblame serve` keeps its admin token in opblame-data/token.")
    interrupt_on_signals()
    with closing(SweepClient(args.server, token, args.project, progress)) as client:
        sweep = client.start_sweep(options)
        print(for_terminal(f"Started: {client.server}/sweeps/{sweep['id']}"), file=sys.stderr)
        try:
            report = client.await_report(sweep)
        except KeyboardInterrupt:
            client.cancel_sweep(sweep["id"])
            raise
        changed = (case for change in report.changes for case in (change.before, change.after))
        holders: list[Finding | CaseResult] = [*report.findings, *report.cases, *changed]
        if args.repro:
            client.fetch_reproducers(sweep["id"], sorted({each.reproducer for each in holders} - {""}), args.repro)
        else:
            for each in holders:
                each.reproducer = ""
    return report


class SweepClient(Client):
    def start_sweep(self, options: SweepOptions) -> dict[str, Any]:
        body, headers = options.model_dump(mode="json") | self._project, {"Idempotency-Key": str(uuid4())}
        return self._run(lambda: self._http.post("/sweeps", json=body, headers=headers))

    def await_report(self, sweep: dict[str, Any]) -> SweepReport:
        path = f"/sweeps/{sweep['id']}"
        while sweep["status"] in ("queued", "running"):
            self.progress(sweep["progress"])
            time.sleep(POLL_SECONDS)
            sweep = self._run(lambda: self._http.get(path))
        response = self._send(lambda: self._http.get(f"{path}/report"))
        try:
            return SweepReport.model_validate_json(response.content)
        except ValueError:
            raise InputError(f"The report from {self.server} can't be read. Upgrade opblame to match it.") from None

    def cancel_sweep(self, sweep_id: str) -> None:
        with suppress(httpx.HTTPError):
            self._http.post(f"/sweeps/{sweep_id}/cancel", timeout=5)

    def fetch_reproducers(self, sweep_id: str, names: list[str], folder: Path) -> None:
        for name in names:
            self.progress(f"Downloading {len(names)} reproducers")
            self._unpack(f"/sweeps/{sweep_id}/reproducers/{quote(name, safe='')}", folder)

    def _unpack(self, path: str, folder: Path) -> None:
        try:
            with zipfile.ZipFile(io.BytesIO(self._send(lambda: self._http.get(path)).content)) as archive:
                archive.extractall(folder)  # zipfile makes no links, and drops any ".." from a name.
        except zipfile.BadZipFile as error:
            raise InputError(f"A reproducer from {self.server} can't be unpacked: {error}.") from None
