"""What a file's first bytes say, be it a model or inputs. Nothing here parses one."""

import re
from pathlib import Path

from opblame.verifier.schema.errors import InputError

ZIP = b"PK\x03\x04"
LFS_POINTER = b"version https://git-lfs"
NOT_CONTENT = {
    LFS_POINTER: "is a Git LFS pointer, not the file itself. Run `git lfs pull`.",
    b"<": "is an HTML or XML page, most likely from a download that failed. Download the raw file again.",
    b"\x1f\x8b": "is compressed with gzip. Unpack it first.",
}


def check_is_content(path: Path) -> bytes:
    """Refuse the things that take a binary file's place by accident. Returns the file's first bytes."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the file inside it.")
    if not (head := read_head(path)):
        raise InputError(f"{path.name} is empty. Save or download it again.")
    for start, problem in NOT_CONTENT.items():
        # A safetensors file begins with a length, which may be any byte.
        if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(start) and not is_safetensors(head):
            raise InputError(f"{path.name} {problem}")
    return head


def check_is_weights(path: Path) -> None:
    """Raw weights may begin with any few bytes, so only a long mark counts."""
    if (
        read_head(path)
        .removeprefix(b"\xef\xbb\xbf")
        .lower()
        .startswith((LFS_POINTER, b"<!doctype html", b"<?xml version"))
    ):
        check_is_content(path)


def is_safetensors(head: bytes) -> bool:
    return head[5:10] == b'\0\0\0{"'


def read_head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def natural_order(path: Path) -> list[tuple[int, str]]:
    """For sorting, so that 2.npz comes before 10.npz."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d{1,18})", str(path))]
