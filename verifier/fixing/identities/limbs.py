"""Integer arithmetic between two casts, done without the integer type."""

import math

import numpy as np
from onnx import NodeProto, helper

from opblame.verifier.fixing.builder import Builder, UnfitError, Value, require
from opblame.verifier.fixing.identities.catalogue import Cost, identity
from opblame.verifier.fixing.identities.common import chain, wrapped
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import Node

BASE = 256
LIMBS = 8
MOST_TERMS = 2**24 // BASE
"""So many digits add up exactly in float32."""
LINEAR = {"Add", "Sub", "Neg", "CumSum", "ReduceSum", *ops.COPYING} - {"Pad"}


def _operands(b: Builder, node: Node) -> list[Value | None]:
    return [b.tensor(name) if name else None for name in node.proto.input]


def _like(b: Builder, node: Node, inputs: list[Value | None], result: Value) -> Value:
    made = b.emit(NodeProto(op_type=node.op, attribute=node.proto.attribute), inputs, len(node.proto.output))
    return made[list(node.proto.output).index(result.name)]


@identity("Cast", "the narrow integers before it are held in int32", Cost.ADAPTS)
def without_narrow_integers(b: Builder, x: Value, *, to: int, **_: int) -> Value:
    require(x.maker and x.dtype.kind in "iu" and x.dtype.itemsize < 4)
    done: dict[str, Value] = {}

    def held(value: Value) -> Value:
        if value.name not in done:
            if (
                (node := value.maker) is None
                or node.bodies
                or node.op in {*ops.QUANTISING, "BitShift", "BitwiseNot", "BitCast"}
            ):
                done[value.name] = value.to(np.int32)
            elif node.op == "Cast":
                source = b.tensor(node.operand(0))
                done[value.name] = wrapped(b, source if source.dtype == np.int64 else source.to(np.int32), x.dtype).to(
                    np.int32
                )
            else:
                inputs = [held(each) if each and each.dtype == x.dtype else each for each in _operands(b, node)]
                result = _like(b, node, inputs, value)
                done[value.name] = result if node.op in ops.EXACT - {"Neg", "Abs"} else wrapped(b, result, x.dtype)
        return done[value.name]

    return held(x).to(helper.tensor_dtype_to_np_dtype(to))


@identity("Cast", "the int64 arithmetic before it is done digit by digit, in floats", Cost.UNROLLS)
def long_arithmetic(b: Builder, x: Value, *, to: int, **_: int) -> Value:
    end = helper.tensor_dtype_to_np_dtype(to)
    require(x.maker and x.dtype == np.int64 and floats.is_float(end))
    done: dict[str, list[Value]] = {}

    def digits(value: Value) -> list[Value]:
        """The lowest first. The highest has the sign."""
        if value.name not in done:
            done[value.name] = _carried(b, uncarried(value))
        return done[value.name]

    def uncarried(value: Value) -> list[Value]:
        if (known := value.known) is not None:
            return [b.constant((known >> 8 * at) % BASE, np.float32) for at in range(LIMBS)]
        if (node := value.maker) is None:
            raise UnfitError
        inputs = _operands(b, node)
        if node.op == "Cast":
            source = b.tensor(node.operand(0))
            require(source.dtype.itemsize <= 4)
            if source.dtype == np.int32:
                high = source / BASE**2
                low, high = (source - high * BASE**2).to(np.float32), high.to(np.float32)
                return [low, low * 0, high, *[low * 0] * (LIMBS - 3)]
            require(source.dtype != np.uint32)
            z = source.to(np.float32)
            z = b.Where(z < 0, b.Ceil(z), b.Floor(z))
            return [z, *[z * 0] * (LIMBS - 1)]
        if node.op == "Mul":
            left, right = (digits(b.tensor(name)) for name in node.proto.input)
            return [chain(b.Add, (left[k] * right[at - k] for k in range(at + 1))) for at in range(LIMBS)]
        require(node.op in LINEAR)
        require("Sum" not in node.op or math.prod(b.tensor(node.operand(0)).shape) <= MOST_TERMS)
        count = len(inputs) if node.op in ("Add", "Sub", "Concat") else 1
        terms = zip(*(digits(b.tensor(name)) for name in node.proto.input[:count]), strict=True)
        return [_like(b, node, [*same, *inputs[count:]], value) for same in terms]

    return chain(
        lambda total, digit: total * BASE + digit,
        (each.to(np.result_type(end, np.float32)) for each in digits(x)[::-1]),
    ).to(end)


def _carried(b: Builder, digits: list[Value]) -> list[Value]:
    carried, carry = [], None
    for at, digit in enumerate(digits, 1):
        total = digit + carry if carry else digit
        carry = b.Floor((total + BASE // 2 if at == LIMBS else total) * (1 / BASE))
        carried.append(total - carry * BASE)
    return carried
