"""`pyproject.toml` lists every package and data file. An editable install works without, and a wheel does not."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
SETUPTOOLS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]


def files():
    """Each file under a mapped folder, with the dotted name of the folder that it lies in."""
    return {
        path: ".".join([package, *path.parent.relative_to(ROOT / folder).parts])
        for package, folder in SETUPTOOLS["package-dir"].items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
    }


def test_the_packages_are_the_folders_that_hold_code():
    assert SETUPTOOLS["packages"] == sorted({package for path, package in files().items() if path.suffix == ".py"})


def test_the_package_data_is_every_other_file():
    found = files()
    folders = {package: path.parent for path, package in found.items()}
    listed = set()
    for package, patterns in SETUPTOOLS["package-data"].items():
        for pattern in patterns:
            matches = set(folders[package].glob(pattern))
            assert matches, f"{pattern} matches nothing in {package}"
            listed |= matches
    assert listed == {path for path in found if path.suffix != ".py"}
