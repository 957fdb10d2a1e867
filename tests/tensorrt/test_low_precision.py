import ml_dtypes
import numpy as np
import onnx
import pytest

from opblame.converters.tensorrt import library, network
from opblame.converters.tensorrt.probing import measure
from tests.tensorrt.models import model, normal, read_only, run

BF16 = ml_dtypes.bfloat16


def test_each_layer_rounds_to_its_own_type(tmp_path):
    proto = model("(float16[2] x) => (float16[2] y) { big = Mul(x, k) y = Div(big, k) }", k=np.float16([1000]))
    outputs = run(tmp_path, proto, {"x": np.float16([100, 1])}).outputs
    np.testing.assert_array_equal(outputs["y"], np.float16([np.inf, 1]), strict=True)


def test_a_layer_accumulates_in_fp32(tmp_path):
    proto = model("(bfloat16[1, 1024] x) => (bfloat16[1, 1] y) { y = MatMul(x, w) }", w=np.ones((1024, 1), BF16))
    assert run(tmp_path, proto, {"x": np.ones((1, 1024), BF16)}).outputs["y"].item() == 1024


def test_bf16_weights_come_from_external_data_in_a_subfolder(tmp_path):
    w, b, k = normal(8, 4, 3, 3, dtype=BF16), normal(8, dtype=BF16), normal(8, 3, 3, dtype=BF16)
    text = "({0}[1, 4, 5, 5] x) => ({0}[] y) {{ c = Conv(x, w, b) y = Add(c, k) }}"
    x = normal(1, 4, 5, 5, dtype=BF16)
    wide = model(text.format("float"), w=w.astype("f4"), b=b.astype("f4"), k=k.astype("f4"))
    expected = run(tmp_path, wide, {"x": x.astype("f4")}).outputs["y"]
    (tmp_path / "data").mkdir()
    narrow = model(text.format("bfloat16"), opset=22, w=w, b=b, k=k)
    onnx.save(narrow, tmp_path / "narrow.onnx", save_as_external_data=True, location="data/all", size_threshold=0)

    feeds = read_only({"x": x})
    y = network.build(tmp_path / "narrow.onnx", feeds, {})(feeds).outputs["y"]

    assert y.dtype == BF16
    np.testing.assert_allclose(y.astype("f4"), expected, rtol=2**-7, atol=0.07)


def test_bf16_constants_that_the_parser_makes_up(tmp_path):
    proto = model("(bfloat16[1, 2] x) => (bfloat16[] y) { y = Gemm<alpha=0.375>(x, w) }", w=np.array([[2], [4]], BF16))
    assert run(tmp_path, proto, {"x": np.array([[1, 2]], BF16)}).outputs["y"].item() == 3.75


def test_a_bf16_batch_normalization_with_many_channels(tmp_path):
    one, channels = np.ones(96, BF16), np.arange(96).astype(BF16)
    proto = model(
        "(bfloat16[1, 96, 1, 1] x) => (bfloat16[] y) { y = BatchNormalization<epsilon=0.0>(x, s, b, m, v) }",
        s=channels, b=one, m=one, v=one,
    )  # fmt: skip
    result = run(tmp_path, proto, {"x": np.full((1, 96, 1, 1), 3, BF16)})
    assert result.skipped == {}
    assert result.outputs["y"].astype("f4").ravel().tolist() == [2 * channel + 1 for channel in range(96)]


@pytest.mark.parametrize("taken", [True, False])
def test_bf16_constants_of_one_name_in_two_branches(taken, tmp_path):
    proto = model(
        """(bool c, bfloat16[1] x) => (bfloat16[1] y) {
            y = If(c) <then_branch = t() => (bfloat16[1] a) { k = Constant<value=bfloat16[1] {16256}>() a = Mul(x, k) },
                       else_branch = e() => (bfloat16[1] b) { k = Constant<value=bfloat16[1] {16384}>() b = Mul(x, k) }>
        }"""
    )  # The constants are the bits of 1 and 2.
    assert run(tmp_path, proto, {"c": taken, "x": np.array([3], BF16)}).outputs["y"].item() == (3 if taken else 6)


@pytest.mark.parametrize("copies", [1, 100])
def test_measuring_finds_any_bf16_number(copies):
    values = np.array([0, 1, -1.5, 1e-38, 3e38, -3e38, np.inf, -np.inf, 0.1, np.nan, 77] * copies, BF16)
    loaded = library.load()
    weights = loaded.trt.Weights(loaded.trt.bfloat16, values.ctypes.data, values.size)
    np.testing.assert_array_equal(measure(loaded, weights).astype("f4"), values.astype("f4"))


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn])
def test_weights_quantised_in_blocks(dtype, tmp_path):
    q, scales = (2 * normal(64, 4)).round().clip(-4, 4), abs(normal(2, 4))
    proto = model(
        "(float[3, 64] x) => (float[3, 4] y) { w = DequantizeLinear<axis=0, block_size=32>(q, s) y = MatMul(x, w) }",
        opset=23, q=q.astype(dtype), s=scales,
    )  # fmt: skip
    y = run(tmp_path, proto, {"x": normal(3, 64)}).outputs["y"]
    np.testing.assert_allclose(y, normal(3, 64) @ (q * scales.repeat(32, 0)), rtol=1e-5)


def test_int8_quantisation_per_channel_rounds_to_even_and_saturates(tmp_path):
    proto = model(
        """(float[2, 3] x) => (int8[2, 3] q, float[2, 3] y) {
            q = QuantizeLinear<axis=0>(x, s, z)
            y = DequantizeLinear<axis=0>(q, s, z)
        }""",
        s=np.float32([1, 2]),
        z=np.int8([0, 0]),
    )
    outputs = run(tmp_path, proto, {"x": np.float32([[0.5, 1.5, 200], [5, -7, -999]])}).outputs
    assert outputs["q"].tolist() == [[0, 2, 127], [2, -4, -128]]
    assert outputs["y"].tolist() == [[0, 2, 127], [4, -8, -256]]
