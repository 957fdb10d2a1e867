"""Sequences, maps, optionals and strings as inputs and outputs, and inputs that have a default."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from opblame import InputError
from tests.models import normal, parse
from tests.verifier.checks import assert_reproduces, blamed, verify


def classical(text, **weights):
    model = parse(text, **weights)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    return model


def joined(name="joined"):
    return parse(f"""g (seq(float[?, 2]) parts) => (seq(float[?, 2]) y) {{
        all = ConcatFromSequence<axis = 0>(parts)
        {name} = Sin(all)
        y = SplitToSequence<axis = 0>({name})
    }}""")


def classifier(labels='"cat", "dog"', categories='"red", "green", "blue"'):
    """As skl2onnx writes a pipeline with a column of strings."""
    return classical(
        f"""g (string[?, 1] colour) => (string[?] label, seq(map(string, float)) chances) {{
        hot = ai.onnx.ml.OneHotEncoder<cats_strings = [{categories}], zeros = 1>(colour)
        flat = Flatten(hot)
        label, scores = ai.onnx.ml.LinearClassifier<classlabels_strings = ["cat", "dog"], post_transform = "SOFTMAX",
            coefficients = [1.0, -2.0, 0.5, -1.0, 2.0, 0.25], intercepts = [0.1, 0.0]>(flat)
        chances = ai.onnx.ml.ZipMap<classlabels_strings = [{labels}]>(scores)
    }}"""
    )


def vectoriser(words='"a", "b"'):
    return classical(f"""g (map(string, float) features) => (float[1, 2] y) {{
        row = ai.onnx.ml.DictVectorizer<string_vocabulary = [{words}]>(features)
        y = Tanh(row)
    }}""")


def optional(op="Add"):
    return parse(f"""g (float[3] x, optional(float[3]) bias) => (float[3] y) {{
        has = OptionalHasElement(bias)
        y = If(has) <then_branch = t () => (float[3] a) {{ b = OptionalGetElement(bias) [applied] a = {op}(x, b) }},
            else_branch = e () => (float[3] c) {{ c = Neg(x) }}>
    }}""")


GIVEN = {
    joined: [{"parts": [[[1, 2]], [[3, 4], [5, 6.5]]]}],
    classifier: [{"colour": [["red"], ["blue"], ["mauve"]]}],
    vectoriser: [{"features": {"a": 1, "b": -0.5}}],
    optional: [{"x": [1, 2, 3], "bias": [0.5, 0, 1]}, {"x": [1, 2, 3]}],
}


@pytest.mark.parametrize("make", GIVEN)
def test_a_healthy_one_passes_on_given_and_on_generated_inputs(make, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps(GIVEN[make]))
    for inputs in (tmp_path / "in.json", None):
        report = verify(make(), inputs)
        assert (report.verdict, report.findings) == ("pass", [])


@pytest.mark.parametrize(
    ("model", "converted", "node"),
    [
        (classifier(), classifier(labels='"dog", "cat"'), "chances"),
        (classifier(), classifier(categories='"green", "red", "blue"'), "hot"),
        (vectoriser(), vectoriser('"b", "a"'), "row"),
        (optional(), optional("Sub"), "applied"),
    ],
)
def test_generated_inputs_show_a_fault(model, converted, node, tmp_path):
    report = verify(model, converted=converted, repro=tmp_path)
    assert blamed(report) == [[node]]
    assert_reproduces(tmp_path, report.findings[0])


def test_a_fault_between_sequences_on_a_target(tmp_path):
    report = verify(joined("wrong"), {"parts": [normal(1, 2), normal(3, 2)]}, "planted", repro=tmp_path)
    assert blamed(report) == [["wrong"]]
    assert report.samples[0].tensors == {"parts": "sequence of 2 float32[1,2]"}


def test_a_loop_that_fills_a_sequence_and_a_table_of_strings():
    """As tf2onnx writes a TensorList and a lookup table."""
    text = """g (string[3] "words:0") => (float[?, 3] "y:0", optional(float[3]) last) {
        ids = ai.onnx.ml.CategoryMapper<cats_strings = ["up", "down"], cats_int64s = [1, 2]>("words:0")
        x = Cast<to = 1>(ids)
        none = SequenceEmpty()
        filled = Loop(trips, "", none) <body = b (int64 i, bool on, seq(float[3]) s) => (bool more, seq(float[3]) t) {
            more = Identity(on) n = Cast<to = 1>(i) item = Add(x, n) t = SequenceInsert(s, item) }>
        "y:0" = ConcatFromSequence<axis = 0, new_axis = 1>(filled)
        last = Optional(x)
    }"""
    report = verify(classical(text, trips=np.int64(2)))
    assert (report.verdict, report.findings) == ("pass", [])


@pytest.mark.parametrize(("intercept", "verdict"), [(1e-7, "pass"), (0.5, "fail")])
def test_of_labels_that_tie_either_is_right(intercept, verdict):
    def linear(second):
        return classical(f"""g (float[?, 1] x) => (string[?] label, float[?, 3] scores) {{
            label, scores = ai.onnx.ml.LinearClassifier<classlabels_strings = ["a", "b", "c"],
                coefficients = [1.0, 1.0, -1.0], intercepts = [0.0, {second:.9f}, 0.0]>(x)
        }}""")

    assert verify(linear(0), {"x": [[1], [-1]]}, converted=linear(intercept)).verdict == verdict


def test_a_sequence_in_onnx_test_data(tmp_path):
    (tmp_path / "input_0.pb").write_bytes(numpy_helper.from_list([normal(1, 2), normal(3, 2)]).SerializeToString())
    assert verify(joined(), tmp_path).samples[0].tensors == {"parts": "sequence of 2 float32[1,2]"}


@pytest.mark.parametrize(
    ("make", "given", "message"),
    [
        (joined, {"parts": normal(3, 2)}, "must be a sequence"),
        (joined, {"parts": [normal(3, 5)]}, r"parts\[0\] has the shape \[3,5\]"),
        (vectoriser, {"features": [1, 2]}, "must be a map"),
        (vectoriser, {"features": {1: 2.0}}, "not a string"),
        (classifier, {"colour": np.array([["red"], [None]])}, r"\.astype\(str\)"),
    ],
)
def test_what_does_not_fit_is_refused(make, given, message):
    with pytest.raises(InputError, match=message):
        verify(make(), given)


def tempered(op="Div"):
    return parse(f"g (float[4] x, float t) => (float[4] y) {{ scaled = {op}(x, t) y = Sin(scaled) }}", t=np.float32(1))


def test_an_input_with_a_default_can_be_given():
    x = normal(4)
    assert verify(tempered(), {"x": x}, converted=tempered("Mul")).verdict == "pass"
    report = verify(tempered(), [{"x": x}, {"x": x, "t": 2}], converted=tempered("Mul"))
    assert [(each.nodes, each.sample) for each in report.findings] == [(["scaled"], "given inputs 2")]


def test_a_target_that_freezes_a_default_is_not_blamed_for_it():
    pytest.importorskip("openvino")
    report = verify(tempered(), {"x": normal(4), "t": 2}, "openvino")
    assert (report.verdict, report.findings) == ("incomplete", [])


def test_a_converted_file_that_has_frozen_a_default_is_no_pass():
    frozen = tempered()
    del frozen.graph.input[1]
    onnx.checker.check_model(frozen)
    assert verify(tempered(), {"x": normal(4), "t": 2}, converted=frozen).verdict == "fail"


@pytest.mark.parametrize("opset", [9, 11, 12])
def test_no_warning_where_only_onnx_reference_is_wrong(opset):
    text = """g (float[2, 3, 4] x) => (float[2, 3, 4] y) {
        normal = BatchNormalization(x, scale, bias, mean, variance)
        y = Softmax<axis = 1>(normal)
    }"""
    weights = {name: normal(3, seed=at) ** 2 for at, name in enumerate(("scale", "bias", "mean", "variance"))}
    report = verify(parse(text, opset, **weights))
    assert (report.verdict, report.findings) == ("pass", [])
