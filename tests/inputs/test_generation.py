import numpy as np
import pytest

from opblame.verifier.graph.structure import Axis, Input
from opblame.verifier.inputs import generate
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import Options
from tests.inputs.models import Model

F32, I64 = np.dtype(np.float32), np.dtype(np.int64)
ONE = np.float32(1)

# Each must be valid at the first try, and give finite results.
INFERRED = {
    "gather through a cast": (
        "(int32[n,m] i) => (float[] y) {j = Cast<to=7>(i) k = Flatten(j) y = Gather(w, k)}", {"w": (3, 2)}),
    "gather with an offset": ("(int64[9] i) => (float[] y) {j = Add(i, c) y = Gather(w, j)}", {"w": (5, 2), "c": 2}),
    "gather from a dynamic axis": (
        "(float[a,b] x, int64[9] i) => (float[] y) {t = Transpose(x) y = Gather<axis=1>(t, i)}", {}),
    "float indices": ("(float[9] i) => (float[] y) {j = Cast<to=7>(i) y = Gather(w, j)}", {"w": (2, 2)}),
    "gather elements": ("(float[4,3] x, int64[4,2] i) => (float[] y) {y = GatherElements<axis=1>(x, i)}", {}),
    "gather nd": ("(float[2,9,3] x, int64[5,2] i) => (float[] y) {y = GatherND(x, i)}", {}),
    "gather in a branch": (
        """(bool c, int64[9] i) => (float[] y) {y = If(c) <then_branch = a () => (float[] p) {p = Gather(w, i)},
        else_branch = b () => (float[] q) {q = Identity(w)}>}""", {"w": (2, 2)}),
    "gather in a function": (
        """(int64[9] i) => (float[] y) {y = local.Look(w, i)}
        <domain: "local", opset_import: ["": 21]> Look (t, j) => (r) {r = Gather(t, j)}""", {"w": (2, 2)}),
    "reverse sequence": ("(float[3,5] x, int64[5] n) => (float[] y) {y = ReverseSequence(x, n)}", {}),
    "divisor": ("(int64[99] a, int64[99] b) => (int64[] y) {d = Sub(b, c) y = Div(a, d)}", {"c": 3}),
    "modulus": ("(uint8[999] a, uint8[999] b) => (uint8[] y) {y = Mod(a, b)}", {}),
    "reshape": ("(float[a,b,4] x, int64[2] s) => (float[] y) {y = Reshape(x, s)}", {}),
    "expand": ("(float[5,1] x, int64[3] s) => (float[] y) {y = Expand(x, s)}", {}),
    "split": ("(float[7] x, int64[2] s) => (float[] y) {y, z = Split(x, s)}", {}),
    "squeeze": ("(float[3,1,2] x, int64[1] s) => (float[] y) {y = Squeeze(x, s)}", {}),
    "top k": ("(float[2,3] x, int64[1] k) => (float[] y) {y, i = TopK(x, k)}", {}),
    "range": ("(int64 a, int64 b, int64 c) => (int64[] y) {y = Range(a, b, c)}", {}),
    "slice": (
        "(float[6,6] x, int64[2] a, int64[2] b, int64[2] c, int64[2] d) => (float[] y) {y = Slice(x,a,b,c,d)}", {}),
    "reduce": ("(float[2,3] x, int64[1] a) => (float[] y) {y = ReduceSum(x, a)}", {}),
    "resize by scales": ('(float[1,2,4,4] x, float[4] s) => (float[] y) {y = Resize<mode="linear">(x, , s)}', {}),
    "resize to sizes": ('(float[1,2,4,4] x, int64[4] s) => (float[] y) {y = Resize<mode="linear">(x, , , s)}', {}),
    "log": ("(float[99] x) => (float[] y) {d = Sub(x, c) y = Log(d)}", {"c": 3 * ONE}),
    "root of a negation": ("(float[99] x) => (float[] y) {d = Neg(x) y = Sqrt(d)}", {}),
    "power": ("(float[99] x, float[99] p) => (float[] y) {y = Pow(x, p)}", {}),
    "arc cosine": ("(float[99] x) => (float[] y) {y = Acos(x)}", {}),
    "channels": ("(float[n,c,h,v] x) => (float[] y) {y = Conv(x, w)}", {"w": (2, 5, 9, 9)}),
    "features": ("(float[?,?] x) => (float[] y) {t = Tanh(x) y = MatMul(t, w)}", {"w": (13, 2)}),
    "formula": (
        '(float[n] a, float[m] b, float["n + m"] c) => (float[] y) {j = Concat<axis=0>(a, b) y = Add(j, c)}', {}),
    "cache": (
        """(float[b,seq] x, float[b,past] k, float[b,total] mask) => (float[] y)
        {j = Concat<axis=1>(k, x) y = Mul(j, mask)}""", {}),
    "scalar": ("(float x, int64 k, bool b) => (float[] y) {c = Cast<to=1>(k) y = Where(b, x, c)}", {}),
}  # fmt: skip

# Each is refused at first.
SEARCHED = {
    "equal symbols": ("(float[a,b] x, float[c,d] z) => (float[] y) {y = Add(x, z)}", {}),
    "broadcast": ("(float[a,b,c] x, float[d] z) => (float[] y) {y = Add(x, z)}", {}),
    "square": ("(float[n,a,b] x) => (float[] y) {y = Det(x)}", {}),
    "one new token": (
        """(float[b,seq] x, float[b,past] k, float[b,"past+1"] z) => (float[] y)
        {j = Concat<axis=1>(k, x) y = Mul(j, z)}""", {}),
    "halved often": ("(float[n,1,h,w] x) => (float[] y) {y = SpaceToDepth<blocksize=32>(x)}", {}),
    "one image size": (
        "(float[n,1,h,v] x) => (float[] y) {p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) f = Flatten(p) "
        "y = MatMul(f, w)}", {"w": (112 * 112, 1)}),
    "unknown rank": ("(float[] x) => (float[] y) {y = Conv(x, w)}", {"w": (2, 7, 1, 1)}),
    "hidden index": ("(int64[n] i) => (float[] y) {j = Mul(i, i) y = Gather(w, j)}", {"w": (3, 2)}),
}  # fmt: skip


@pytest.mark.parametrize("case", INFERRED)
def test_valid_inputs_are_inferred_from_the_graph(case, tmp_path):
    text, weights = INFERRED[case]
    model = Model(tmp_path, text, **weights)
    for seed in range(3):
        for sample in model.samples(seed=seed):
            result = model.run(sample.arrays)
            assert result.size and np.isfinite(result).all()
    assert model.refusals == 0


@pytest.mark.parametrize("case", [*INFERRED, *SEARCHED])
def test_probes_keep_names_and_types_and_never_repeat(case, tmp_path):
    text, weights = (INFERRED | SEARCHED)[case]
    model = Model(tmp_path, text, **weights)
    found = model.probes().values()
    assert len({tuple((a.shape, a.tobytes()) for a in arrays.values()) for arrays in found}) == len(found) <= 16
    for arrays in found:
        assert {name: a.dtype for name, a in arrays.items()} == {one.name: one.dtype for one in model.graph.inputs}


@pytest.mark.parametrize("case", SEARCHED)
def test_what_the_graph_does_not_tell_is_searched_for(case, tmp_path):
    text, weights = SEARCHED[case]
    model = Model(tmp_path, text, **weights)
    samples = model.samples()
    assert len(samples) >= 2 and model.refusals
    for sample in samples:
        assert model.rejects(sample.arrays) == ""
        assert all(len(np.unique(array)) > 1 for array in sample.arrays.values())


def test_each_axis_gets_several_sizes_that_no_other_has(tmp_path):
    samples = Model(tmp_path, "(float[batch,seq,other,5] x) => (float[] y) {y = Neg(x)}").samples()
    shapes = np.array([sample.arrays["x"].shape for sample in samples])
    assert samples[0].name.startswith("generated batch=2 seq=7")
    assert shapes.min() > 1 and all(len(set(shape)) == 4 for shape in shapes)
    assert all(len(set(sizes)) == 3 for sizes in shapes.T[:3])


def test_the_seed_decides_the_values(tmp_path):
    model = Model(tmp_path, "(float[9] x) => (float[] y) {y = Neg(x)}")
    first, again, other = (model.samples(seed=seed)[0].arrays["x"] for seed in (1, 1, 2))
    assert (first == again).all() and (first != other).all()


def test_indices_reach_both_ends_of_the_table(tmp_path):
    model = Model(tmp_path, "(int64[1,4] ids) => (float[] y) {y = Gather(w, ids)}", w=(300, 4))
    assert all({0, 299} <= set(sample.arrays["ids"].flat) for sample in model.samples())


@pytest.mark.parametrize(
    ("text", "distinct"),
    [
        ("(float[9,4] x, int64[9,4] i, float[9,4] u) => (float[] y) {y = ScatterElements<axis=1>(x, i, u)}", 36),
        ("(float[2,5] x, int64[9,2] i, float[9] u) => (float[] y) {y = ScatterND(x, i, u)}", 9),
    ],
)
def test_scatters_never_write_to_one_place_twice(text, distinct, tmp_path):
    model = Model(tmp_path, text)
    for sample in model.samples():
        assert np.isin(model.run(sample.arrays), sample.arrays["u"]).sum() == distinct


def test_sequence_lengths_differ_and_one_is_whole(tmp_path):
    text = "(float[6,3,1] x, int32[3] n) => (float[] y) {y = RNN<hidden_size=1>(x, w, w, , n)}"
    for sample in Model(tmp_path, text, w=(1, 1, 1)).samples():
        lengths = sample.arrays["n"]
        assert len(set(lengths)) == 3 and lengths.min() >= 1 and lengths.max() == 6


@pytest.mark.parametrize(
    "text",
    [
        "(bool[b,s] m) => (bool[] y) {y = Not(m)}",
        "(int64[b,s] m) => (bool[] y) {y = Cast<to=9>(m)}",
        "(float[b,s] m) => (float[] y) {d = Sub(one, m) b = Mul(d, big) y = Softmax(b)}",
    ],
)
def test_masks_hide_something_but_never_a_whole_row(text, tmp_path):
    for sample in Model(tmp_path, text, one=ONE, big=-1e4 * ONE).samples():
        mask = sample.arrays["m"]
        assert set(mask.flat) == {0, 1} and mask.any(axis=1).all()


def test_both_branches_are_taken(tmp_path):
    samples = Model(tmp_path, "(bool c) => (bool y) {y = Not(c)}").samples()
    assert {bool(sample.arrays["c"]) for sample in samples} == {True, False}


def test_a_guarded_logarithm_still_gets_negative_values(tmp_path):
    model = Model(tmp_path, "(float[4] x) => (float[] y) {r = Relu(x) e = Add(r, c) y = Log(e)}", c=1e-9 * ONE)
    assert all(sample.arrays["x"].min() < 0 for sample in model.samples())


def without_graph(inputs, tmp_path, rejects=lambda arrays: "", example=None, **options):
    return generate(inputs, None, tmp_path, Options(**options), rejects, example)


def test_declared_ranges_and_multiples_are_kept(tmp_path):
    inputs = [Input("x", F32, (Axis("a", low=10, high=12), Axis("b", scale=4, shift=1, high=3)))]
    shapes = [sample.arrays["x"].shape for sample in without_graph(inputs, tmp_path)]
    assert len({a for a, _ in shapes}) > 1 and len({b for _, b in shapes}) > 1
    assert all(10 <= a <= 12 and b in (9, 13) for a, b in shapes)


def test_the_example_comes_first_and_guides_sizes_and_ranges(tmp_path):
    def rejects(arrays):
        x = arrays["x"]
        return f"{x.shape} {x.min()}" if x.shape[0] % 13 or x.min() < 100 or x.max() > 112 else ""

    example = {"x": np.arange(100, 113)}
    first, *others = without_graph([Input("x", I64, (Axis("n"),))], tmp_path, rejects, example)
    assert (first.arrays["x"] == example["x"]).all()
    assert [sample.arrays["x"].shape for sample in others] == [(26,), (39,)]
    assert not any(rejects(sample.arrays) for sample in others)


def test_the_first_attempt_is_returned_soon_when_nothing_is_accepted(tmp_path):
    tried = []
    inputs = [Input("x", F32, (Axis("n"), Axis("m")))]
    (sample,) = without_graph(inputs, tmp_path, lambda arrays: tried.append(arrays) or "no such op")
    assert np.array_equal(sample.arrays["x"], tried[0]["x"]) and len(tried) <= 12


TEXT = [
    Input("ids", I64, (Axis("b"), Axis("past + 1"), 4)),
    Input("cache", F32, (Axis("b", high=8), Axis("past"))),
]


def test_a_requested_shape_sizes_the_other_inputs(tmp_path):
    samples = without_graph(TEXT, tmp_path, shapes={"ids": [[1, 20, 4], [5, 3, 4]]})
    assert [[a.shape for a in sample.arrays.values()] for sample in samples] == [
        [(1, 20, 4), (1, 19)],
        [(5, 3, 4), (5, 2)],
    ]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"id": [[1]]}, r"no input named 'id'. The model takes ids: int64\[b,past \+ 1,4\]"),
        ({"ids": [[1, 2]]}, "rank must be 3"),
        ({"ids": [[1, 2, 3]]}, "axis 2 must be 4"),
        ({"cache": [[9, 2]]}, "axis 0 must be at most 8"),
        ({"ids": [[10**9, 10**9, 4]]}, "the limit is"),
        ({"ids": [[1, 2, 4]] * 2, "cache": [[1, 1]] * 3}, "give it one or 3"),
    ],
)
def test_a_shape_that_cannot_be_is_refused(shapes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        without_graph(TEXT, tmp_path, shapes=shapes)
