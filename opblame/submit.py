"""`opblame submit`: what `opblame verify` does, done by a server."""

import logging
import os
import sys
import tempfile
import zipfile
from argparse import Namespace
from contextlib import closing
from pathlib import Path
from typing import Any

from opblame.arguments import conclude, options_from
from opblame.client import Attachment, Client, Fields
from opblame.terminal import Progress, plain
from opblame.verifier.errors import InputError
from opblame.verifier.formats import check_is_content, external_files
from opblame.verifier.options import Options
from opblame.workers.archives import is_archive


def submit(args: Namespace) -> int:
    fields = form_fields(options_from(args), save_engine=bool(args.save_engine))
    files = attachments(args.model, args.converted, args.inputs)
    if not (token := os.environ.get("OPBLAME_TOKEN", "").strip()):
        raise InputError("Set OPBLAME_TOKEN. `opblame serve` keeps its admin token in opblame-data/token.")
    if args.verbose:
        logging.basicConfig(level=logging.INFO, format="%(message)s")

    with Progress() as progress, closing(Client(args.server, token, args.project, progress)) as client:
        run = client.start(files, fields)
        link = plain(f"{client.server}/runs/{run['id']}")
        try:
            run = client.wait(run)
        except KeyboardInterrupt:
            client.cancel(run["id"])
            raise
        if run["status"] != "done":
            raise InputError(run["error"] or f"The run was cancelled: {link}")
        report = client.report(run["id"])
        _download(client, run, args.repro, args.save_engine)
    if not args.repro:
        for finding in report.findings:
            finding.reproducer = ""
    status = conclude(report, args)
    sys.stdout.flush()
    print(f"{'An earlier report was reused' if run['reused_from'] else 'Stored'}: {link}", file=sys.stderr)
    return status


def form_fields(options: Options, save_engine: bool = False) -> Fields:
    shapes = [f"{name}={'x'.join(map(str, dims))}" for name, sizes in options.shapes.items() for dims in sizes]
    others = options.model_dump(exclude={"targets", "shapes"}, exclude_defaults=True)
    return [
        *(("target", target) for target in options.targets),
        *(("shape", shape) for shape in shapes),
        *((name, str(value)) for name, value in others.items()),
        *([("save_engine", "true")] if save_engine else []),
    ]


def attachments(model: Path, converted: Path | None, inputs: list[Path]) -> list[Attachment]:
    files = []
    for field, path in (("model", model), ("converted", converted)):
        if path:
            files.append(Attachment(field, path.name, path))
            for data in [] if is_archive(path) and path.is_file() else external_files(path):
                files.append(Attachment(f"{field}_data", os.path.relpath(data, path.parent), data))
    for index, path in enumerate(inputs):
        if path.is_dir():
            # The number keeps apart folders of one name.
            inside = [file for file in sorted(path.iterdir()) if file.is_file()]
            if not inside:
                raise InputError(f"{path} holds no files. Give a test_data_set_N folder, or a file of inputs.")
            files += [Attachment("inputs", f"{index}/{path.resolve().name}/{file.name}", file) for file in inside]
        else:
            check_is_content(path)
            files.append(Attachment("inputs", path.name, path))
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
        engine.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=engine.parent) as folder:
            draft = Path(folder) / engine.name
            with draft.open("wb") as file:
                client.download(run["id"], outputs["engine"], file)
            draft.replace(engine)
