"""Unpacks a CI artifact and finds its models, each with its own files. Runs in the sandbox."""

import errno
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path, PurePosixPath

from opblame.ci.config import Config, read_config
from opblame.ci.waivers import MAX_WAIVERS, Waiver
from opblame.verifier.inputs.files import SUFFIXES as INPUT_SUFFIXES
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.file_content import natural_order
from opblame.verifier.sources.formats import is_model, is_zip, model_format
from opblame.workers.sandbox.file_names import ENGINE_SUFFIXES, MAX_FILES, in_test_data, input_names
from opblame.workers.sandbox.job_folder import JobFolder
from opblame.workers.sandbox.manifest import MAX_MODELS, Manifest, Model, Part, remarks
from opblame.workers.sandboxed import archives

MAX_NESTING = 3
"""CI systems zip what they are given, and people give them tars to keep file modes."""
CONVERTED, CONFIG = "converted.onnx", "opblame.toml"
SETTINGS_FILE = re.compile(r"(config|token|vocab|manifest|metadata|package|report).*\.json$")


class Inventory:
    def __init__(self, tree: Path) -> None:
        self.tree = tree
        self.names: list[PurePosixPath] = []
        self.problems: list[str] = []
        self.notes: list[str] = []
        self.numbers: dict[PurePosixPath, int] = {}
        self._room = 0

    def take(self, download: Path, filename: str, max_bytes: int) -> None:
        """An artifact is a zip, whatever its name, unless it is one file that was uploaded as it is."""
        self._room = archives.allowance(download, max_bytes)
        self.tree.mkdir()
        link = self.tree.with_name("artifact.zip" if is_zip(download) else Path(filename).name or "artifact")
        link.symlink_to(download)
        if self._is_bare_model(link, filename):
            self.names.append(PurePosixPath(Path(filename).name))
            shutil.copyfile(download, self.tree / self.names[0])
        elif archives.is_archive(link):
            self._unpack(link, PurePosixPath(), 1)
        link.unlink()

    def models(self) -> list[Model]:
        files = archives.models_among(self.names, self.tree)
        if len(files) > MAX_MODELS:
            raise InputError(f"It holds more than {MAX_MODELS} models.")
        converted: dict[PurePosixPath, PurePosixPath] = {}
        for name in files:
            origins = _sources_of(name, files)
            if len(origins) == 1 and origins[0] not in converted:
                converted[origins[0]] = name
            elif origins:
                self.problems.append(f"It is unclear which model {name} was made from. Give each pair its own folder.")
        sources = [name for name in files if name not in converted.values()]
        names = sorted(self.names, key=lambda name: natural_order(Path(name)))
        inputs = {name: _users_of(name, sources) for name in names if name not in files}
        models, configs = [], self._configs()
        for source in sources:
            parts = self._with_data(source, is_source=True)
            parts += self._with_data(converted[source], is_source=False) if source in converted else []
            own = [name for name, users in inputs.items() if source in users]
            files_alone = [name for name in own if not in_test_data(name)]
            shown = dict(zip(files_alone, input_names(files_alone), strict=True))
            for name in own:
                parts.append(
                    Part(role="inputs", name=shown.get(name) or "/".join(name.parts[-2:]), number=self._number(name))
                )
            models.append(Model(path=str(source), parts=parts, waivers=_waivers_of(source, configs)))
        for name in (name for name in inputs if name not in self.numbers):
            if name.suffix.lower() in ENGINE_SUFFIXES:
                self.notes.append(f"{name} was not used. To check an engine, run: opblame submit MODEL --engine FILE")
            elif _may_be_inputs(name):
                self.notes.append(f"{name} was not used, since it is not named as the inputs of one model.")
        return models

    def _configs(self) -> dict[PurePosixPath, Config]:
        """By their folders."""
        configs = {}
        for name in (name for name in self.names if name.name == CONFIG):
            try:
                configs[name.parent] = read_config(self.tree / name)
            except InputError as error:
                self.problems.append(str(error).replace(f"{self.tree}/", ""))
        return configs

    def _is_bare_model(self, link: Path, filename: str) -> bool:
        if link.name != "artifact.zip":
            return is_model(link)
        with suppress(InputError):
            if model_format(link) == "torchscript":
                return True
        with archives.explained("The archive"):  # A .pt2 is a zip too.
            return filename.lower().endswith(".pt2") and not archives.may_hold_model(link, self._room)

    def _unpack(self, archive: Path, at: PurePosixPath, depth: int) -> None:
        try:
            with archives.explained(str(at) if at.parts else "The archive"):
                if not archives.may_hold_model(archive, self._room):
                    return
                if depth > MAX_NESTING:
                    raise InputError(f"Archives are opened only {MAX_NESTING} deep.")
                if at.parts:  # Its contents take its place, as a folder of the same name.
                    archive = archive.rename(self.tree.with_name(f"{depth}{''.join(archive.suffixes[-2:])}"))
                names = [at / name for name in archives.extract(archive, self.tree / at, self._room)]
        except InputError as error:
            self.problems.append(str(error))
            return
        if at.parts:
            archive.unlink()
        self._room -= sum((self.tree / name).stat().st_size for name in names)
        self.names += names
        if len(self.names) > MAX_FILES:
            raise InputError(f"It holds more than {MAX_FILES} files.")
        for name in names:
            if archives.is_archive(Path(name)):
                self._unpack(self.tree / name, name, depth + 1)

    def _with_data(self, name: PurePosixPath, is_source: bool) -> list[Part]:
        path = self.tree / name
        data = [file.relative_to(path.parent) for file in archives.weights_of(path)]
        return [
            Part(role="model" if is_source else "converted", name=name.name, number=self._number(name)),
            *(
                Part(
                    role="model_data" if is_source else "converted_data",
                    name=str(file),
                    number=self._number(name.parent / file),
                )
                for file in data
                if file != Path(name.name)
            ),
        ]

    def _number(self, name: PurePosixPath) -> int:
        return self.numbers.setdefault(name, len(self.numbers))


def _waivers_of(model: PurePosixPath, configs: dict[PurePosixPath, Config]) -> list[Waiver]:
    """From each opblame.toml above it. An artifact need not keep the repository's folders, so a file's name may do."""
    waivers = []
    for folder, config in configs.items():
        if model.is_relative_to(folder):
            entries = [entry for entry in config.models if folder / entry.path == model]
            entries = entries or [entry for entry in config.models if PurePosixPath(entry.path).name == model.name]
            titles = {entry.title for entry in entries} or {model.name, str(model)}
            waivers += [waiver for waiver in config.waivers if waiver.model in (None, *titles)]
    return waivers[:MAX_WAIVERS]


def _may_be_inputs(name: PurePosixPath) -> bool:
    """An artifact holds much that is not meant for opblame, such as logs and a tokenizer's files."""
    is_data = name.suffix.lower() in INPUT_SUFFIXES and not SETTINGS_FILE.search(name.name.lower())
    return is_data or archives.is_input(name) or name.name.lower().startswith("input")


def _sources_of(name: PurePosixPath, models: list[PurePosixPath]) -> list[PurePosixPath]:
    """What the file may have been made from: `X.converted.onnx` from an `X` beside it, `converted.onnx` from any."""
    beside = [other for other in models if other.parent == name.parent and other != name]
    if name.name.lower() == CONVERTED:
        return beside
    return [other for other in beside if name.name.lower() == f"{other.stem.lower()}.{CONVERTED}"]


def _users_of(name: PurePosixPath, models: list[PurePosixPath]) -> list[PurePosixPath]:
    """`X.inputs.npz` is for any `X` beside it. Other inputs are for the only `X` in the artifact or in their folder."""
    named = [model for model in models if str(name).lower().startswith(f"{model.with_suffix('')}.input".lower())]
    if named and name.suffix.lower() in INPUT_SUFFIXES:
        return named
    if not archives.is_input(name):
        return []
    data_set = next((folder for folder in name.parents if folder.name.lower() == "inputs"), None)
    home = (data_set or (name.parent if in_test_data(name) else name)).parent
    for group in (models, [model for model in models if model.parent == home]):
        if len({model.with_suffix("") for model in group}) == 1:
            return group
    return []


def survey(job_folder: JobFolder, filename: str, max_bytes: int) -> Manifest:
    """Leaves each file that the manifest names in the results, under its number."""
    (work := job_folder.results / "work").mkdir()
    inventory = Inventory(work / "tree.d")
    try:
        inventory.take(job_folder.given / "artifact", filename, max_bytes)
        models = inventory.models()
    except InputError as error:
        return Manifest(problems=remarks([str(error)]))
    for name, number in inventory.numbers.items():
        (inventory.tree / name).rename(job_folder.results / str(number))
    return Manifest(models=models, problems=remarks(inventory.problems), notes=remarks(inventory.notes))


def main(job_folder: JobFolder, filename: str, max_bytes: int) -> int:
    try:
        job_folder.report.write_text(survey(job_folder, filename, max_bytes).model_dump_json(), encoding="utf-8")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        return errno.ENOSPC
    return 0


if __name__ == "__main__":
    sys.exit(main(JobFolder(Path(sys.argv[1])), sys.argv[2], int(sys.argv[3])))
