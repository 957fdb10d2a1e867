"""The commands of PyTorch's hosts, beyond those of every source."""

from typing import NotRequired, Protocol, TypedDict, final

from opblame.converters.process.messages import DeviceCommands, Exported, Failed, SourceCommands, Stored, Traced


class IsolatedNodes(TypedDict):
    values: Stored
    failed: dict[str, str]
    on_cpu: list[str]
    usable: bool
    """False where the child's GPU can do no more."""


class State(TypedDict):
    """Buffers or attributes that a call writes."""

    names: list[str]
    nodes: list[str]
    """Those that write them."""
    shown: bool
    """A later call gave another result for it."""


class TorchCommands(SourceCommands, Protocol):
    """Of a program and of TorchScript."""

    def use_opset(self, opset: int | None) -> None:
        """For the exports that follow. None is the exporter's default."""

    def kept_state(self, model: str, feeds: Stored) -> list[State]: ...

    def decompositions(self, op: str) -> dict[str, str]:
        """Those that an aten op such as `median` has, by name, each with its source code."""

    def export_decomposed(self, model: str, chosen: dict[str, str], optimize: bool) -> Exported | Failed:
        """With these ops each replaced by the decomposition of that name."""


class ProgramCommands(TorchCommands, DeviceCommands, Protocol):
    def trace(self, model: str, feeds: Stored, outputs_only: bool, device: str = "cpu") -> Traced | Failed: ...

    def isolate(self, model: str, traced: Stored, device: str, skip: list[str]) -> IsolatedNodes: ...


class ProbeEntry(TypedDict):
    name: str
    call: str
    constants: Stored
    inputs: Stored
    dynamic: dict[str, list[int]]
    """The dynamic axes of each operand."""


@final
class SavedProbes(TypedDict):
    path: NotRequired[str]
    """Missing where every probe was rejected."""
    rejected: dict[str, str]


class ProbeCommands(ProgramCommands, Protocol):
    def save_probes(self, probes: list[ProbeEntry], types: dict[str, str]) -> SavedProbes | Failed: ...
