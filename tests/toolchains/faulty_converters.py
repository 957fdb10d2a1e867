"""Converters that are wrong on purpose, registered as a user's own would be. Only the toolchain imports this."""

import os

import tensorrt as trt
import torch
from torch_tensorrt.dynamo.conversion import ConverterPriority, dynamo_tensorrt_converter
from torch_tensorrt.dynamo.conversion.converter_utils import get_trt_tensor
from torch_tensorrt.dynamo.lowering.passes._aten_lowering_pass import _aten_lowering_pass

aten = torch.ops.aten


def replacing(op):
    return dynamo_tensorrt_converter(op, priority=ConverterPriority.HIGH, supports_dynamic_shapes=True)


def unary(ctx, tensor, operation, name):
    layer = ctx.net.add_unary(tensor, operation)
    layer.name = f"custom {name}"
    return layer.get_output(0)


@replacing(aten.tanh.default)
def slightly_wrong(ctx, target, args, kwargs, name):
    layer = ctx.net.add_activation(args[0], trt.ActivationType.SCALED_TANH)
    layer.alpha, layer.beta, layer.name = 1.0, 1.001, f"custom {name}"
    return layer.get_output(0)


@replacing(aten.neg.default)
def loses_the_low_bits_of_integers(ctx, target, args, kwargs, name):
    single = ctx.net.add_cast(args[0], trt.float32).get_output(0)
    return ctx.net.add_cast(unary(ctx, single, trt.UnaryOperation.NEG, name), args[0].dtype).get_output(0)


@replacing(aten.asinh.default)
def raises(ctx, target, args, kwargs, name):
    raise NotImplementedError("asinh is left for later")


@replacing(aten.atan.default)
def crashes(ctx, target, args, kwargs, name):
    os.abort()


@replacing(aten.cosh.default)
def wrong_after_sinh(ctx, target, args, kwargs, name):
    fused = ctx.current_node.args[0].target is aten.sinh.default
    return unary(ctx, args[0], trt.UnaryOperation.EXP if fused else trt.UnaryOperation.COSH, name)


@replacing(aten.erf.default)
def wrong_for_dynamic_shapes(ctx, target, args, kwargs, name):
    return args[0] if -1 in tuple(args[0].shape) else unary(ctx, args[0], trt.UnaryOperation.ERF, name)


@replacing(aten.tan.default)
def beyond_the_evaluator(ctx, target, args, kwargs, name):
    """It also scatters out of bounds, of which NVIDIA leaves the result undefined."""
    right = unary(ctx, args[0], trt.UnaryOperation.TAN, name)
    nowhere = get_trt_tensor(ctx, torch.full((1, 1), 1000, dtype=torch.int32), f"{name} indices")
    nothing = get_trt_tensor(ctx, torch.zeros(1, 1), f"{name} updates")
    return ctx.net.add_scatter(right, nowhere, nothing, trt.ScatterMode.ELEMENT).get_output(0)


@_aten_lowering_pass
def leaves_a_dead_node(module, settings):
    """It rightly skips the first of two floors, and does not erase it."""
    for node in module.graph.find_nodes(op="call_function", target=aten.floor.default):
        if node.args[0].target is aten.floor.default:
            node.args = node.args[0].args
    module.recompile()
    return module
