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
    assert check(batched(1), mixing, {"x": np.ones((1, 2, 4), np.float32)}, tmp_path).verdict == "fail"
    assert check(batched(1), mixing, {"x": np.zeros((1, 2, 4), np.float32)}, tmp_path).verdict == "incomplete"


@pytest.mark.parametrize("op", ["ReduceMean", "ReduceMax", "ReduceL2"])
def test_a_reduction_over_a_larger_batch_mixes_its_rows(op, tmp_path):
    text = "g (float[{0},4] x) => (float[{0},4] y) {{ m = {1}(x) y = Sub(x, m) }}"
    report = check(text.format(1, op), text.format(4, op), {"x": normal(1, 4)}, tmp_path)
    assert report.verdict == "fail"


def test_one_rows_mask_is_not_taken_for_all(tmp_path):
    text = "g (float[{0},4] x, int64[{0},4] mask) => (float[{0},4] y) {{ f = Cast <to = 1> (mask) {1} y = Mul(x, m) }}"
    first_row = "zero = Constant <value = int64[1] {0}> () m = Gather(f, zero)"
    inputs = {"x": normal(1, 4), "mask": np.ones((1, 4), np.int64)}
    report = check(text.format(1, "m = Identity(f)"), text.format(4, first_row), inputs, tmp_path)
    assert "rows of the batch are not kept apart" in report.findings[0].message


def test_a_smaller_batch_gets_every_row_that_was_given(tmp_path):
    text = "g (float[{0},4] x) => (float[{0},4] y) {{ a = {1}(x) y = Sin(a) }}"
    inputs = {"x": np.abs(normal(4, 4)) * np.float32([[1], [1], [1], [-1]])}
    report = check(text.format(4, "Relu"), text.format(2, "Abs"), inputs, tmp_path)
    assert blamed(report) == [["a"]]
    assert report.findings[0].sample == "given inputs, from row 2"


def test_swapped_outputs_right_behind_a_fault_are_not_blamed_on_their_ops():
    text = "g (float[2,4] x) => (float[2,4] p, float[2,4] q) {{ a = {}(x) {} = Sin(a) {} = Cos(a) }}"
    source, converted = parse(text.format("Relu", "p", "q")), parse(text.format("Abs", "q", "p"))
    assert sorted(blamed(verify(source, {"x": normal(2, 4)}, converted=converted))) == [[], ["a"]]
