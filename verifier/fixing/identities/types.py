"""The same op in another type."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import helper

from opblame.verifier.fixing.builder import Builder, Value, require
from opblame.verifier.fixing.identities.catalogue import ANY, Cost, identity
from opblame.verifier.fixing.identities.common import is_float, wrapped
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import DType

TYPED = {"Cast", "CastLike", "BitCast", "BitShift", "BitwiseNot", "Identity", *ops.QUANTISING}
"""Ops whose meaning depends on the type."""
INDEXED = {"Gather": 1, "GatherElements": 1, "ScatterElements": 1, "OneHot": 0}


def _retyped(
    b: Builder, inputs: tuple[Value | None, ...], is_chosen: Callable[[DType], bool], new: DTypeLike
) -> list[Value]:
    require(b.node.op not in TYPED and not b.node.bodies)
    schema = b.schema(b.node.op)
    allowed = {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    name = f"tensor({'float' if new is np.float32 else np.dtype(new).name})"
    kinds = [schema.inputs[min(at, len(schema.inputs) - 1)].type_str for at in range(len(inputs))]
    cast = [
        x.to(new) if x and is_chosen(x.dtype) and name in allowed.get(kind, ()) else x
        for x, kind in zip(inputs, kinds, strict=True)
    ]
    require(b.nodes)
    return [
        _back(b, y, old.dtype) if old and b.wants(at) else y
        for at, (y, old) in enumerate(zip(b.again(*cast), b.outputs, strict=True))
    ]


def _back(b: Builder, y: Value, dtype: DType) -> Value:
    """ONNX's integers wrap, but a runtime's Cast may saturate."""
    if dtype.kind not in "iu" or y.dtype == dtype or b.node.op in ops.EXACT - {"Neg", "Abs"}:
        return y.to(dtype)
    return wrapped(b, y.to(np.int32) if is_float(y) else y, dtype).to(dtype)


@identity(ANY, "computed in float32", Cost.ADAPTS)
def widen_floats(b: Builder, *inputs: Value | None, **_: Any) -> list[Value]:
    return _retyped(b, inputs, lambda dtype: floats.is_float(dtype) and dtype.itemsize < 4, np.float32)


@identity(ANY, "computed in int32", Cost.ADAPTS)
def widen_to_int32(b: Builder, *inputs: Value | None, **_: Any) -> list[Value]:
    return _retyped(b, inputs, lambda dtype: dtype.kind in "iub" and dtype.itemsize < 4, np.int32)


@identity(ANY, "computed in int64", Cost.ADAPTS)
def widen_to_int64(b: Builder, *inputs: Value | None, **_: Any) -> list[Value]:
    return _retyped(b, inputs, lambda dtype: dtype.kind in "iu" and dtype.itemsize < 8, np.int64)


@identity(ANY, "computed in float32, which holds all its integers", Cost.ADAPTS)
def integers_as_floats(b: Builder, *inputs: Value | None, **_: Any) -> list[Value]:
    require(b.node.op in ops.EXACT | {"Add", "Sub"})
    return _retyped(b, inputs, lambda dtype: dtype.kind in "iub" and dtype.itemsize < 4, np.float32)


@identity(" ".join(INDEXED), "its indices have the other integer type", Cost.ADAPTS)
def retype_indices(b: Builder, *inputs: Value, **_: Any) -> list[Value]:
    at = INDEXED[b.node.op]
    require(b.node.op != "OneHot" or inputs[0].dtype != np.int64)
    indices = inputs[at].to(np.int32 if inputs[at].dtype == np.int64 else np.int64)
    return b.again(*inputs[:at], indices, *inputs[at + 1 :])


@identity("CastLike", "written as a Cast", Cost.ADAPTS)
def cast_like_as_cast(b: Builder, x: Value, like: Value, **attributes: Any) -> Value:
    return b.Cast(x, to=like.type.tensor_type.elem_type, **attributes)


@identity("Cast", "cast by way of a 32-bit type", Cost.ADAPTS)
def cast_in_two_steps(b: Builder, x: Value, *, to: int, **attributes: Any) -> Value:
    end = helper.tensor_dtype_to_np_dtype(to)
    require(min(x.dtype.itemsize, end.itemsize) < 4 and "O" not in (x.dtype.kind, end.kind))
    between = x.to(np.float32 if is_float(x) or (floats.is_float(end) and x.dtype.itemsize < 4) else np.int32)
    require(between is not x and between.dtype != end)
    return b.Cast(between, to=to, **attributes)


@identity("Cast", "written as a comparison or a choice", Cost.ADAPTS)
def cast_of_truth(b: Builder, x: Value, *, to: int, **_: Any) -> Value:
    end = helper.tensor_dtype_to_np_dtype(to)
    require((x.dtype.kind == "b") != (end.kind == "b") and "O" not in (x.dtype.kind, end.kind))
    return ~x.equals(0) if end.kind == "b" else b.Where(x, b.constant(1, end), 0)
