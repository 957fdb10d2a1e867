"""The work of `opblame submit`: starts a run on the server for each model, and collects the reports."""

import logging
import os
import sys
import tempfile
import zipfile
from argparse import Namespace
from collections import defaultdict
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

from opblame.ci.gate import Verified
from opblame.ci.origin import read_origin
from opblame.ci.waivers import Waiver
from opblame.cli import remote_fix
from opblame.cli.batch import given_baselines, run_plan
from opblame.cli.destinations import prepare
from opblame.cli.plan import Check
from opblame.client import Attachment, Client, Fields, interrupt_on_signals
from opblame.verifier.inputs.files import samples_in
from opblame.verifier.schema.errors import InputError, InternalError
from opblame.verifier.schema.escaping import for_terminal
from opblame.verifier.schema.file_content import check_is_content, natural_order
from opblame.verifier.schema.option_fields import OPTION_FIELDS
from opblame.verifier.schema.options import Options
from opblame.verifier.sources.formats import external_files, locate
from opblame.views.terminal import Progress
from opblame.workers.sandbox.file_names import MAX_FILES, input_names
from opblame.workers.sandboxed.archives import is_archive


def run_remote(args: Namespace) -> int:
    plan = prepare(args)
    to_fix = remote_fix.check_usage(plan, args) if args.fix or args.output else None
    if not (token := os.environ.get("OPBLAME_TOKEN", "").strip()):
        raise InputError("Set OPBLAME_TOKEN. `opblame serve` keeps its admin token in opblame-data/token.")
    if args.verbose:
        logging.basicConfig(level=logging.INFO, format="%(message)s")
    pipeline = read_origin(os.environ)
    origin = {key: value if (flag := getattr(args, key)) is None else flag for key, value in asdict(pipeline).items()}
    if args.fail_on == "new" and not (origin["default_branch"] or args.baseline):
        raise InputError("--fail-on new compares with the default branch. Name it with --default-branch.")
    baselines = given_baselines(plan, args)

    progress = Progress()
    client = Client(args.server, token, args.project, progress, patient=bool(pipeline.repository))
    runs = Runs(client, progress, [(key, str(value)) for key, value in origin.items() if value])
    interrupt_on_signals()
    with closing(client):
        try:
            if to_fix:
                return remote_fix.fix_remotely(runs, to_fix, args)
            for check in plan.checks:
                runs.start(check, plan.waivers)
            return run_plan(plan, args, runs.finish, baselines)
        finally:  # Also where writing to a closed terminal fails before its signal comes.
            runs.cancel()


class Runs:
    """All are started before any is awaited, so that the server's workers can share them."""

    def __init__(self, client: Client, progress: Progress, origin: Fields) -> None:
        self.client, self.progress, self._origin = client, progress, origin
        self._open: dict[str, dict[str, Any]] = {}
        self._notes: dict[str, list[str]] = defaultdict(list)
        self._refused: dict[str, Exception] = {}

    def start(self, check: Check, waivers: list[Waiver], fix: str = "") -> None:
        fields = [("name", check.name), *self._origin, *form_fields(check.options, bool(check.save_engine))]
        fields += [
            ("waiver", it.model_dump_json(exclude_none=True)) for it in waivers if it.model in (None, check.name)
        ]
        fields += [("fix", fix)] if fix else []
        try:
            with self.progress:
                files = attachments(check.model, check.converted, check.inputs, self._notes[check.name])
                if check.engine:
                    check_is_content(check.engine)
                    files.append(Attachment("engine", check.engine.name, check.engine))
                self._open[check.name] = self.client.start(files, fields)
        except Exception as error:  # Raised again in the model's turn, so that the others still start.
            self._refused[check.name] = error

    def finish(self, check: Check) -> Verified:
        client = self.client
        with self.progress:
            run = self.wait(check)
            report, waivers = client.report(run["id"]), client.waivers(run["id"])
            report.notes += self._notes[check.name]
            baseline = client.report(run["baseline"]) if run.get("baseline") else None
            _download(client, run, check.repro, check.save_engine)
        if not check.repro:
            for finding in report.findings:
                finding.reproducer = ""
        if run["from_fork"] and report.findings:
            report.notes.append("A fork's own waivers do not count. It has those of the default branch.")
        link = self.announce(run)
        return Verified(report, link, baseline, self._link(run["baseline"]) if baseline else "", waivers)

    def wait(self, check: Check) -> dict[str, Any]:
        """The run, once it has its report."""
        if check.name in self._refused:
            raise self._refused[check.name]
        run = self.client.wait(self._open[check.name])
        del self._open[check.name]
        if run.get("crashed"):
            raise InternalError(f"{run['error']} The run is {self._link(run['id'])}")
        if run["status"] != "done":
            raise InputError(run["error"] or f"The run was cancelled: {self._link(run['id'])}")
        return run

    def announce(self, run: dict[str, Any]) -> str:
        link, state = self._link(run["id"]), "An earlier report was reused" if run["reused_from"] else "Stored"
        print(for_terminal(f"{state}: {link}"), file=sys.stderr)
        return link

    def cancel(self) -> None:
        for run in self._open.values():
            self.client.cancel(run["id"])

    def _link(self, run_id: str) -> str:
        return f"{self.client.server}/runs/{run_id}"


def form_fields(options: Options, save_engine: bool = False) -> Fields:
    changed = [(OPTION_FIELDS[name], value) for name, value in options.model_dump(exclude_defaults=True).items()]
    fields = [(option.field, text) for option, value in changed for text in option.texts(value)]
    return [*fields, ("save_engine", "true")] if save_engine else fields


def attachments(
    model: Path, converted: Path | None, inputs: list[Path], notes: list[str] | None = None
) -> list[Attachment]:
    files = []
    for field, path in (("model", locate(model)), ("converted", converted)):
        if path:
            files.append(Attachment(field, path.name, path))
            for data in [] if is_archive(path) and path.is_file() else external_files(path):
                files.append(Attachment(f"{field}_data", os.path.relpath(data, path.parent), data))
    sources = [source for path in inputs for source in samples_in(path, [] if notes is None else notes)]
    for source, name in zip(sources, input_names([source.absolute() for source in sources]), strict=True):
        if source.is_dir():  # Of ONNX's test data. The number keeps apart folders of one name.
            folder = f"{len(files)}/{source.resolve().name}"
            inside = sorted([*source.glob("input_*.pb")] or source.glob("test_data_set*/input_*.pb"), key=natural_order)
            files += [Attachment("inputs", f"{folder}/{file.relative_to(source)}", file) for file in inside]
        else:
            check_is_content(source)
            files.append(Attachment("inputs", name, source))
    if len(files) > MAX_FILES:
        raise InputError(
            f"A run takes {MAX_FILES:,} files, and this has {len(files):,}. Put more samples in each file."
        )
    return files


def _download(client: Client, run: dict[str, Any], repro: Path | None, engine: Path | None) -> None:
    outputs = {file["role"]: file for file in run["files"]}
    if repro and "reproducers" in outputs:
        with tempfile.TemporaryFile() as archive:
            client.download(run["id"], outputs["reproducers"], archive)
            try:
                with zipfile.ZipFile(archive) as reproducers:
                    reproducers.extractall(repro)  # zipfile makes no links, and drops any ".." from a name.
            except zipfile.BadZipFile as error:
                raise InputError(f"The reproducers from {client.server} can't be unpacked: {error}.") from None
    if engine and "engine" in outputs:
        client.save(run["id"], outputs["engine"], engine)
