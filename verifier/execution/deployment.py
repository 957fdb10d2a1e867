"""What a target is given: a graph, the settings to build it with, and how those were derived."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Literal

from opblame.converters.backend import Settings
from opblame.verifier.graph.structure import Graph, Node

Level = Literal["ENABLE_EXTENDED", "ENABLE_BASIC", "DISABLE_ALL"]


@dataclass(frozen=True)
class BuildSettings:
    """None leaves a setting to the backend. Each backend's module says which of them it takes."""

    level: Level | None = None
    disabled: tuple[str, ...] | None = None
    """Passes of the optimiser."""
    config: tuple[tuple[str, str], ...] | None = None
    """Entries of the session's configuration."""
    compile: bool | None = None
    """False spares a simulated target its builder."""
    float64: bool | None = None
    """False spares a target the search for float64 tensors."""
    save_engine: str | None = None

    def message(self) -> Settings:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True, eq=False)
class Deployment:
    graph: Graph
    settings: BuildSettings = BuildSettings()
    source: "Deployment | None" = None
    """What a rewrite made it from."""
    origins: Mapping[Node, tuple[Node, ...]] = field(default_factory=dict)
    """For each node that the rewrite made, the nodes of the source that it stands for."""
    notes: tuple[str, ...] = ()
    """What the rewrite left as it was, and why."""
