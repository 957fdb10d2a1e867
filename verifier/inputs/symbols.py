"""The symbols that size a model's dynamic axes."""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from opblame.verifier.graph.structure import Axis, Input
from opblame.verifier.inputs.declared import dynamic_axes
from opblame.verifier.inputs.flow import Flow, Use

OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}
LONGEST_FORMULA = 200
WINDOWED = {"Conv", "ConvTranspose", "ConvInteger", "QLinearConv", "MaxPool", "AveragePool", "LpPool", "SpaceToDepth"}


@dataclass
class Symbol:
    name: str
    position: int
    """Of the first axis that it sizes."""
    rank: int
    """Of the input that has that axis."""
    axes: list[Axis] = field(default_factory=list)
    is_spatial: bool = False
    required: int | None = None
    """The value that a weight's shape leaves it."""

    @property
    def is_batch(self) -> bool:
        return "batch" in self.name.lower() or (self.position == 0 and self.rank > 1 and "seq" not in self.name.lower())

    @property
    def low(self) -> int:
        """The least value at which none of its axes is empty."""
        return max((max(axis.low, -((axis.shift - 1) // axis.scale)) for axis in self.axes), default=1)

    @property
    def high(self) -> int | None:
        return min((axis.high for axis in self.axes if axis.high is not None), default=None)

    def clamp(self, value: int) -> int:
        value = max(value, self.low)
        return value if self.high is None else min(value, self.high)


def find_symbols(inputs: Sequence[Input], flow: Flow | None) -> list[Symbol]:
    """Those that can be chosen freely. An axis such as `past + 1` follows from them."""
    symbols: dict[str, Symbol] = {}
    for declared in inputs:
        rank = len(declared.dims or ())
        axes = dynamic_axes(declared)
        required = _required_sizes(declared, flow) if flow and axes else {}
        has_windows = flow is None or not WINDOWED.isdisjoint(flow.ops)
        for position, axis in axes:
            for name in terms(axis.symbol):
                symbol = symbols.setdefault(name, Symbol(name, position, rank))
                if name == axis.symbol:
                    symbol.axes.append(axis)
                    if position in required and (axis.scale, axis.shift) == (1, 0) and axis.allows(required[position]):
                        symbol.required = required[position]
                    symbol.is_spatial |= has_windows and rank >= 4 and position >= _first_spatial(declared)
    return list(symbols.values())


def _first_spatial(declared: Input) -> int:
    channels_last = declared.dims is not None and declared.dims[-1] in (1, 3, 4)
    return 1 if channels_last else 2


def _required_sizes(declared: Input, flow: Flow) -> dict[int, int]:
    rank = len(declared.dims or ())
    required: dict[int, int] = {}
    for use in flow.uses_in_place(declared.name):
        for axis, size in _against_weight(use, flow).items():
            if size and -rank <= axis < rank:
                required.setdefault(axis % rank, size)
    return required


def _against_weight(use: Use, flow: Flow) -> dict[int, int | None]:
    weight = flow.dims(use.other) if flow.is_constant(use.other) else None
    if not weight:
        return {}
    if use.op in ("Add", "Sub", "Mul", "Div") or (use.op.endswith("Normalization") and use.op[0] in "LR"):
        return {axis - len(weight): size for axis, size in enumerate(weight) if size != 1}
    if use.position != 0:
        return {}
    match use.op:
        case "Conv" if len(weight) > 1 and weight[1]:
            return {1: weight[1] * use.attribute("group", 1)}
        case "ConvTranspose" | "BatchNormalization" | "InstanceNormalization":
            return {1: weight[0]}
        case "MatMul":
            return {-1: weight[-2:][0]}
        case "Gemm":
            return {1 - use.attribute("transA", 0): weight[-1 if use.attribute("transB", 0) else 0]}
        case "LSTM" | "GRU" | "RNN":
            return {-1: weight[-1]}
    return {}


@cache
def _formula(text: str) -> ast.expr | None:
    try:
        tree = ast.parse(text.strip(), mode="eval").body if len(text) <= LONGEST_FORMULA else None
    except (SyntaxError, ValueError):
        return None
    if not isinstance(tree, ast.BinOp):
        return None
    for node in ast.walk(tree):
        is_whole = isinstance(node, ast.Constant) and isinstance(node.value, int)
        if not (is_whole or isinstance(node, ast.BinOp | ast.Name | ast.Load) or type(node) in OPERATORS):
            return None
    # A name such as `batch-size` is no subtraction.
    if isinstance(tree.op, ast.Sub) and isinstance(tree.right, ast.Name) and " " not in text:
        return None
    return tree


def terms(text: str) -> list[str]:
    """The symbols in an axis's name."""
    tree = _formula(text)
    return [node.id for node in ast.walk(tree) if isinstance(node, ast.Name)] if tree else [text]


def size_of(axis: Axis, values: Mapping[str, int]) -> int:
    def evaluate(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            left, right = evaluate(node.left), evaluate(node.right)
            return OPERATORS[type(node.op)](left, right) if right or isinstance(node.op, ast.Add | ast.Sub) else 0
        return values[node.id] if isinstance(node, ast.Name) else int(ast.literal_eval(node))

    tree = _formula(axis.symbol)
    return max(axis.size(evaluate(tree) if tree and axis.symbol not in values else values[axis.symbol]), 0)
