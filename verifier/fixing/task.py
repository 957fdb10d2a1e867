"""What a search for a precision is given, and what any step of a fix hands back."""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from opblame.converters.process.tensors import Values
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph.structure import Graph
from opblame.verifier.schema.fix import Change
from opblame.verifier.schema.options import Options
from opblame.verifier.stages.stage import Progress


@dataclass(frozen=True)
class Task:
    space: Workspace
    options: Options
    targets: Sequence[str]
    source: Graph
    """The model in ONNX and in full precision."""
    candidate: Graph | None
    """The user's quantised or half-precision file. None where `options.precision` is to be reached from `source`."""
    feeds: Sequence[Values]
    """The samples to tune on, as inputs of `source`."""
    candidate_feeds: Sequence[Values]
    """The same, as inputs of `candidate`."""
    progress: Progress
    is_generated: bool = False
    """The user gave no inputs."""


@dataclass(frozen=True)
class Repair:
    model: onnx.ModelProto
    """Its large weights may point into the workspace."""
    changes: list[Change]
