"""What a user may ask of a verification, apart from the files. Cheap to import.

To add an option, add a field with a default and a docstring to `Options`. Its flag, its key in `opblame.toml`, its
fields in the API's form and on the upload page, and its argument of `opblame.verify` all follow, through
`option_fields.py`. `make options` then writes out the argument's type for editors.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, ValidationError
from pydantic_core import PydanticCustomError

from opblame.converters import specs, toolchains
from opblame.verifier.schema import trtexec
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.metrics import Requirement, parse_row_axis

TARGETS = specs.BUILT_IN
DEFAULT_TARGET = "onnxruntime"
"""Checked on every machine when no target is asked for."""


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


def _readable(parse: Callable[[str], object]) -> AfterValidator:
    def check(text: str) -> str:
        try:
            parse(text)
        except ValueError as error:
            raise PydanticCustomError("syntax", "{why}", {"why": str(error)}) from None
        return text

    return AfterValidator(check)


def _as_texts(value: object) -> object:
    """Python may give one alone."""
    return [str(value)] if isinstance(value, str | int) else value


RequirementText = Annotated[str, _readable(Requirement.parse)]
RowAxisText = Annotated[str, _readable(parse_row_axis)]
Target = Annotated[str, AfterValidator(_well_formed)]
ToolchainName = Annotated[str, AfterValidator(_toolchain_name)]
Precision = Literal["fp32", "tf32", "fp16", "bf16", "int8"]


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


def write_shapes(shapes: dict[str, list[list[int]]]) -> list[str]:
    return [f"{name}={'x'.join(map(str, dims))}" for name, sizes in shapes.items() for dims in sizes]


def parse_feeds(texts: list[str]) -> dict[str, str]:
    """Read `OUTPUT=INPUT` texts."""
    feeds: dict[str, str] = {}
    for text in texts:
        output, _, name = (part.strip() for part in text.partition("="))
        if not (output and name):
            raise InputError(f"Can't read the feed {text!r}. Write it as OUTPUT=INPUT, such as state_out=state.")
        if feeds.setdefault(output, name) != name:
            raise InputError(f"The output {output} is fed to both {feeds[output]} and {name}. Give it one input.")
    return feeds


def write_feeds(feeds: dict[str, str]) -> list[str]:
    return [f"{output}={name}" for output, name in feeds.items()]


def _from_texts(parse: Callable[[list[str]], object]) -> BeforeValidator:
    """Python may write a value as its flag does."""

    def read(value: object) -> object:
        texts = [value] if isinstance(value, str) else value
        try:
            return parse(list(map(str, texts))) if isinstance(texts, list | tuple) else value
        except InputError as error:
            raise PydanticCustomError("syntax", "{why}", {"why": str(error).removesuffix(".")}) from None

    return BeforeValidator(read)


@dataclass(frozen=True)
class Spelling:
    """How users write an option, where its name and type do not say it all."""

    singular: str = ""
    """For a list: the flag and the form field, which are given once for each item."""
    metavar: str = ""
    label: str = ""
    """On the upload page."""
    examples: tuple[str, ...] = ()
    parse: Callable[[list[str]], Any] | None = None
    """For a value that is written as a list of texts. Raises InputError."""
    write: Callable[[Any], list[str]] | None = None
    """The reverse of `parse`."""
    aliases: tuple[str, ...] = ()
    """Other spellings of the flag."""


def _range_end(end: str, example: str) -> Spelling:
    parse, write = trtexec.parse_shapes, trtexec.write_shapes
    return Spelling("", "NAME:DIMS,...", examples=(example,), parse=parse, write=write, aliases=(f"--{end}Shapes",))


RangeEnd = Annotated[dict[str, list[int]], _from_texts(trtexec.parse_shapes)]


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    targets: Annotated[list[Target], Spelling("target", "T", examples=TARGETS)] = []
    """What to check: a built-in target or a plugin's, as NAME, or as NAME@TOOLCHAIN to run it in a toolchain. By
    default onnxruntime, and the TensorRT target that the verifying machine can complete."""
    precision: Precision = "fp32"
    """The precision to convert to and check at. int8 is calibrated on the inputs."""
    keep_fp32: Annotated[
        list[str], BeforeValidator(_as_texts), Spelling("keep_fp32", "NODE|OP", "Keep in float32", ("Softmax",))
    ] = []
    """A node, or an op, that fp16, bf16 and int8 leave in float32."""
    shapes: Annotated[
        dict[str, list[list[NonNegativeInt]]],
        Spelling("shape", "NAME=DIMS", examples=("input_ids=2x32",), parse=parse_shapes, write=write_shapes),
    ] = {}
    """The shape, or shapes, at which to generate an input, by its name."""
    min_shapes: Annotated[RangeEnd, _range_end("min", "ids:1x1,mask:1x1")] = {}
    """The least shapes that TensorRT builds for. By default what the program declares, or the samples' least."""
    opt_shapes: Annotated[RangeEnd, _range_end("opt", "ids:4x64,mask:4x64")] = {}
    """The shapes that TensorRT tunes for. By default the first sample's."""
    max_shapes: Annotated[RangeEnd, _range_end("max", "ids:8x512,mask:8x512")] = {}
    """The greatest shapes that TensorRT builds for. By default what the program declares, or the samples' greatest."""
    no_tf32: Annotated[bool, Spelling(label="Build with TF32 off", aliases=("--noTF32",))] = False
    """Build TensorRT's engine of the untouched model with TF32 off, which trtexec leaves on."""
    steps: Annotated[int | None, Spelling(metavar="N")] = Field(default=None, ge=1)
    """The number of steps to run from each set of inputs, feeding outputs back. By default 1, or 3 with a feed and for
    a decoder that is given no inputs."""
    feed: Annotated[
        dict[str, str],
        _from_texts(parse_feeds),
        Spelling("feed", "OUTPUT=INPUT", examples=("state_out=state",), parse=parse_feeds, write=write_feeds),
    ] = {}
    """The input that an output is fed to in the next step. A decoder's cache and token need none."""
    edges: Annotated[bool, Spelling(label="Try edge inputs")] = False
    """Probe edge values even though inputs are given."""
    seed: int = Field(default=0, ge=0)
    """The seed of generated inputs."""
    atol: Annotated[float | None, Spelling(label="Absolute tolerance")] = Field(default=None, ge=0)
    """The absolute error allowed in the model's outputs, in place of the derived tolerance."""
    rtol: Annotated[float | None, Spelling(label="Relative tolerance")] = Field(default=None, ge=0)
    """The error allowed in the model's outputs, relative to each expected value, in place of the derived tolerance."""
    require: Annotated[
        list[RequirementText],
        BeforeValidator(_as_texts),
        Spelling("require", "[OUTPUT:]METRIC>=BOUND", examples=("top1>=0.99", "logits:cosine>=0.999")),
    ] = []
    """A bound on the mean of a metric, against the model: max_abs, snr_db, cosine, top1, top5, exact or matched."""
    row_axis: Annotated[
        list[RowAxisText], BeforeValidator(_as_texts), Spelling("row_axis", "[OUTPUT=]AXIS", examples=("logits=1",))
    ] = []
    """The axis along which an output's rows lie, for its metrics. By default the last."""
    search_seconds: Annotated[float, Spelling(metavar="S")] = Field(default=120, ge=0)
    """The time allowed, per target, for narrowing faults that only show in a group of nodes."""
    time_limit: Annotated[float | None, Spelling(metavar="SECONDS", label="Time limit, in seconds")] = Field(
        default=None, gt=0
    )
    """The time after which the run of a model ends with what it has found. The rest is reported as not checked."""
    opset: Annotated[int | None, Spelling(metavar="N")] = Field(default=None, ge=7, le=1000)
    """The opset at which to export a PyTorch model, in place of the exporter's default."""
    source_toolchain: Annotated[ToolchainName, Spelling(metavar="NAME", label="The model's toolchain")] = ""
    """The toolchain in which the model's own framework and its exporter run."""

    @property
    def required_targets(self) -> list[str]:
        """Those that a run must check, whatever machine takes it."""
        return self.targets or [DEFAULT_TARGET]


def make_options(**values: object) -> Options:
    """Options from a user's values; None stands for the default."""
    try:
        return Options.model_validate({key: value for key, value in values.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{first['loc'][0]} {first['input']!r}: {first['msg']}.") from None
