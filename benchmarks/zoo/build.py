"""Builds or downloads the zoo: `python -m benchmarks.zoo.build FOLDER [NAME...]`. What is there already is kept."""

import argparse
import subprocess
import sys
import venv
from pathlib import Path

from benchmarks.zoo.catalogue import ZOO, Entry

REQUIREMENTS = Path(__file__).with_name("requirements.txt")
ROOT = Path(__file__).parents[2]
NEEDS = {"whisper_decoder": "piper"}
"""Whisper hears what Piper says."""


def build(folder: Path, entry: Entry) -> None:
    if entry.file(folder).exists() and entry.inputs(folder):
        return
    if earlier := entry.original or NEEDS.get(entry.name):
        build(folder, ZOO[earlier])
    folder = folder.absolute()
    # A file gets its name only once it is whole.
    partial = folder / f"{entry.name}.partial.onnx"
    if entry.tool:
        optimise(folder, entry.tool, ZOO[entry.original].file(folder), partial)
    else:
        subprocess.run([_python(folder), "-m", "benchmarks.zoo.recipes", entry.name, partial], cwd=ROOT, check=True)
    partial.replace(entry.file(folder))


def optimise(folder: Path, tool: str, original: Path, copy: Path) -> None:
    command = [_python(folder.absolute()), "-m", "benchmarks.zoo.optimisers", tool, original, copy]
    subprocess.run(list(map(str, command)), cwd=ROOT, check=True)


def _python(folder: Path) -> Path:
    """Of the venv that has the exporters and optimisers."""
    home, wanted = folder / ".venv", REQUIREMENTS.read_text()
    python, installed = home / "bin/python", home / REQUIREMENTS.name
    if not installed.exists() or installed.read_text() != wanted:
        venv.create(home, with_pip=True, symlinks=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "-r", REQUIREMENTS], check=True)
        installed.write_text(wanted)
    return python


def parser(description: str | None) -> argparse.ArgumentParser:
    def entry(name: str) -> Entry:
        if name not in ZOO:
            raise argparse.ArgumentTypeError(f"the zoo has no {name}, but {', '.join(ZOO)}")
        return ZOO[name]

    made = argparse.ArgumentParser(description=description)
    made.add_argument("folder", type=Path, help="where the models are kept")
    made.add_argument("entries", metavar="NAME", nargs="*", type=entry, default=list(ZOO.values()))
    return made


def main() -> int:
    args = parser(__doc__).parse_args()
    for entry in args.entries:
        build(args.folder, entry)
        print(entry.file(args.folder), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
