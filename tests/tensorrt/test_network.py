"""The network backend's side of the backend interface."""

import gc
import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from opblame.converters import backend
from opblame.converters.backend import RefusedError, UnavailableError
from opblame.converters.tensorrt import building, library, network, parsing
from opblame.converters.tensorrt.float64 import NARROWED
from opblame.converters.tensorrt.kernels import KERNELS, StopError
from opblame.converters.tensorrt.messages import readable
from opblame.converters.tensorrt.trace import Trace
from tests.tensorrt.models import model, normal, read_only, run, save

X = {"x": normal(2, 2)}
TWO_OUTPUTS = "(float[2, 2] x) => (float[] y, float[] z) { [soft] s = Softmax(x) y = Neg(s) z = Abs(x) }"


def refusal(folder, proto, feeds, **settings):
    with pytest.raises(RefusedError) as caught:
        run(folder, proto, feeds, **settings)
    for text in (str(caught.value), *caught.value.nodes.values()):
        assert text.startswith(library.load().flavour)
        assert not any(noise in text for noise in ("CUDA", "Cuda", ".cpp", "Error Code", "Assertion failed"))
    return caught.value


def test_describe_names_the_flavour():
    loaded = library.load()
    assert network.describe() == {"tensorrt-rtx" if loaded.is_rtx else "tensorrt": loaded.trt.__version__}


def test_the_parser_names_every_unsupported_node(tmp_path):
    proto = model("(float[2, 2] x) => (float a, float b) { n = Neg(x) [first] a = Det(n) b = Det(x) }")
    nodes = refusal(tmp_path, proto, X).nodes
    assert list(nodes) == ["first", "#2"]
    assert "Det is not supported" in nodes["first"]


def test_a_failed_import_gives_the_librarys_reason(tmp_path):
    proto = model("(float[2, 2] x, uint8[2] u) => (float[] a, uint8[] b) { a = Neg(x) b = Add(u, u) }")
    assert "UInt8" in refusal(tmp_path, proto, {}).nodes["#1"]


@pytest.mark.parametrize(
    "text",
    [
        """(float[2, 2] x, bool c) => (float y) { n = Neg(x) y = If(c) <
            then_branch = t() => (float a) { [inner] a = Det(n) },
            else_branch = e() => (float b) { b = ReduceSum<keepdims=0>(n) }> }""",
        """(float[2, 2] x) => (float y) { n = Neg(x) y = local.F(n) }
           <domain: "local", opset_import: ["": 21]> F(a) => (b) { [inner] b = Det(a) }""",
    ],
    ids=["subgraph", "function"],
)
def test_a_nested_refusal_names_the_node_of_the_main_graph(text, tmp_path):
    assert list(refusal(tmp_path, model(text), {}).nodes) == ["#1"]


def test_an_unsupported_input_type_names_the_input(tmp_path):
    error = refusal(tmp_path, model("(uint16[2] wide) => (uint16[2] y) { y = Identity(wide) }"), {})
    assert "Input wide: its element type is not supported" in error.nodes["#0"]


def test_an_unsupported_initializer_names_the_nodes_that_read_it(tmp_path):
    proto = model("(float[2, 2] x) => (float[] y) { n = Neg(x) [power] y = Pow(n, k) }", k=np.uint64([2]))
    ((node, reason),) = refusal(tmp_path, proto, X).nodes.items()
    assert node == "power" and "Initializer k: its element type is not supported" in reason


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("n = Neg(x) v = Abs(x) [bad] y = Attention(x, n, v)", "TRT_decomposable=1"),
        ("n = Neg(x) [bad] f = Cast<to=17>(n) y = Cast<to=1>(f)", "is not produced by"),
        ("n = Neg(x) i = Cast<to=3>(n) [bad] s = Add(i, k) y = Cast<to=1>(s)", "Quantized constant"),
    ],
    ids=["attention", "fp8", "int8 constant"],
)
def test_the_builder_names_the_node_where_its_message_names_no_layer(nodes, reason, tmp_path):
    proto = model(f"(float[1, 2, 3, 4] x) => (float[] y) {{ {nodes} }}", opset=23, k=np.int8([[[[1]]]]))
    error = refusal(tmp_path, proto, {"x": normal(1, 2, 3, 4)}, compile=True)
    assert list(error.nodes) == ["bad"] and reason in error.nodes["bad"]


def test_a_failed_check_of_the_builders_is_kept_where_it_is_the_only_reason():
    said = (
        "IBuilder::buildSerializedNetwork: Error Code 1: Myelin ([myelin_graph.h:1295: attachExceptionMsgToGraph] "
        "MyelinCheckException: common.cpp:27: CHECK(n == 4) failed.  In compileGraph at /_src/codeGenerator.cpp:2012)"
    )
    assert readable(said) == "Internal error: its check of `n == 4` failed."


@pytest.mark.parametrize(("others", "computed"), [("", []), (", float[] z", ["z"])])
def test_an_op_that_becomes_a_plugin_is_skipped_with_or_without_a_gpu(others, computed, tmp_path):
    proto = model(
        f"""(float[1, 1, 4, 4] x, float[1, 4] r, int64[1] i) => (float[] y{others}) {{
            a = RoiAlign(x, r, i) y = Neg(a) z = Add(x, w)
        }}""",
        w=normal(1, 1, 4, 4),
    )
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    feeds = read_only({"x": normal(1, 1, 4, 4), "r": np.float32([[0, 0, 2, 2]]), "i": [0]})
    result = network.build(tmp_path / "model.onnx", feeds, {})(feeds)
    assert list(result.skipped) == ["y"] and "plugin" in result.skipped["y"]
    assert list(result.outputs) == computed
    for name in computed:
        np.testing.assert_array_equal(result.outputs[name], 2 * feeds["x"])
        assert "#2" in result.layers


def test_the_builder_names_its_node_and_no_namesake_of_a_word(tmp_path):
    proto = model(
        """(float[2, 2] x, int8 z) => (int8[] y) {
            [initializer] n = Neg(x)
            [quantise] y = QuantizeLinear(n, s, z)
        }""",
        s=np.float32(1),
    )
    error = refusal(tmp_path, proto, {**X, "z": np.int8(0)}, compile=True)
    assert list(error.nodes) == ["quantise"]
    assert "not an initializer" in error.nodes["quantise"]


def test_the_ends_of_a_fused_region_are_not_blamed(tmp_path):
    proto = model('(float[2] x) => (float[] y) { ["/a"] n = Neg(x) ["/a/b"] m = Abs(n) ["/c"] y = Exp(m) }')
    parsed = parsing.parse(library.load(), save(tmp_path, proto), {})
    assert building.named_nodes(parsed, "No implementation for {ForeignNode[/a.../c]}, as /a/b is odd.") == ["/a/b"]


def test_dynamic_shapes_and_shape_inputs_build(tmp_path):
    proto = model("(float[n, m] x, int64[2] shape) => (float[] y) { y = Reshape(x, shape) }")
    assert run(tmp_path, proto, {"x": normal(2, 6), "shape": [3, 4]}, compile=True).outputs["y"].shape == (3, 4)


@pytest.mark.parametrize("tf32", [False, True])
def test_the_builder_keeps_nans_and_uses_tf32_only_when_asked(tf32, tmp_path):
    parsed = parsing.parse(library.load(), save(tmp_path, model(TWO_OUTPUTS)), {})
    config = building.configure(parsed, X, {"tf32": True} if tf32 else {})
    flags = parsed.library.trt.BuilderFlag
    assert (config.get_flag(flags.TF32), config.get_flag(flags.STRICT_NANS)) == (tf32, True)


@pytest.mark.parametrize("node", ["Reshape(x, five)", "Add(x, three)", "MatMul(x, three)"])
def test_what_would_stop_tensorrt_is_a_refusal(node, tmp_path):
    proto = model(f"(float[n] x) => (float[] y) {{ [bad] y = {node} }}", five=[5], three=normal(3))
    assert list(refusal(tmp_path, proto, {"x": normal(4)}).nodes) == ["bad"]


def test_a_renamed_input_is_fed_and_reported(tmp_path):
    result = run(tmp_path, model("(float[2, 2] x) => (float[2, 2] x, float[] y) { y = Neg(x) }"), X)
    np.testing.assert_array_equal(result.outputs["x"], X["x"])
    ((node, warning),) = result.renamed
    assert node == "#0" and "renamed the input x" in warning


def test_an_input_that_a_loop_renames_is_reported_on_the_loop(tmp_path):
    proto = model(
        """(int64 n, bool cond, float[2] x) => (bool other, float[2] y) {
            other = Not(cond)
            [loop] y = Loop(n, cond, x) <body = step(int64 i, bool cond_in, float[2] a) => (bool go_on, float[2] b) {
                go_on = Identity(cond_in)
                b = Neg(a)
            }>
        }"""
    )
    result = run(tmp_path, proto, {"n": 3, "cond": True, "x": normal(2)})
    np.testing.assert_array_equal(result.outputs["y"], -normal(2))
    assert result.renamed == [("loop", "The parser renamed the input cond to cond_in. Bind it by its new name.")]


def test_float64_comes_back_as_float32(tmp_path):
    result = run(tmp_path, model("(double[1] x) => (double[1] y) { y = Neg(x) }"), {"x": [1 + 1e-12]})
    np.testing.assert_array_equal(result.outputs["y"], np.float32([-1]), strict=True)
    assert result.narrowed == {"#0": NARROWED}


def test_float64_between_float32_inputs_and_outputs_is_reported_on_its_nodes(tmp_path):
    proto = model(
        """(float[2, 2] x, bool c) => (float[2, 2] y, float[2, 2] z, int64[2] s) {
            [up] w = Cast<to=11>(x)
            [sum] t = Add(w, w)
            s = Shape(t)
            [down] n = Cast<to=1>(t)
            [call] f = local.Outer(n)
            y = Neg(f)
            [branch] z = If(c) <then_branch = t() => (float[2, 2] a) { a = Cast<to=1>(t) },
                                else_branch = e() => (float[2, 2] b) { b = Neg(x) }>
        }
        <domain: "local", opset_import: ["": 21, "local": 1]> Outer(p) => (q) { q = local.Inner(p) }
        <domain: "local", opset_import: ["": 21]> Inner(p) => (q) { r = Cast<to=11>(p) q = Cast<to=1>(r) }"""
    )
    narrowed = run(tmp_path, proto, {**X, "c": True}).narrowed
    assert narrowed == dict.fromkeys(("up", "sum", "down", "call", "branch"), NARROWED)


def test_warnings_land_on_their_node_and_noise_is_dropped(tmp_path):
    proto = model(
        """(int64[1] i, float[2] unused) => (int64[] j, float[] r, double[] k) {
            j = Neg(i)
            r = RandomUniform<shape=[2], seed=1.0>()
            k = Neg(huge)
        }""",
        huge=[1e300],
    )
    result = run(tmp_path, proto, {"i": [1], "unused": normal(2)}, compile=True)
    clamped, seed = result.warnings
    assert clamped[0] == "#2" and clamped[1].startswith("Initializer huge:") and "clamped" in clamped[1]
    assert seed[0] == "#1" and "seed" in seed[1]
    assert result.narrowed == {"#2": NARROWED}


def test_layers_include_the_helpers_of_each_node(tmp_path):
    layers = run(tmp_path, model("(float[2, 2] x) => (float[] y) { n = Neg(x) [mask] y = Trilu(n) }"), X).layers
    assert [label.split()[0] for label in layers["#0"]] == ["UNARY"]
    assert {"FILL", "SELECT"} <= {label.split()[0] for label in layers["mask"]}


def test_log_softmax_warns_only_where_it_underflows_as_written(tmp_path):
    proto = model("(float[1, 2] x) => (float[1, 2] y) { [log] y = LogSoftmax(x) }")
    assert run(tmp_path, proto, {"x": np.float32([[0, 30]])}).warnings == []
    result = run(tmp_path, proto, {"x": np.float32([[0, 200]])})
    assert result.outputs["y"].tolist() == [[-200, 0]]
    assert [(node, text[:11]) for node, text in result.warnings] == [("log", "as written:")]


def test_the_log_of_a_softmax_in_two_nodes_is_not_fused(tmp_path):
    proto = model("(float[1, 2] x) => (float[1, 2] y) { s = Softmax(x) y = Log(s) }")
    result = run(tmp_path, proto, {"x": np.float32([[0, 200]])})
    assert (result.outputs["y"].tolist(), result.warnings) == ([[-np.inf, 0]], [])


def test_a_fully_masked_attention_row_warns(tmp_path):
    proto = model("(float[1, 1, 2, 4] q, bool[2, 2] m) => (float[] y) { [attend] y = Attention(q, q, q, m) }", opset=23)
    result = run(tmp_path, proto, {"q": normal(1, 1, 2, 4), "m": [[False, True], [False, False]]})
    np.testing.assert_array_equal(result.outputs["y"][0, 0], [normal(1, 1, 2, 4)[0, 0, 1], np.zeros(4)])
    assert [(node, text[:11]) for node, text in result.warnings] == [("attend", "as written:")]


def false_stop(x, axes):
    raise StopError("it looks impossible")


@pytest.mark.parametrize(
    ("broken", "reason"),
    [
        (lambda x, axes: 1 / 0, "ZeroDivisionError"),
        (lambda x, axes: x[0], "where TensorRT infers (2, 2)"),
        (false_stop, "it looks impossible"),
    ],
)
def test_a_defect_of_ours_skips_only_what_depends_on_it(broken, reason, tmp_path, monkeypatch):
    monkeypatch.setitem(KERNELS, "SOFTMAX", replace(KERNELS["SOFTMAX"], function=broken))
    result = run(tmp_path, model(TWO_OUTPUTS), X)
    assert (list(result.outputs), list(result.skipped)) == (["z"], ["y"])
    assert "SOFTMAX soft" in result.skipped["y"] and reason in result.skipped["y"]


@pytest.mark.parametrize(("owner", "name"), [(Trace, "_follow"), (network, "configure"), (parsing.Parsed, "result")])
def test_a_defect_of_ours_around_the_evaluator_is_no_refusal(owner, name, tmp_path, monkeypatch):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    with pytest.raises(UnavailableError, match="ZeroDivisionError"):
        run(tmp_path, model(TWO_OUTPUTS), X, compile=True)


def test_an_unknown_type_of_layer_is_skipped(tmp_path, monkeypatch):
    monkeypatch.delitem(KERNELS, "SOFTMAX")
    result = run(tmp_path, model(TWO_OUTPUTS), X)
    assert list(result.outputs) == ["z"]
    assert result.skipped == {"y": "The layer SOFTMAX soft was not evaluated: this type of layer is not implemented."}


@pytest.mark.gpu
def test_a_plugin_is_skipped(tmp_path):
    if library.load().is_rtx:
        pytest.skip("needs a GPU and classic TensorRT: RTX's parser aborts the process on a plugin written in Python")
    trt = library.load().trt

    class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
        def __init__(self):
            for base in type(self).__bases__:
                base.__init__(self)
            self.plugin_name, self.plugin_version, self.plugin_namespace, self.num_outputs = "Mystery", "1", "", 1

        def get_capability_interface(self, kind):
            return self

        def get_output_data_types(self, input_types):
            return input_types

        def get_output_shapes(self, inputs, shape_inputs, builder):
            return [trt.DimsExprs(inputs[0])]

        def clone(self):
            return Plugin()

    class Creator(trt.IPluginCreatorV3One):
        def __init__(self):
            super().__init__()
            self.name, self.plugin_version, self.plugin_namespace = "Mystery", "1", ""
            self.field_names = trt.PluginFieldCollection([])

        def create_plugin(self, name, fields, phase):
            return Plugin()

    creator = Creator()
    assert trt.get_plugin_registry().register_creator(creator, "")
    try:
        result = run(tmp_path, model(TWO_OUTPUTS.replace("Softmax", "local.Mystery")), X)
    finally:
        trt.get_plugin_registry().deregister_creator(creator)
    assert list(result.outputs) == ["z"]
    assert "PLUGIN_V3 soft" in result.skipped["y"] and "plugin" in result.skipped["y"]


def test_a_missing_plugin_library_is_not_tensorrts_fault(tmp_path):
    with pytest.raises(UnavailableError, match=r"absent\.so"):
        run(tmp_path, model(TWO_OUTPUTS), X, plugins=[str(tmp_path / "absent.so")])


def test_a_program_runs_again_and_its_outputs_outlive_it(tmp_path):
    proto = model("(float[2, 2] x) => (float[] y, float[] k) { y = Neg(x) k = Identity(w) }", w=normal(100_000))
    program = network.build(save(tmp_path, proto), X, {"compile": False})
    first, second = program(X), program({"x": -X["x"]})
    del program
    gc.collect()
    np.testing.assert_array_equal(first.outputs["y"], -second.outputs["y"])
    np.testing.assert_array_equal(first.outputs["k"], normal(100_000))


def test_tensors_are_freed_after_their_last_use(tmp_path):
    chain = " ".join(f"t{index + 1} = Neg(t{index})" for index in range(40))
    feeds = {"t0": normal(250_000)}
    path = save(tmp_path, model(f"(float[250000] t0) => (float[] t40) {{ {chain} }}"))
    program = network.build(path, feeds, {"compile": False})
    tracemalloc.start()
    try:
        program(feeds)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 3 * feeds["t0"].nbytes


def test_the_folder_runs_when_copied_away_from_opblame(tmp_path):
    shutil.copytree(Path(network.__file__).parent, tmp_path / "copied" / "tensorrt")
    shutil.copy(backend.__file__, tmp_path / "copied")
    save(tmp_path, model("() => (int64[1] y) { y = Neg(k) }", k=[7]))
    script = """
import pathlib, sys
sys.modules["opblame"] = sys.modules["onnx"] = None
from copied.tensorrt import engine, network
print(network.build(pathlib.Path("model.onnx"), {}, {})({}).outputs["y"])
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[-7]\n", done.stderr
