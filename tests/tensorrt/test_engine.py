"""The engine backend. The tests without the gpu mark stop short of execution, and prove nothing about it."""

import os
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from opblame.converters.backend import UnavailableError
from opblame.converters.process import tensors
from opblame.converters.process.host import Host
from opblame.converters.tensorrt import building, dtypes, engine, library
from opblame.converters.tensorrt.parsing import parse
from tests.gpu import require_gpu
from tests.tensorrt.models import assert_matches_onnxruntime, model, normal, read_only, run, save

RESHAPE = "(float[n, m] x, int64[2] shape) => (float[] y) { r = Reshape(x, shape) y = Relu(r) }"
RESHAPE_FEEDS = read_only({"x": normal(2, 6), "shape": [3, 4]})


def test_with_no_gpu_it_is_unavailable(tmp_path, monkeypatch):
    monkeypatch.setattr(engine, "gpu_name", lambda: None)
    with pytest.raises(UnavailableError, match="no GPU"):
        run(tmp_path, model(RESHAPE), RESHAPE_FEEDS, engine)


@pytest.mark.parametrize(("required", "outcome"), [("1", pytest.fail.Exception), ("", pytest.skip.Exception)])
def test_gpu_tests_skip_unless_a_gpu_is_required(required, outcome, monkeypatch):
    monkeypatch.setattr(engine, "gpu_name", lambda: None)
    monkeypatch.setenv("OPBLAME_REQUIRE_GPU", required)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match="no GPU") as caught:
        require_gpu()
    assert caught.type is outcome


def test_a_gpu_that_takes_no_engine_is_not_the_models_fault(tmp_path, monkeypatch):
    """The builder and the runtime are real, and fail here because the GPU that they are told of is not there."""
    if engine.gpu_name():
        pytest.skip("needs a GPU to be absent")
    monkeypatch.setattr(engine, "gpu_name", lambda: "Voodoo")
    monkeypatch.setattr(engine, "load_cuda_runtime", lambda: None)
    with pytest.raises(UnavailableError, match="builds no engine for this Voodoo"):
        run(tmp_path, model(RESHAPE), RESHAPE_FEEDS, engine)


def test_rtx_is_tried_where_classic_does_not_start(monkeypatch):
    def start(module):
        if module == "tensorrt":
            raise UnavailableError("the driver is too old")
        return module

    monkeypatch.setattr(library, "gpu_name", lambda: "Voodoo")
    monkeypatch.setattr(library.importlib.util, "find_spec", lambda _: True)
    monkeypatch.setattr(library, "Library", start)
    assert library.load.__wrapped__() == "tensorrt_rtx"


def test_shape_inputs_of_any_rank_and_length_are_known(tmp_path):
    text = """(float[1, 1, 1, 1, 2] x, int64[10] pads, int64[1, 2] size, int64[2] ids) => (float[] y, int64[2] z) {
        p = Pad(x, pads) s = Squeeze(size) y = Reshape(p, s) z = Neg(ids)
    }"""
    feeds = read_only({"x": normal(1, 1, 1, 1, 2), "pads": [0] * 9 + [2], "size": [[2, 2]], "ids": [3, 4]})
    parsed = parse(library.load(), save(tmp_path, model(text)), {})
    assert building.ranges(parsed, feeds, {})[1] == {"pads": [[0] * 9 + [2]] * 3, "size": [[2, 2]] * 3}


def test_polygraphy_installs_nothing_and_uses_our_tensorrt():
    script = """
from opblame.converters.tensorrt import engine, library
polygraphy = engine.polygraphy()
print(polygraphy.config.AUTOINSTALL_DEPS, polygraphy.backend.trt.runner.trt.Builder is library.load().trt.Builder)
"""
    environment = {**os.environ, "POLYGRAPHY_AUTOINSTALL_DEPS": "1", "POLYGRAPHY_INSTALL_CMD": "false"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout == "False True\n", done.stderr


def test_a_plan_is_built_and_can_be_saved(tmp_path):
    parsed = parse(library.load(), save(tmp_path, model(RESHAPE)), {})
    plan = engine.plan_for_this_gpu(parsed, RESHAPE_FEEDS, {})
    building.write_atomically(tmp_path / "engines" / "model.plan", plan)
    assert [path.stat().st_size for path in (tmp_path / "engines").iterdir()] == [plan.nbytes]


@pytest.mark.filterwarnings("ignore:.*Timing cache:DeprecationWarning", "ignore:.*Deprecated:DeprecationWarning")
@pytest.mark.parametrize("before", [None, b"", b"damaged"])
def test_a_timing_cache_is_written_whatever_was_there(before, tmp_path, monkeypatch):
    """RTX keeps classic TensorRT's calls for the cache, though it puts no timings in it."""
    monkeypatch.setattr(library.load(), "is_rtx", False)
    cache = tmp_path / "timings"
    if before is not None:
        cache.write_bytes(before)
    parsed = parse(library.load(), save(tmp_path, model(RESHAPE)), {})
    engine.plan_for_this_gpu(parsed, RESHAPE_FEEDS, {"timing_cache": str(cache)})
    assert cache.stat().st_size > len(b"damaged")


@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        (RESHAPE, {"x": normal(0, 6), "shape": [0, 3]}),
        ("(bfloat16[n] x) => (bfloat16[] y) { y = Neg(x) }", {"x": normal(4, dtype=ml_dtypes.bfloat16)}),
        ("(float x, bool[2] c) => (float x, bool[2] d) { d = Not(c) }", {"x": np.float32(2), "c": [True, False]}),
    ],
    ids=["empty", "bf16", "renamed scalar"],
)
def test_a_plan_is_built(text, feeds, tmp_path):
    parsed = parse(library.load(), save(tmp_path, model(text)), {})
    assert engine.plan_for_this_gpu(parsed, read_only(feeds), {}).nbytes > 0


def test_feeds_go_by_binding_name_and_type(tmp_path):
    proto = model("(double[2] x, bool c) => (double[2] x, bool d) { d = Not(c) }")
    parsed = parse(library.load(), save(tmp_path, proto), {})
    raw = engine.raw_feeds(engine.bindings(parsed, read_only({"x": [1.0, 2.0], "c": True, "dropped": [0]})))
    assert {name: (value.array.tobytes(), value.shape) for name, value in raw.items()} == {
        parsed.network.get_input(0).name: (np.float32([1, 2]).tobytes(), (2,)),
        "c": (b"\x01", ()),
    }


@pytest.mark.parametrize("kind", ["FLOAT", "BF16", "FP8", "FP4", "INT4", "INT64", "BOOL"])
@pytest.mark.parametrize("shape", [(), (3, 0), (3, 1)])
def test_tensors_survive_the_trip_through_bytes(kind, shape):
    value = np.asarray(-3 * np.ones(shape)).astype(dtypes.to_numpy(kind))
    raw = engine.polygraphy().common.FormattedArray(dtypes.to_bytes(value), shape)
    back = engine.typed_outputs({"y": raw}, {"y": kind})["y"]
    np.testing.assert_array_equal(back, value, strict=True)
    assert not np.shares_memory(back, raw.array)


def test_four_bit_values_are_packed_low_half_first():
    assert dtypes.to_bytes(np.array([1, -2, 3], ml_dtypes.int4)).tolist() == [0xE1, 0x03]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        (RESHAPE, RESHAPE_FEEDS),
        (RESHAPE, {"x": normal(0, 6), "shape": [0, 3]}),
        ("(float x, bool[2] c) => (float x, bool[2] d) { d = Not(c) }", {"x": np.float32(2), "c": [True, False]}),
        ("() => (int64[2] y) { k = Constant<value_ints=[1, 2]>() y = Neg(k) }", {}),
        ("(float[64, 64] x) => (float[] y) { y = MatMul(x, x) }", {"x": normal(64, 64)}),
    ],
    ids=["shape input", "empty", "renamed scalar", "no inputs", "no tf32"],
)
def test_an_engine_runs(text, feeds, tmp_path):
    require_gpu()
    assert_matches_onnxruntime(tmp_path, model(text), feeds, engine)


@pytest.mark.gpu
def test_an_engine_runs_bf16_twice_and_is_saved(tmp_path):
    require_gpu()
    x = normal(4, dtype=ml_dtypes.bfloat16)
    settings = {"save_engine": str(tmp_path / "model.plan"), "timing_cache": str(tmp_path / "timings")}
    program = engine.build(
        save(tmp_path, model("(bfloat16[4] x) => (bfloat16[4] y) { y = Neg(x) }")), {"x": x}, settings
    )
    first, second = program({"x": x}), program({"x": -x})
    np.testing.assert_array_equal(first.outputs["y"], -x, strict=True)
    np.testing.assert_array_equal(second.outputs["y"], x, strict=True)
    assert (tmp_path / "model.plan").stat().st_size > 0
    assert (tmp_path / "timings").exists() != library.load().is_rtx


@pytest.mark.gpu
def test_an_engine_is_built_again_for_other_pads(tmp_path):
    require_gpu()
    path = save(tmp_path, model("(float[1, 1, 1, 1, 2] x, int64[10] pads) => (float[] y) { y = Pad(x, pads) }"))
    host, replies = Host(engine, tmp_path), []
    for pad in (1, 1, 2):
        feeds = tensors.store(tmp_path, read_only({"x": normal(1, 1, 1, 1, 2), "pads": [0] * 9 + [pad]}))
        replies.append(host.run(str(path), tensors.to_json(feeds), {}, 0, keep=True))
    assert [(reply["built"], reply.get("message")) for reply in replies] == [(True, None), (False, None), (True, None)]


@pytest.mark.gpu
@pytest.mark.parametrize("x", [[0, 2, 3], [0, 0, 0]])
def test_an_output_whose_shape_depends_on_the_data(x, tmp_path):
    require_gpu()
    if library.load().is_rtx:
        pytest.skip("TensorRT-RTX refuses NonZero")
    proto = model("(float[3] x) => (int64[] y) { y = NonZero(x) }")
    assert_matches_onnxruntime(tmp_path, proto, {"x": np.float32(x)}, engine)
