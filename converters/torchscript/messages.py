"""The commands of TorchScript's host, beyond those of every source."""

from typing import Protocol, TypedDict, final

from opblame.converters.process.messages import Failed, InputEntry, Refused, Stored
from opblame.converters.pytorch.messages import TorchCommands


@final
class Arguments(TypedDict):
    types: dict[str, str]
    """Of each input, in order; empty where it is a tensor of any type."""
    needed: int
    """How many of them must be given."""
    weights: str
    """The type of the module's weights, if it has any."""


class ScriptCommands(TorchCommands, Protocol):
    def signature(self, model: str) -> Arguments | Refused | Failed: ...

    def take(self, inputs: list[InputEntry], samples: list[Stored]) -> None:
        """The file declares no shapes, so it is loaded for these inputs. They go ahead of every command of a source."""
