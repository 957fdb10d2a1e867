"""The interface between a child process and the runtime that it hosts.

A backend is a module with two functions, `describe` and `build`. It may import numpy, its own runtime and
its siblings in this package, and nothing else of opblame, so that it can run in another Python environment.
One that drives an install (`Spec.native`) also has `tools`, the other programs that a sandbox must show to a given one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from numpy.typing import NDArray

Array = NDArray[Any]
Feeds = Mapping[str, Array]
Settings = Mapping[str, Any]


@dataclass
class Result:
    """One run of a model. Each output is in `outputs` or in `skipped`.

    A node is keyed by its name, or by `#` and its position in the graph where it has none.
    """

    outputs: dict[str, Array]
    skipped: dict[str, str] = field(default_factory=dict)
    """Output name to the reason that *we* could not compute it. Never held against the runtime."""
    warnings: list[tuple[str, str]] = field(default_factory=list)
    """Node ('' for the whole graph) and a warning of the runtime's that a user should read."""
    layers: dict[str, list[str]] = field(default_factory=dict)
    """Node to the runtime's own layers that it became."""
    fallbacks: dict[str, str] = field(default_factory=dict)
    """Node to why it did not run on the target itself."""
    narrowed: dict[str, str] = field(default_factory=dict)
    """Node to a warning that its float64 is computed in float32."""
    renamed: list[tuple[str, str]] = field(default_factory=list)
    """Node and a warning that it made the runtime give one of the model's inputs another name."""
    rejected: list[str] = field(default_factory=list)
    """The skipped outputs whose op the runtime knows, but failed at on these values."""
    unfit: list[tuple[str, str, str]] = field(default_factory=list)
    """An end of the range that it was built for (`min` or `max`), a node, and why it will not run there."""


class RefusedError(Exception):
    """The runtime would not build or run the model. `nodes` maps the nodes that it named to its reasons."""

    def __init__(self, message: str, nodes: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.nodes = dict(nodes or {})


class CrashedError(RefusedError):
    """A process that the backend had started died of the model. The message goes on from the runtime's name."""


class UnavailableError(Exception):
    """This machine, or our own code, cannot do the job. Never held against the runtime."""


Program = Callable[[Feeds], Result]


class Backend(Protocol):
    """Any other exception from `build` or a program counts as the runtime's refusal."""

    def describe(self) -> dict[str, str]:
        """Versions and hardware, by name. Raises UnavailableError where the runtime can't run here."""

    def build(self, model: Path, feeds: Feeds, settings: Settings) -> Program:
        """Convert an ONNX file. The program is called with these feeds, and others of the same shapes.

        With the setting `profile`, it is called with any that its method `accepts` does.
        """
