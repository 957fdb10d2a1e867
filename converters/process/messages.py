"""What parents and children say to each other. A framework's own commands are in the `messages` beside its host.

A command is a method of a protocol: its parameters are the request, and its result is the reply. A host inherits the
protocol and a parent calls through `Child.ask`, so that mypy checks both ends. All travels as JSON, in which a tuple
becomes a list. A reply that may be of several kinds is told apart by a key that only one kind has.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NotRequired, Protocol, TypedDict, final

from opblame.converters.containers import Layout

Stored = dict[str, tuple[str, int, str, tuple[int, ...], Layout | None]]
"""Tensors by name: the file, the offset in it, the type, the shape and the layout."""
Versions = dict[str, str]
Phase = Literal["build", "run"]


class Request(TypedDict):
    command: str
    arguments: dict[str, object]


@final
class Answered(TypedDict):
    result: Any


@final
class Unavailable(TypedDict):
    """This machine, or our own code, could not do the job."""

    unavailable: str


class Commands(Protocol):
    """Those of every host."""

    def describe(self) -> Versions: ...


@final
class Ran(TypedDict):
    """The fields are those of `backend.Result`."""

    built: bool
    """False where a build that was kept served."""
    outputs: Stored
    as_due: list[str]
    skipped: dict[str, str]
    warnings: list[tuple[str, str]]
    layers: dict[str, list[str]]
    fallbacks: dict[str, str]
    narrowed: dict[str, str]
    renamed: list[tuple[str, str]]
    rejected: list[str]
    unfit: list[tuple[str, str, str]]


@final
class NotRun(TypedDict):
    built: bool
    failed: Phase
    message: str
    nodes: dict[str, str]
    """The nodes that the runtime named, to its reasons."""
    spoilt: bool
    """The GPU's driver can do no more in this process."""
    crashed: bool
    """A process that the backend had started died."""


class RuntimeCommands(Commands, Protocol):
    def run(
        self,
        model: str,
        feeds: Stored,
        settings: Mapping[str, Any],
        weight_bytes: int,
        keep: bool,
        turns: Sequence[Stored] = ({},),
        due: Stored | None = None,
    ) -> Ran | NotRun:
        """It runs once for each of the `turns`, with those feeds changed. With none, the model is only built.

        An output with the very bits that are `due` is not sent back.
        """


class Traits(TypedDict):
    gpu: bool
    built_on: str
    containers: bool


class PluginCommands(RuntimeCommands, Protocol):
    def traits(self) -> Traits: ...


class EngineInterface(TypedDict):
    profiles: list[dict[str, list[list[int]]]]
    """For each input, its least, best and greatest shape."""
    by_value: list[str]
    """The inputs that hold a shape, and for which the profiles give values."""
    outputs: list[str]


class EngineCommands(RuntimeCommands, Protocol):
    def interface(self, settings: Mapping[str, Any]) -> EngineInterface: ...


class DeviceCommands(Commands, Protocol):
    def open_device(self, device: str, tf32: bool) -> Versions: ...


class DynamicAxis(TypedDict):
    """Its size is `scale * symbol + shift`, and the symbol lies in `low..high`."""

    symbol: str
    scale: NotRequired[int]
    shift: NotRequired[int]
    low: NotRequired[int]
    high: NotRequired[int | None]


class InputEntry(TypedDict):
    name: str
    dtype: str
    dims: list[int | DynamicAxis]


class NodeEntry(TypedDict):
    name: str
    op: str
    inputs: list[str]
    outputs: list[str]
    module: NotRequired[str]
    source: NotRequired[str]
    arguments: NotRequired[str]
    """Those that are no tensors, as `dim=1 keepdim=False`."""
    condition: NotRequired[str]
    """The tensor by which it chooses a branch."""
    empty: NotRequired[list[str]]
    """The outputs that have no element, whatever the inputs."""


@final
class Description(TypedDict):
    inputs: list[InputEntry]
    nodes: list[NodeEntry]
    outputs: list[str]
    random: list[str]
    """The nodes that draw random numbers."""
    notes: NotRequired[list[str]]
    example: NotRequired[Stored]
    labels: NotRequired[dict[str, str]]
    """Outputs, to the keys under which the model returns them."""


@final
class Refused(TypedDict):
    refusal: str
    """Our own words, which go on from the file's name."""


@final
class Failed(TypedDict):
    failure: str
    """The framework's words."""
    usable: NotRequired[bool]
    """False where the child's GPU can do no more."""
    unsupported: NotRequired[dict[str, str]]
    """Of an export: the nodes that could not be translated, to the reasons."""


@final
class Traced(TypedDict):
    values: Stored


@final
class Exported(TypedDict):
    """The fields are those of the parent's `Export`."""

    path: str
    inputs: dict[str, str]
    outputs: list[tuple[str, str]]
    tensors: dict[str, str]
    origins: dict[str, list[str]]
    unsupported: dict[str, str]


class SourceCommands(Commands, Protocol):
    """Each names its model, so that a child that was started again after a crash loads it again."""

    def load(self, model: str) -> Description | Refused | Failed: ...

    def trace(self, model: str, feeds: Stored, outputs_only: bool) -> Traced | Failed: ...

    def export(self, model: str, optimize: bool) -> Exported | Failed: ...

    def excerpt(self, model: str, nodes: list[str], traced: Stored) -> str | None:
        """The folder that holds a model of these nodes, or None where they make none."""


class ControlCommands(Commands, Protocol):
    def control(self, ops: list[str], given: Stored, gpu: bool) -> Traced | Failed:
        """`y`, from `x` through a chain of ONNX ops. An op's second operand is given under its name."""
