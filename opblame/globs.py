"""Expands a pattern of inputs, where no shell has: in quotes, in `opblame.toml` or in Python."""

import glob
import re
from pathlib import Path

from opblame.verifier.schema.file_content import natural_order


def matching(pattern: Path, folder: Path = Path()) -> list[Path]:
    """A file that has the very name is no pattern. One that matches nothing is left to be refused as missing."""
    if not re.search(r"[*?[]", str(pattern)) or (folder / pattern).exists():
        return [folder / pattern]
    found = glob.glob(str(pattern), root_dir=folder, recursive=True)  # noqa: PTH207
    return sorted((folder / each for each in found), key=natural_order) or [folder / pattern]
