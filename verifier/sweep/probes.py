"""Reads the table of probes, and varies each row. `probes.toml` describes its own format."""

import json
import re
import tomllib
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files

import numpy as np
from pydantic import BaseModel, ConfigDict

from opblame.converters.backend import Array
from opblame.converters.process.tensors import dtype_named
from opblame.verifier.schema.sweep import Suite
from opblame.verifier.sweep.cases import Label

TYPES = {
    "f16": "float16",
    "f32": "float32",
    "f64": "float64",
    "i8": "int8",
    "u8": "uint8",
    "i32": "int32",
    "i64": "int64",
    "bool": "bool",
}
OPERAND = re.compile(
    r"(?P<constant>const )?(?P<name>\w+)(?::(?P<type>\w+))?(?:\[(?P<dims>[\dn,]*)]( (?P<span>\S+))?| = (?P<values>.+))"
)
ROWS = 3
"""The size of the axis `n`."""


class Row(BaseModel):
    model_config = ConfigDict(extra="forbid")

    aten: list[str] = []
    onnx: list[str] = []
    operands: list[str]
    types: list[str] = ["f32"]
    empty: bool = True
    opset: int = 20
    results: int = 1


@dataclass(frozen=True)
class Operand:
    name: str
    type: str
    dims: tuple[str, ...]
    span: str
    values: str
    constant: bool

    def describe(self, rows: str) -> str:
        dims = ",".join(rows if dim == "n" else dim for dim in self.dims)
        content = f" = {self.values}" if self.values else f"[{dims}] {self.span}".rstrip()
        return f"{'const ' * self.constant}{self.name}:{self.type}{content}"


@dataclass(frozen=True)
class Probe:
    suite: Suite
    call: str
    operands: tuple[Operand, ...]
    opset: int
    results: int
    rows: int = ROWS
    dynamic: bool = False

    @property
    def op(self) -> str:
        name = re.split(r"\W", self.call)[0]
        return f"aten.{name}" if self.suite == "aten" else name

    @property
    def label(self) -> Label:
        operands = "; ".join(each.describe(f"{'n=' * self.dynamic}{self.rows}") for each in self.operands)
        lead = "aten." if self.suite == "aten" else f"opset{self.opset}."
        return Label(f"{lead}{self.call} of {operands}", self.suite, self.op)

    def dynamic_axes(self, operand: Operand) -> list[int]:
        return [axis for axis, dim in enumerate(operand.dims) if dim == "n" and self.dynamic and not operand.constant]

    def array(self, operand: Operand) -> Array:
        dtype = dtype_named(TYPES[operand.type])
        if operand.values:
            return np.array(json.loads(operand.values)).astype(dtype)
        random = np.random.default_rng(zlib.crc32(f"{self.label.name} {operand.name}".encode()))
        shape = [self.rows if dim == "n" else int(dim) for dim in operand.dims]
        usual = {"b": "0..1", "u": "0..9", "i": "-9..9"}.get(dtype.kind, "-3..3")
        low, high = map(float, (usual if dtype.kind == "b" else operand.span or usual).split(".."))
        if dtype.kind == "f":
            return random.uniform(low, high, shape).astype(dtype)
        return random.integers(int(np.ceil(low)), int(high), shape, endpoint=True).astype(dtype)


@cache
def probes(suite: Suite) -> list[Probe]:
    table = tomllib.loads(files(__package__).joinpath("probes.toml").read_text(encoding="utf-8"))
    rows = [Row.model_validate(row) for row in table["row"]]
    varied = (
        probe
        for row in rows
        for call in (row.aten if suite == "aten" else row.onnx)
        for probe in _vary(row, suite, call)
    )
    return list({probe.label: probe for probe in varied}.values())


def _vary(row: Row, suite: Suite, call: str) -> Iterator[Probe]:
    """One thing at a time, since the product of all would take hours. Only constants are crossed with others."""

    def probe(operands: str, types: str) -> Probe:
        return Probe(suite, call, _operands(operands, types.split(), call), row.opset, row.results)

    first = probe(row.operands[0], row.types[0])
    yield first
    yield from _with_a_constant(first)
    for types in row.types[1:]:
        yield (retyped := probe(row.operands[0], types))
        yield from _with_a_constant(retyped)[-1:] if " " in types else ()
    for operands in row.operands[1:]:
        yield (reshaped := probe(operands, row.types[0]))
        yield from _with_a_constant(reshaped)[-1:]
    if any("n" in operand.dims for operand in first.operands):
        yield replace(first, dynamic=True)
        if row.empty:
            yield replace(first, rows=0)
        if row.empty and suite == "onnx":  # PyTorch takes a dynamic size to be 2 or more.
            yield replace(first, rows=0, dynamic=True)


def _with_a_constant(probe: Probe) -> list[Probe]:
    variable = [operand for operand in probe.operands if not operand.constant]
    return [
        replace(
            probe, operands=tuple(replace(each, constant=each.constant or each is chosen) for each in probe.operands)
        )
        for chosen in (variable if len(variable) > 1 else ())
    ]


def _operands(text: str, types: Sequence[str], call: str) -> tuple[Operand, ...]:
    """Those that the call reads."""
    operands, untyped = [], 0
    for part in text.split("; "):
        if not (found := OPERAND.fullmatch(part)):
            raise ValueError(f"probes.toml: can't read the operand {part!r}")
        kind = found["type"] or types[min(untyped, len(types) - 1)]
        untyped += not found["type"]
        dims = tuple(filter(None, (found["dims"] or "").split(",")))
        if re.search(rf"\b{found['name']}\b(?![=(])", call):
            operands.append(
                Operand(found["name"], kind, dims, found["span"] or "", found["values"] or "", bool(found["constant"]))
            )
    return tuple(operands)
