"""A Paddle program as its JSON file has it: read, named and cut up with no call to Paddle.

Values are numbered. A list of tensors is one value, which `builtin.combine` makes and `builtin.split` takes apart.
"""

import copy
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

DIALECTS = {"0": "builtin", "1": "pd_op", "2": "cf"}
DTYPES = {
    "0.t_bool": "bool",
    "0.t_ui8": "uint8",
    **{f"0.t_i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"0.t_f{bits}": f"float{bits}" for bits in (16, 32, 64)},
}
TENSOR, LIST = "0.t_dtensor", "0.t_vec"
PARAMETER, FETCH = "builtin.parameter", "pd_op.fetch"
INPUTS = ("pd_op.data", "pd_op.feed")
GLUE = ("builtin.combine", "builtin.split", "builtin.slice")
ARRAY_WRITES = ("1.array_write_", "1.array_pop")
RANDOM = {
    *("bernoulli", "binomial", "class_center_sample", "dirichlet", "exponential", "gaussian", "gaussian_inplace"),
    *("gumbel_softmax", "multinomial", "poisson", "randint", "randperm", "shuffle_batch", "standard_gamma"),
    *("top_p_sampling", "truncated_gaussian_random", "uniform", "uniform_inplace", "uniform_random_batch_size_like"),
    *("empty", "empty_like"),  # They give whatever was in memory.
}


@dataclass(eq=False)
class Op:
    raw: Json
    kind: str
    name: str
    """The kind, and how many of that kind come before it. Paddle2ONNX names its tensors so too."""
    reads: list[int]
    """With what its blocks capture."""
    results: list[int]

    def attribute(self, name: str) -> Any:
        return _attribute(self.raw, name)

    @property
    def is_random(self) -> bool:
        return any(map(_is_random, _nested(self.raw)))

    @property
    def stored_as(self) -> str:
        """Its name in the .pdiparams file, if it is there. A parameter that does not persist is scratch space."""
        if self.kind == PARAMETER:
            return str(self.raw["A"][3]) if self.raw["OA"][0] else ""
        persists = self.kind in INPUTS and _find(self.raw.get("OA", ()), "persistable")
        return str(self.attribute("name")) if persists and persists[0]["D"] else ""

    @property
    def is_input(self) -> bool:
        return self.kind in INPUTS and not self.stored_as

    @property
    def filled(self) -> list[int]:
        """The tensor arrays that it, or an op in its blocks, writes to."""
        writes = (raw["I"][0]["%"] for raw in _nested(self.raw) if raw["#"] in ARRAY_WRITES)
        return [value for value in dict.fromkeys(writes) if value in self.reads]

    @property
    def is_operand(self) -> bool:
        """Paddle makes an op of each number or list of numbers that the user passed to another."""
        is_number = self.kind == "pd_op.full" and math.prod(self.attribute("shape")) == 1
        return is_number or self.kind == "pd_op.full_int_array"


class Program:
    def __init__(self, document: Json) -> None:
        self.document = document
        self.ops: list[Op] = []
        self.types: dict[int, Json] = {}
        counts = Counter[str]()
        for raw in _block(document)["ops"]:
            kind = _kind(raw)
            inner = {result["%"] for each in _nested(raw) for result in _results(each)}
            reads = [v["%"] for each in _nested(raw) for v in each.get("I", ()) if v["%"] > 0 and v["%"] not in inner]
            self.types |= {result["%"]: result["TT"] for result in _results(raw)}
            self.ops.append(Op(raw, kind, f"{kind}.{counts[kind]}", reads, [r["%"] for r in _results(raw)]))
            counts[kind] += 1
        self.maker = {value: op for op in self.ops for value in op.results}
        self.inputs = {op.attribute("name"): op.results[0] for op in self.ops if op.is_input}
        fetches = sorted((op for op in self.ops if op.kind == FETCH), key=lambda op: op.attribute("col"))
        self.outputs = {op.attribute("name"): op.reads[0] for op in fetches}
        self.used = {value for op in self.ops for value in op.reads}
        self.constant: set[int] = set()
        for op in self.ops:
            is_fixed = not (op.is_input or op.is_random or op.kind == "pd_op.create_array")
            if is_fixed and self.constant.issuperset(op.reads):
                self.constant.update(op.results)

    def dtype(self, value: int) -> str:
        """Empty for anything but a tensor that numpy can hold."""
        kind = self.types[value]
        return DTYPES.get(kind["D"][0]["#"], "") if kind["#"] == TENSOR else ""

    def dims(self, value: int) -> list[int]:
        return list(self.types[value]["D"][1])

    def weights(self) -> list[str]:
        """In the order of the .pdiparams file."""
        return sorted({op.stored_as for op in self.ops} - {""})

    def with_fetches(self, values: Mapping[str, int]) -> Json:
        """The program with these outputs. Each is copied as soon as it is made, before any op can write to it."""
        return self._document([op for op in self.ops if op.kind != FETCH], {}, values, at_once=True)

    def excerpt(
        self, ops: Collection[Op], outputs: Mapping[str, int], names: Mapping[int, str], given: Collection[int] = ()
    ) -> "Program":
        """These ops, with the constants and lists that they read. Other tensors, and those `given`, become inputs."""
        kept, taken = set(ops), set()
        pending = [*outputs.values(), *(value for op in ops for value in op.reads)]
        while pending:
            value = pending.pop()
            if (op := self.maker[value]) in kept:
                continue
            if self.dtype(value) and (value not in self.constant or value in given):
                taken.add(value)
            else:
                kept.add(op)
                pending += op.reads
        inputs = {names[value]: value for value in sorted(taken) if self.maker[value] not in kept}
        return Program(self._document([op for op in self.ops if op in kept], inputs, outputs))

    def _document(
        self, ops: list[Op], inputs: Mapping[str, int], outputs: Mapping[str, int], at_once: bool = False
    ) -> Json:
        unused = 1 + max(result["%"] for op in self.ops for each in _nested(op.raw) for result in _results(each))
        after: dict[Op | None, list[Json]] = {}
        for column, (name, value) in enumerate(outputs.items()):
            fetch = {
                "#": "1.fetch",
                "A": [_entry("name", "0.a_str", name), _entry("col", "0.a_i32", column)],
                "I": [{"%": value}],
                "O": [{"%": unused + column, "TT": self.types[value]}],
                "OA": [_flag("persistable"), _flag("stop_gradient")],
            }
            after.setdefault(self.maker[value] if at_once else None, []).append(fetch)
        raws = [self._data(name, value) for name, value in inputs.items()]
        raws += [raw for op in ops for raw in (op.raw, *after.get(op, ()))] + after.get(None, [])
        region = copy.copy(self.document["program"]["regions"][0])
        region["blocks"] = [_block(self.document) | {"ops": raws}]
        return self.document | {"program": self.document["program"] | {"regions": [region]}}

    def _data(self, name: str, value: int) -> Json:
        attributes = [
            _entry("name", "0.a_str", name),
            _entry("shape", "1.a_intarray", self.dims(value)),
            _entry("dtype", "1.a_dtype", self.dtype(value)),
            _entry("place", "1.a_place", [0, 0, ""]),
        ]
        result = {"%": value, "TT": self.types[value]}
        return {"#": "1.data", "A": attributes, "I": [], "O": [result], "OA": [_flag("stop_gradient")]}


def _block(document: Json) -> Json:
    return dict(document["program"]["regions"][0]["blocks"][0])


def _kind(raw: Json) -> str:
    dialect, _, name = raw["#"].partition(".")
    return PARAMETER if dialect == "p" else f"{DIALECTS.get(dialect, dialect)}.{name}"


def _results(raw: Json) -> list[Json]:
    results = raw["O"] if isinstance(raw["O"], list) else [raw["O"]]
    return list(results)


def _nested(raw: Json) -> Iterator[Json]:
    yield raw
    for region in raw.get("regions", ()):
        for block in region["blocks"]:
            for inner in block["ops"]:
                yield from _nested(inner)


def _attribute(raw: Json, name: str) -> Any:
    return _find(raw.get("A", ()), name)


def _find(entries: Iterable[Any], name: str) -> Any:
    return next((entry["AT"].get("D") for entry in entries if isinstance(entry, dict) and entry["N"] == name), None)


def _is_random(raw: Json) -> bool:
    name = _kind(raw).removeprefix("pd_op.").rstrip("_")
    drops = name in ("dropout", "rrelu") or (name == "rnn" and _attribute(raw, "dropout_prob"))
    return name in RANDOM or bool(drops and not _attribute(raw, "is_test"))


def _entry(name: str, kind: str, value: object) -> Json:
    return {"AT": {"#": kind, "D": value}, "N": name}


def _flag(name: str) -> Json:
    return _entry(name, "0.a_array", [{"#": "0.a_bool", "D": True}])
