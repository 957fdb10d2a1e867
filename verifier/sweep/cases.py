"""What the suites are made of."""

from dataclasses import dataclass, field

import onnx

from opblame.converters.backend import Array
from opblame.verifier.schema.sweep import Suite


@dataclass(frozen=True)
class Label:
    name: str
    suite: Suite
    op: str


@dataclass(frozen=True)
class Authority:
    """The outputs that ONNX publishes for a case, or that PyTorch gives."""

    title: str
    outputs: dict[str, Array]
    rtol: float = 0
    atol: float = 0
    """Published outputs are often written with few digits, so they come with a tolerance."""


@dataclass(frozen=True)
class OnnxCase:
    label: Label
    model: onnx.ModelProto
    feeds: dict[str, Array] = field(default_factory=dict)
    authority: Authority | None = None
    unfit: str = ""
    """Why no target can be given it."""
