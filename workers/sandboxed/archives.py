"""Unpacks a zip or tar that holds a model, and finds the model and its inputs. Runs in the sandbox."""

import lzma
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from opblame.verifier.inputs.files import SUFFIXES as INPUT_SUFFIXES
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.file_content import ZIP, natural_order
from opblame.verifier.schema.model_names import OWN_SUFFIXES, SHARED_SUFFIXES
from opblame.verifier.sources import formats, paddle_files
from opblame.workers.sandbox.file_names import MAX_FILES, check_distinct, in_test_data, relative_name

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_RATIO = 200
"""Trained weights shrink by a tenth or so, and pruned ones by their sparsity. Only filler shrinks this much."""
ALWAYS_ALLOWED_BYTES = 256 * 1024**2
UNREADABLE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError)


@dataclass(frozen=True)
class Contents:
    model: Path
    inputs: list[Path]
    unused: list[str]
    """All else that it holds. What could have been meant as inputs comes first."""


@dataclass(frozen=True)
class Member:
    name: str
    size: int
    is_folder: bool
    is_file: bool
    open: Callable[[], IO[bytes] | None]


def is_archive(path: Path) -> bool:
    """By name, since a .pt2 is a zip too."""
    return path.name.lower().endswith(SUFFIXES)


def is_input(name: PurePosixPath) -> bool:
    is_named_so = name.name.lower().startswith("input") or "inputs" in (part.lower() for part in name.parts[:-1])
    return in_test_data(name) or (is_named_so and name.suffix.lower() in INPUT_SUFFIXES)


def weights_of(model: Path) -> list[Path]:
    with suppress(InputError):  # The model's own run will say what is wrong with it.
        return formats.external_files(model)
    return []


def unpack_inputs(archive: Path, folder: Path, max_bytes: int) -> Path:
    """An archive of nothing but samples, as a folder of its name."""
    with explained(archive.name):
        if not extract(archive, folder / archive.name, allowance(archive, max_bytes)):
            raise InputError("It holds no files.")
    return folder / archive.name


def unpack(archive: Path, folder: Path, max_bytes: int) -> Contents:
    with explained(archive.name):
        return _sort_out(extract(archive, folder, allowance(archive, max_bytes)), folder)


def allowance(archive: Path, max_bytes: int) -> int:
    return min(max_bytes, max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * archive.stat().st_size))


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn whatever goes wrong with the archive into an InputError that names it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except (*UNREADABLE, OSError) as error:
        if isinstance(error, OSError) and error.errno:  # The gzip and bz2 readers raise theirs with no number.
            raise
        cause = str(error).partition("\n")[0].rstrip(":")
        raise InputError(f"{name} can't be unpacked: {cause}. Pack it again, with no password.") from None


def models_among(names: list[PurePosixPath], folder: Path) -> list[PurePosixPath]:
    found = paddle_files.newest_forms([folder / name for name in names if formats.is_model(folder / name)])
    return sorted(PurePosixPath(path.relative_to(folder)) for path in found)


def may_hold_model(archive: Path, allowed: int) -> bool:
    with _open(archive) as opened:
        for member in _members(opened):
            name = PurePosixPath(member.name.replace("\\", "/"))
            if not member.is_folder and not _is_litter(name) and _may_be_model(name, member):
                return True
            # A tar has no index, so to list it is to unpack it.
            if isinstance(opened, tarfile.TarFile) and opened.offset > allowed:
                raise InputError(f"It unpacks to more than the {allowed} bytes allowed.")
    return False


def extract(archive: Path, folder: Path, allowed: int) -> list[PurePosixPath]:
    wanted: list[tuple[PurePosixPath, Member]] = []
    total = 0
    with _open(archive) as opened:
        # Everything is checked before anything is written. Both readers stop at a member's declared size.
        for count, member in enumerate(_members(opened), 1):
            total += max(member.size, 0)
            if count > MAX_FILES:
                raise InputError(f"It has more than {MAX_FILES} entries. Pack only the model and its inputs.")
            if total > allowed:
                raise InputError(f"It unpacks to more than the {allowed} bytes allowed. Send the files unpacked.")
            if member.is_folder:
                continue
            if not member.is_file:
                raise InputError(f"{member.name!r} is a link or a device. Pack the files themselves, as tar -h does.")
            name = relative_name(member.name.replace("\\", "/"))
            if not _is_litter(name):
                wanted.append((name, member))
        check_distinct(str(name) for name, _ in wanted)
        for name, member in wanted:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            source = member.open()
            assert source
            with source, (folder / name).open("xb") as target:
                shutil.copyfileobj(source, target)
    return [name for name, _ in wanted]


def _open(archive: Path) -> zipfile.ZipFile | tarfile.TarFile:
    return zipfile.ZipFile(archive) if archive.name.lower().endswith(".zip") else tarfile.open(archive)


def _members(archive: zipfile.ZipFile | tarfile.TarFile) -> Iterator[Member]:
    if isinstance(archive, zipfile.ZipFile):
        for entry in archive.infolist():
            is_file = stat.S_IFMT(entry.external_attr >> 16) in (0, stat.S_IFREG, stat.S_IFIFO)  # FIFO: `zip -`.
            is_folder = entry.filename.endswith(("/", "\\"))
            yield Member(entry.filename, entry.file_size, is_folder, is_file, partial(archive.open, entry))
    else:
        for info in archive:
            yield Member(info.name, info.size, info.isdir(), info.isfile(), partial(archive.extractfile, info))


def _may_be_model(name: PurePosixPath, member: Member) -> bool:
    if name.suffix.lower() not in SHARED_SUFFIXES:
        return name.name.lower().endswith(OWN_SUFFIXES + SUFFIXES)
    if not member.is_file or not (stream := member.open()):
        return False
    with stream:
        head = stream.read(paddle_files.HEAD_BYTES)
    return head.startswith(ZIP) or paddle_files.is_start_of_json_program(head)


def _is_litter(name: PurePosixPath) -> bool:
    return "__MACOSX" in name.parts or name.name == ".DS_Store" or name.name.startswith("._")


def _sort_out(names: list[PurePosixPath], folder: Path) -> Contents:
    models = models_among(names, folder)
    if len(models) != 1:
        found = ", ".join(map(str, models[:5])) or "none"
        raise InputError(f"It must hold exactly one model, and holds {found}.")
    model = folder / models[0]
    used = {model, *weights_of(model)}
    others = sorted((name for name in names if folder / name not in used), key=lambda name: natural_order(Path(name)))
    inputs = dict.fromkeys(folder / (name.parent if in_test_data(name) else name) for name in others if is_input(name))
    unused = [name for name in others if not is_input(name)]
    unused.sort(key=lambda name: name.suffix.lower() not in INPUT_SUFFIXES)
    return Contents(model, list(inputs), list(map(str, unused)))
