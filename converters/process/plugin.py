"""Inside a child: makes a backend of a third party's module, which imports nothing of opblame."""

from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from opblame.converters import containers
from opblame.converters.backend import Array, Feeds, Program, Result, Settings, UnavailableError
from opblame.converters.process.messages import Traits


class Plugin:
    def __init__(self, module: ModuleType) -> None:
        self.module = module

    def describe(self) -> dict[str, str]:
        for name in ("describe", "build"):
            if not callable(getattr(self.module, name, None)):
                raise UnavailableError(f"its module, {self.module.__name__}, has no function {name}.")
        if not isinstance(versions := self.module.describe(), dict):
            raise UnavailableError(f"its describe() returned a {type(versions).__name__}, not a dict of versions.")
        return {str(name): str(version) for name, version in versions.items()}

    def traits(self) -> Traits:
        return {
            "gpu": bool(getattr(self.module, "GPU", False)),
            "built_on": str(getattr(self.module, "BUILT_ON", "")),
            "containers": bool(getattr(self.module, "CONTAINERS", False)),
        }

    def build(self, model: Path, feeds: Feeds, settings: Settings) -> Program:
        if not callable(run := self.module.build(model, _own(feeds))):
            raise UnavailableError(f"its build() returned a {type(run).__name__}, not a function")

        def program(feeds: Feeds) -> Result:
            if not isinstance(outputs := run(_own(feeds)), dict):
                raise UnavailableError(f"its plugin returned a {type(outputs).__name__}, not a dict by output name")
            return Result({name: _as_array(value) for name, value in outputs.items()})

        return program


def _as_array(value: object) -> Array:
    """A list of numbers is a tensor. In a map, Python's floats stand for float32, which is all that ZipMap gives."""
    items = value if isinstance(value, list) else [value]
    if value is not None and not all(isinstance(item, np.ndarray | dict) for item in items):
        return np.asarray(value)
    has_floats = any(isinstance(item, dict) and float in map(type, item.values()) for item in items)
    return containers.pack(value, np.float32 if has_floats else None)


def _own(feeds: Feeds) -> dict[str, Any]:
    """Our arrays are read-only views of files, which many libraries refuse."""
    return {name: containers.unpack(a) if containers.layout_of(a) else a.copy() for name, a in feeds.items()}
