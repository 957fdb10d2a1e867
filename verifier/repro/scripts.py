"""Writes a reproducer's script, which needs numpy and the runtime but not opblame."""

import re
import shutil
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

CONVERTERS = Path(str(files("opblame.converters")))
TEMPLATES = Environment(
    loader=PackageLoader("opblame.verifier.repro"),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.filters["literal"] = ascii  # Names come from the model, and must stay text in the script.


def render(folder: Path, **values: object) -> None:
    """For an ONNX model. The runtime's own lines are in the template that its spec names."""
    (folder / "repro.py").write_text(TEMPLATES.get_template("script.py.jinja").render(values), encoding="utf-8")


def copy_with(script: Path, folder: Path, **constants: bool | float | None) -> None:
    """For a framework's model, whose script is a module beside its host, with constants to be set."""
    text = script.read_text(encoding="utf-8")
    for name, value in constants.items():
        literal = f'float("{value}")' if isinstance(value, float) else repr(value)
        text = re.sub(rf"^({name}\b.* = ).*", rf"\g<1>{literal}", text, count=1, flags=re.MULTILINE)
    (folder / "repro.py").write_text(text, encoding="utf-8")


def take_along(parts: Iterable[str], folder: Path) -> None:
    """Copy code of ours that the script needs, such as what reads TensorRT's parsed network."""
    for part in ("__init__.py", "backend.py", "onnx_nodes.py", *parts):
        source, copy = CONVERTERS / part, folder / "evaluator" / part
        copy.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, copy, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
        else:
            shutil.copy(source, copy)
