"""Valid values for inputs that set a shape, an axis or a count."""

import math
from collections.abc import Sequence

from opblame.verifier.inputs.flow import Dims, Use

RANGES: dict[tuple[str, int], tuple[float, float]] = {
    ("Range", 0): (0, 1),
    ("Range", 1): (4, 8),
    ("Range", 2): (1, 2),
    ("Slice", 1): (0, 1),
    ("Slice", 2): (2, 5),
    ("Slice", 4): (1, 2),
    ("Pad", 1): (0, 2),
    ("Trilu", 1): (-1, 1),
    ("OneHot", 1): (8, 12),
    ("Dropout", 1): (0, 0.5),
    ("Resize", 1): (0, 1),
    ("SequenceAt", 1): (0, 0),
}
AXES = {("Slice", 3), ("Pad", 3), ("Unsqueeze", 1), ("CumSum", 1), ("CumProd", 1), ("DFT", 2)}


def dim_at(dims: Dims | None, axis: int) -> int | None:
    return dims[axis] if dims and -len(dims) <= axis < len(dims) else None


def valid_range(use: Use, data: Dims | None) -> tuple[float, float]:
    """`data` is the shape of the node's first operand."""
    if use.op == "TopK":
        most = dim_at(data, use.attribute("axis", -1)) or 1
        return min(2, most), min(most, 8)
    if _is_axis(use):
        return 0, max(len(data or ()) - 1, 0)
    return RANGES.get((use.op, use.position), (2, 4))


def valid_elements(use: Use, data: Dims | None, count: int) -> Sequence[float] | None:
    """For operands whose elements must agree with each other or with the data."""
    if _is_axis(use):
        return range(count) if count > 1 else None
    if data is None or None in data or not count:
        return None
    shape = [size or 0 for size in data]
    padded = [1] * (count - len(shape)) + shape
    match use.op, use.position:
        case "Reshape", 1:
            turned = padded[::-1]
            return [*turned[: count - 1], math.prod(turned[count - 1 :])]
        case "Expand", 1:
            return [3 if size == 1 else size for size in padded[-count:]]
        case "Squeeze", 1:
            return [axis for axis, size in enumerate(shape) if size == 1][:count] or None
        case "Split", 1:
            total = dim_at(data, use.attribute("axis", 0)) or 0
            return [total // count + (part < total % count) for part in range(count)]
        case ("Resize", 2) | ("Resize" | "Upsample", 1) if use.position == len(use.node.input) - 1:
            return [2 if axis >= _unscaled(count) else 1 for axis in range(count)]
        case "Resize", 3:
            return [size + 3 if axis >= _unscaled(count) else size for axis, size in enumerate(padded[-count:])]
    return None


def _unscaled(rank: int) -> int:
    """Runtimes resize neither the batch nor the channels."""
    return 2 if rank > 2 else 0


def _is_axis(use: Use) -> bool:
    return (use.op, use.position) in AXES or use.op.startswith("Reduce")
