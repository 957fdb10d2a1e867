"""A converted file that computes the same, but takes or gives its values otherwise."""

import numpy as np
import pytest

from benchmarks.planting import scramble_names
from tests.models import normal, parse, save
from tests.verifier.checks import blamed, statuses, verify

WEIGHTS = {"kernel": normal(3, 3, 3, 3), "w": normal(4, 4, seed=1), "v": normal(4, 4, seed=2)}


def check(source, converted, inputs, folder, **options):
    source, converted = parse(source, **WEIGHTS), parse(converted, **WEIGHTS)
    scramble_names(converted)
    return verify(source, inputs, converted=save(folder, "converted.onnx", converted), **options)


def the_finding(report):
    (finding,) = report.findings
    assert finding.nodes == []
    assert set(statuses(report, "onnx").values()) == {"agrees"}
    assert report.verdict == ("fail" if finding.severity == "error" else "pass")
    assert not any(target.not_checked for target in report.targets)
    return finding.severity, finding.message


def heads(first="a", second="b", listed=None, act="Tanh"):
    outputs = ", ".join(f"float[n,4] {name}" for name in listed or (first, second))
    return (
        f"g (float[n,4] x) => ({outputs}) {{ p = MatMul(x, w) q = MatMul(x, v) {first} = Sin(p) {second} = {act}(q) }}"
    )


OUTPUTS = {
    "swapped": (heads("b", "a"), "error", "the model's a as b"),
    "renamed and reordered": (heads("c", "d", "dc"), "error", "the model's b as d"),
    "only listed otherwise": (heads(listed="ba"), "warning", "lists its outputs in another order: b, a"),
}


@pytest.mark.parametrize(("converted", "severity", "words"), OUTPUTS.values(), ids=OUTPUTS)
def test_outputs_in_other_places(converted, severity, words, tmp_path):
    found, message = the_finding(check(heads(), converted, None, tmp_path))
    assert found == severity
    assert words in message


def test_renamed_outputs_in_their_places_are_no_finding(tmp_path):
    assert check(heads(), heads("c", "d"), {"x": normal(3, 4)}, tmp_path).findings == []


def test_a_swap_hides_no_fault(tmp_path):
    report = check(heads(), heads("b", "a", act="Softsign"), {"x": normal(3, 4)}, tmp_path)
    assert sorted(blamed(report)) == [[], ["b"]]


def test_swapped_inputs(tmp_path):
    graph = "g (float[3,4] {}, float[3,4] {}) => (float[3,4] y) {{ p = MatMul({}, w) q = Sin({}) y = Add(p, q) }}"
    inputs = {"a": normal(3, 4), "b": normal(3, 4, seed=1)}
    severity, message = the_finding(check(graph.format(*"abab"), graph.format(*"dccd"), inputs, tmp_path))
    assert severity == "error"
    assert "it takes the model's b as d, the model's a as c" in message


def test_operands_the_wrong_way_round_are_the_ops_fault(tmp_path):
    graph = "g (float[3,4] a, float[3,4] b) => (float[3,4] y) {{ less = Sub({}, {}) y = Sin(less) }}"
    inputs = {"a": normal(3, 4), "b": normal(3, 4, seed=1)}
    assert blamed(check(graph.format(*"ab"), graph.format(*"ba"), inputs, tmp_path)) == [["less"]]


def channels_last(dims):
    return f"""g (float[{dims}] x) => (float[?,?,?,?] y) {{
        first = Transpose<perm = [0, 3, 1, 2]>(x) conv = Conv<pads = [1, 1, 1, 1]>(first, kernel) act = Elu(conv)
        y = Transpose<perm = [0, 2, 3, 1]>(act)
    }}"""


def channels_first(dims, act="Elu", end="Transpose<perm = [0, 2, 3, 1]>"):
    return f"""g (float[{dims}] x) => (float[?,?,?,?] y) {{
        conv = Conv<pads = [1, 1, 1, 1]>(x, kernel) act = {act}(conv) y = {end}(act)
    }}"""


LAYOUTS = {
    "declared": ("n,5,6,3", channels_first("n,3,5,6"), "warning"),
    "with dynamic sizes": ("n,h,w,3", channels_first("n,3,h,w"), "warning"),
    "with sizes that were fixed": ("n,h,w,3", channels_first("1,3,5,6"), "warning"),
    "of the output too": ("n,5,6,3", channels_first("n,3,5,6", end="Identity"), "warning"),
    "in another batch": ("1,5,6,3", channels_first("2,3,5,6", end="Identity"), "warning"),
    "that no shape shows": ("n,3,3,3", channels_first("n,3,3,3"), "error"),
}


@pytest.mark.parametrize(("dims", "converted", "severity"), LAYOUTS.values(), ids=LAYOUTS)
def test_another_layout(dims, converted, severity, tmp_path):
    found, message = the_finding(check(channels_last(dims), converted, None, tmp_path))
    assert found == severity
    assert "channels-first" in message


def test_another_layout_hides_no_fault(tmp_path):
    report = check(channels_last("n,5,6,3"), channels_first("n,3,5,6", "Relu"), {"x": normal(2, 5, 6, 3)}, tmp_path)
    assert blamed(report) == [["act"]]


def batched(size, middle="act = Tanh(dense)"):
    return f"""g (float[{size},2,4] x) => (float[{size},8] y)
    <int64[2] flat = {{{2 * size}, 4}}, int64[2] rows = {{{size}, 8}}, int64[1] zero = {{0}}> {{
        merged = Reshape(x, flat) product = MatMul(merged, w) dense = Reshape(product, rows) {middle} y = Sin(act)
    }}"""


@pytest.mark.parametrize(("before", "after"), [(1, 4), (4, 1), (2, 3)])
def test_another_batch_size(before, after, tmp_path):
    severity, message = the_finding(check(batched(before), batched(after), None, tmp_path))
    assert severity == "warning"
    assert f"takes x: float32[{after},2,4] for x: float32[{before},2,4], another batch size" in message
    faulty = check(batched(before), batched(after, "act = Softsign(dense)"), {"x": normal(before, 2, 4)}, tmp_path)
    assert blamed(faulty) == [["act"]]


def test_a_larger_batch_must_keep_its_rows_apart(tmp_path):
    mixing = batched(4, "top = ReduceMax(dense, zero) all = Expand(top, rows) act = Tanh(all)")
    report = check(batched(1), mixing, {"x": normal(1, 2, 4)}, tmp_path)
    assert report.verdict == "fail"
    assert "not kept apart" in report.findings[0].message
    assert check(batched(1), mixing, {"x": np.ones((1, 2, 4), np.float32)}, tmp_path).verdict == "incomplete"
