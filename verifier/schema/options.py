"""What a user may ask of a verification, apart from the files. Cheap to import."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError
from pydantic_core import PydanticCustomError

from opblame.converters import specs, toolchains
from opblame.verifier.schema.errors import InputError

TARGETS = specs.BUILT_IN
GPU_TARGETS = tuple(name for name in TARGETS if specs.SPECS[name].gpu)
PROGRAM_TARGETS = ("torch-cuda", "torch-tensorrt", "torch-tensorrt-network")
"""These take a PyTorch program as it is, with no ONNX between."""


def base_of(target: str) -> str:
    """Without its `@TOOLCHAIN`."""
    return target.partition("@")[0]


def _well_formed(target: str) -> str:
    """Whether it exists is for the machine that runs it to say: that may have other plugins and toolchains."""
    if not re.fullmatch(f"{specs.NAME}(@{toolchains.NAME})?", target):
        raise PydanticCustomError("target", "Write NAME or NAME@TOOLCHAIN, in lower case. `opblame doctor` lists them")
    return target


def _toolchain_name(name: str) -> str:
    if name and not re.fullmatch(toolchains.NAME, name):
        raise PydanticCustomError("toolchain", "Give the name of a toolchain, as `opblame toolchain list` shows it")
    return name


Target = Annotated[str, AfterValidator(_well_formed)]
ToolchainName = Annotated[str, AfterValidator(_toolchain_name)]
Precision = Literal["fp32", "tf32", "fp16", "bf16"]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    targets: list[Target] = []
    """Empty means `onnxruntime`, and the TensorRT target that the verifying machine can complete."""
    precision: Precision = "fp32"
    shapes: dict[str, list[list[NonNegativeInt]]] = {}
    """Input name to the shapes at which to generate it."""
    edges: bool = False
    seed: int = Field(default=0, ge=0)
    atol: float | None = Field(default=None, ge=0)
    rtol: float | None = Field(default=None, ge=0)
    search_seconds: float = Field(default=120, ge=0)
    """The time allowed, per target, for narrowing faults that only show in a group of nodes."""
    source_toolchain: ToolchainName = ""
    """Where the model's own framework and its exporter run."""


def make_options(**values: object) -> Options:
    """Options from a user's values; None stands for the default."""
    try:
        return Options.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{first['loc'][0]} {first['input']!r}: {first['msg']}.") from None


def parse_shapes(texts: list[str]) -> dict[str, list[list[int]]]:
    """Read `NAME=DIMS` texts, such as `ids=2x32` or `ids=[2, 32]`. A name given twice gets two shapes."""
    shapes: dict[str, list[list[int]]] = {}
    for text in texts:
        name, _, dims = text.rpartition("=")
        sizes = dims.strip("[]() ").lower().replace("x", " ").replace(",", " ").split()
        if not name.strip() or not all(size.isdecimal() and len(size) < 19 for size in sizes):
            raise InputError(f"Can't read the shape {text!r}. Write it as NAME=DIMS, such as input_ids=2x32.")
        shapes.setdefault(name.strip(), []).append([int(size) for size in sizes])
    return shapes
