"""Layers that TensorRT-RTX's parser does not emit for any standard op, added through the network API."""

import numpy as np
import pytest

from opblame.converters.tensorrt import library
from opblame.converters.tensorrt.evaluator import evaluate
from opblame.converters.tensorrt.kernels import KERNELS
from opblame.converters.tensorrt.parsing import parse
from opblame.converters.tensorrt.reading import CONDITIONAL_KINDS, LOOP_ATTRIBUTES, read
from tests.tensorrt.models import model, save


@pytest.fixture
def evaluated(tmp_path):
    """Gives the outputs of the layer that `add(trt, network, input)` returns."""

    def evaluated(x, add):
        x = np.float32(x)
        proto = model(f"(float{list(x.shape)} x) => (float[] unused) {{ unused = Neg(x) }}")
        parsed = parse(library.load(), save(tmp_path, proto), {})
        layer = add(parsed.library.trt, parsed.network, parsed.inputs["x"])
        for index in range(layer.num_outputs):
            parsed.network.mark_output(layer.get_output(index))
        _, *outputs = evaluate(read(parsed), {"x": x})[0].values()
        return [output.astype("f4").tolist() if isinstance(output, np.ndarray) else output for output in outputs]

    return evaluated


def constant(network, value):
    return network.add_constant(value.shape, value).get_output(0)


def test_every_layer_type_is_known():
    known = {*KERNELS, *LOOP_ATTRIBUTES, *CONDITIONAL_KINDS}
    needs_a_gpu_or_several = {"PLUGIN", "PLUGIN_V2", "PLUGIN_V3", "DIST_COLLECTIVE"}
    assert set(library.load().trt.LayerType.__members__) - known - needs_a_gpu_or_several <= {"MOE"}


def test_non_zero(evaluated):
    assert evaluated([[0, 2], [3, 0]], lambda trt, network, x: network.add_non_zero(x)) == [[[0, 1], [1, 0]]]


def test_padding_pads_and_crops(evaluated):
    outputs = evaluated([[[[1, 2], [3, 4]]]], lambda trt, network, x: network.add_padding_nd(x, (1, -1), (-1, 1)))
    assert outputs == [[[[[0, 0], [2, 0]]]]]


def test_ragged_softmax(evaluated):
    bounds = np.int32([[[2], [1]]])
    outputs = evaluated(np.ones((1, 2, 3)), lambda trt, net, x: net.add_ragged_softmax(x, constant(net, bounds)))
    assert outputs == [[[[0.5, 0.5, 0], [1, 0, 0]]]]


def test_scale_per_element(evaluated):
    shift, scale, power = np.float32([1, 0]), np.float32([2, 3]), np.float32([2, 1])
    outputs = evaluated(
        [[[[1, 2]]]], lambda trt, network, x: network.add_scale(x, trt.ScaleMode.ELEMENTWISE, shift, scale, power)
    )
    assert outputs == [[[[[9, 6]]]]]


def test_blended_pooling(evaluated):
    def add(trt, network, x):
        layer = network.add_pooling_nd(x, trt.PoolingType.MAX_AVERAGE_BLEND, (1, 2))
        layer.blend_factor = 0.25
        return layer

    assert evaluated([[[[0, 8]]]], add) == [[[[[7]]]]]


def test_dynamic_quantisation_to_fp4(evaluated):
    outer = np.array(0.5, np.float32)

    def add(trt, network, x):
        layer = network.add_dynamic_quantize(x, 1, 16, trt.fp4, trt.fp8)
        layer.set_input(1, constant(network, outer))
        return layer

    assert evaluated([[12, -3, *[0] * 30]], add) == [[[6, -1.5, *[0] * 30]], [[4, 0]]]


def test_dynamic_quantisation_rounds_a_power_of_two_scale_up(evaluated):
    outputs = evaluated([[512] * 32], lambda trt, network, x: network.add_dynamic_quantize(x, 1, 32, trt.fp8, trt.e8m0))
    assert outputs == [[[256] * 32], [[2]]]


def test_an_assertion_that_no_output_reads_still_stops_the_run(evaluated):
    zero = np.float32([0])

    def add(trt, network, x):
        positive = network.add_elementwise(x, constant(network, zero), trt.ElementWiseOperation.GREATER)
        network.add_assertion(positive.get_output(0), "x must be positive")
        return network.add_identity(x)

    assert evaluated([1], add) == [[1]]
    (missing,) = evaluated([-1], add)
    assert missing.stop and "x must be positive" in missing.reason


def test_a_nodes_assertion_withholds_only_what_follows_that_node(tmp_path):
    proto = model("(bool[1] c) => (bool[] y, bool[] z) { [guarded] n = Not(c) y = Not(n) z = Not(c) }")
    parsed = parse(library.load(), save(tmp_path, proto), {})
    parsed.network.add_assertion(parsed.inputs["c"], "c must hold")
    graph = read(parsed)
    graph.layers[-1].maker = graph.layers[0].maker

    outputs, _ = evaluate(graph, {"c": np.array([False])})

    assert "c must hold" in outputs["y"].reason
    assert outputs["z"].tolist() == [True]
