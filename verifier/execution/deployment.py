"""What a target is given: a graph, the settings to build it with, and how those were derived."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from operator import le
from typing import Literal

from opblame.converters.backend import Settings
from opblame.converters.process.tensors import Values
from opblame.converters.sharing import Shared
from opblame.verifier.graph.structure import Graph, Node

Level = Literal["ENABLE_EXTENDED", "ENABLE_BASIC", "DISABLE_ALL"]
End = Literal["min", "opt", "max"]
ENDS: tuple[End, ...] = ("min", "opt", "max")
Sizes = dict[str, tuple[int, ...]]
"""By input: its shape or, for one that itself holds a shape, its values."""


@dataclass(frozen=True)
class Profile:
    """A range of shapes, for the inputs that can have several."""

    min: Sizes
    opt: Sizes
    max: Sizes
    by_value: tuple[str, ...] = ()

    @property
    def ends(self) -> dict[End, Sizes]:
        return {"min": self.min, "opt": self.opt, "max": self.max}

    @property
    def is_single(self) -> bool:
        return self.min == self.max

    def sizes_of(self, feeds: Values) -> Sizes:
        return {
            name: tuple(map(int, feeds[name].array().flat)) if name in self.by_value else feeds[name].shape
            for name in self.opt
        }

    def holds(self, sizes: Sizes) -> bool:
        return all(
            len(sizes[name]) == len(low)
            and all(map(le, low, sizes[name]))
            and all(map(le, sizes[name], self.max[name]))
            for name, low in self.min.items()
        )

    def only(self, sizes: Sizes) -> "Profile":
        return Profile(sizes, sizes, sizes, self.by_value)


@dataclass(frozen=True)
class BuildSettings(Shared):
    """None leaves a setting to the backend. Each backend's module says which of them it takes."""

    level: Level | None = None
    disabled: tuple[str, ...] | None = None
    """Passes of the optimiser."""
    config: tuple[tuple[str, str], ...] | None = None
    """Entries of the session's configuration."""
    cut: bool | None = None
    """The model is an extraction, so the names of its inputs and outputs are not of the user's choosing."""
    compile: bool | None = None
    """False spares a simulated target its builder."""
    float64: bool | None = None
    """False spares a target the search for float64 tensors."""
    profile: Profile | None = None
    tf32: bool | None = None
    strict: bool | None = None
    weakly_typed: bool | None = None
    build_only: bool | None = None
    kept: str | None = None
    """A folder for what was built."""
    save_engine: str | None = None
    engine: str | None = None
    """The user's own, to run in place of the graph."""
    engine_profile: int | None = None
    host_code: bool | None = None

    def message(self) -> Settings:
        given = {name: value for name, value in vars(self).items() if value is not None}
        return given | ({"profile": asdict(self.profile)} if self.profile else {})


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
