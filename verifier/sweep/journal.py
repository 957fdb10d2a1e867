"""Keeps the finished parts of a sweep on disk until all are, so that an interrupted one can go on."""

import hashlib
import json
import os
import shutil
import uuid
from importlib.resources import files
from pathlib import Path

from pydantic import ValidationError

from opblame.verifier.schema.sweep import SweepReport


class Journal:
    def __init__(self, circumstances: object, repro: Path | None) -> None:
        """`circumstances` are all that the results depend on, apart from opblame's own code and probes."""
        digest = hashlib.sha256(json.dumps([circumstances, repro and str(repro.resolve())]).encode())
        for package in ("opblame.verifier", "opblame.converters"):
            for path in sorted(Path(str(files(package))).rglob("*")):
                if path.suffix in (".py", ".toml"):
                    digest.update(path.read_bytes())
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self.folder = cache / "opblame" / "sweeps" / digest.hexdigest()[:32]
        self.repro = repro

    def read(self, part: int) -> SweepReport | None:
        try:
            report = SweepReport.model_validate_json((self.folder / f"{part}.json").read_bytes())
        except (FileNotFoundError, ValidationError):
            return None
        written = [self.repro / each.reproducer for each in report.findings if self.repro and each.reproducer]
        return report if all(folder.is_dir() for folder in written) else None

    def write(self, part: int, report: SweepReport) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.folder / f"{uuid.uuid4().hex}.part"
        draft.write_text(report.model_dump_json(), encoding="utf-8")
        draft.replace(self.folder / f"{part}.json")

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
