"""The corrected ops, beside PyTorch's."""

import numpy as np
import pytest

from tests.models import normal
from tests.reference.nodes import assert_close, run

torch = pytest.importorskip("torch")
F = torch.nn.functional
T = torch.from_numpy
IMAGES = normal(2, 4, 7, 9)


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize(("op", "gates"), [("RNN", [0]), ("GRU", [1, 0, 2]), ("LSTM", [0, 3, 1, 2])])
def test_sequences_of_several_lengths_in_both_directions(op, gates, layout):
    torch.manual_seed(0)
    module = getattr(torch.nn, op)(5, 2, bidirectional=True).requires_grad_(False)
    x, lengths = normal(4, 3, 5), np.int32([2, 4, 1])
    initial = [normal(2, 3, 2, seed=seed) for seed in range(2 if op == "LSTM" else 1)]
    packed = torch.nn.utils.rnn.pack_padded_sequence(T(x), lengths, enforce_sorted=False)
    y, final = module(packed, tuple(map(T, initial)) if op == "LSTM" else T(initial[0]))
    y = torch.nn.utils.rnn.pad_packed_sequence(y)[0].reshape(4, 3, 2, 2)

    def weights(name):
        sides = [getattr(module, f"{name}_l0{side}").chunk(len(gates)) for side in ("", "_reverse")]
        return np.stack([np.concatenate([side[gate].numpy() for gate in gates]) for side in sides])

    def laid_out(array):
        return np.asarray(array).swapaxes(0, layout)

    options = {"linear_before_reset": 1} if op == "GRU" else {}
    bias = np.hstack([weights("bias_ih"), weights("bias_hh")])
    inputs = laid_out(x), weights("weight_ih"), weights("weight_hh"), bias, lengths, *map(laid_out, initial)
    ours, *states = run(op, *inputs, outputs=1 + len(initial), direction="bidirectional", layout=layout, **options)
    assert_close(ours, y.transpose(0, 1) if layout else y.transpose(1, 2))
    for state, expected in zip(states, final if op == "LSTM" else [final], strict=True):
        assert_close(state, laid_out(expected.numpy()))


@pytest.mark.parametrize(("op", "function"), [("Softmax", F.softmax), ("LogSoftmax", F.log_softmax)])
def test_softmax_covers_the_later_axes_only_before_opset_13(op, function):
    assert_close(run(op, IMAGES, opset=12), function(T(IMAGES).flatten(1), 1).reshape(IMAGES.shape))
    assert_close(run(op, IMAGES, opset=11, axis=-2), function(T(IMAGES).flatten(2), 2).reshape(IMAGES.shape))
    assert_close(run(op, IMAGES, opset=13, axis=1), function(T(IMAGES), 1))


@pytest.mark.parametrize("opset", [7, 9, 13, 14])
def test_batch_normalization_infers(opset):
    scale, bias, mean, variance = np.abs(normal(4, 4))
    expected = F.batch_norm(T(IMAGES), T(mean), T(variance), T(scale), T(bias))
    assert_close(run("BatchNormalization", IMAGES, scale, bias, mean, variance, opset=opset, momentum=0.9), expected)


@pytest.mark.parametrize("ceil", [False, True])
@pytest.mark.parametrize(("kernel", "stride", "pad"), [(2, 2, 1), (3, 2, 1), (3, 1, 1), (2, 3, 0), (4, 3, 1)])
def test_pools(kernel, stride, pad, ceil):
    window = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [pad] * 4, "ceil_mode": int(ceil)}
    for counted in (False, True):
        expected = F.avg_pool2d(T(IMAGES), kernel, stride, pad, ceil, counted)
        assert_close(run("AveragePool", IMAGES, count_include_pad=int(counted), **window), expected)
    for dilation in (1, 2):
        peaks, places = F.max_pool2d(T(IMAGES), kernel, stride, pad, dilation, ceil, return_indices=True)
        y, indices = run("MaxPool", IMAGES, outputs=2, dilations=[dilation] * 2, **window)
        assert_close(y, peaks)
        assert_close(indices, places.numpy() + np.arange(8).reshape(2, 4, 1, 1) * 63)


@pytest.mark.parametrize("group", [1, 2, 4])
def test_convolutions(group, monkeypatch):
    monkeypatch.setattr("opblame.converters.reference.ops_convolving.PATCH_ELEMENTS", 400)
    window = {"strides": [2, 1], "pads": [1, 2, 1, 2], "dilations": [1, 2], "group": group}
    w, bias = normal(8, 4 // group, 2, 3), normal(8)
    assert_close(
        run("Conv", IMAGES, w, bias, **window), F.conv2d(T(IMAGES), T(w), T(bias), (2, 1), (1, 2), (1, 2), group)
    )
    w = normal(4, 8 // group, 2, 3)
    expected = F.conv_transpose2d(T(IMAGES), T(w), T(bias), (2, 1), (1, 2), (1, 0), group, (1, 2))
    assert_close(run("ConvTranspose", IMAGES, w, bias, output_padding=[1, 0], **window), expected)


@pytest.mark.parametrize("size", [(12, 20), (3, 4)])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"mode": "nearest"}, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}),
        ({"mode": "bilinear"}, {"mode": "linear"}),
        (
            {"mode": "bicubic", "align_corners": True},
            {"mode": "cubic", "coordinate_transformation_mode": "align_corners"},
        ),
        ({"mode": "bilinear", "antialias": True}, {"mode": "linear", "antialias": 1, "exclude_outside": 1}),
    ],
)
def test_resize(theirs, ours, size):
    resized = run("Resize", IMAGES, None, None, np.int64(size), axes=[-2, -1], **ours)
    assert_close(resized, F.interpolate(T(IMAGES), size, **theirs))


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample(mode, padding, corners):
    grid = normal(2, 3, 5, 2)
    sampled = run("GridSample", IMAGES, grid, opset=16, mode=mode, padding_mode=padding, align_corners=int(corners))
    assert_close(sampled, F.grid_sample(T(IMAGES), T(grid), mode, padding, corners))


def test_float64_is_not_narrowed():
    x, scale = normal(300, 300).astype(np.float64) / 3, np.ones(300)
    np.testing.assert_allclose(run("Erf", x), torch.erf(T(x)).numpy(), 1e-14)
    expected = F.layer_norm(T(x), [300], eps=0.5).numpy()
    np.testing.assert_allclose(run("LayerNormalization", x, scale, epsilon=0.5), expected, 0, 1e-13)
