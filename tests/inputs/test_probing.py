import ml_dtypes
import numpy as np
import pytest

from opblame.verifier.graph.structure import Axis, Input
from opblame.verifier.inputs import generate, probes
from opblame.verifier.schema.options import Options
from tests.inputs.models import Model

F32 = np.float32


def softmax(x):
    powers = np.exp(x)
    return powers / powers.sum(-1, keepdims=True)


def norm(x, axis):
    return np.linalg.norm(x, axis=axis, keepdims=True)


# The type of x, an op, and a classic wrong translation of it that ordinary values do not show.
MISTAKES = {
    "any of nothing": ("float[2,n]", lambda x: (x > 0).any(1), lambda x: (x > 0).any(1) | (x.shape[1] == 0)),
    "squeeze of every axis": ("float[n,1,3]", lambda x: x.squeeze(1), lambda x: x.squeeze()),
    "no epsilon for a row": ("float[3,4]", lambda x: x / (norm(x, 1) + 1e-8), lambda x: x / norm(x, 1)),
    "no epsilon for a channel": ("float[2,3,4]", lambda x: x / (norm(x, 1) + 1e-8), lambda x: x / norm(x, 1)),
    "softmax unshifted": ("float[2,3]", lambda x: softmax(x - x.max(-1, keepdims=True)), softmax),
    "softplus tail": ("float[6]", lambda x: np.log(np.log1p(np.exp(-x))), lambda x: np.log(np.log(1 + np.exp(-x)))),
    "hypot by squares": ("float[3]", lambda x: np.hypot(x, x), lambda x: np.sqrt(2 * x * x)),
    "expm1 by exp": ("float[3]", np.expm1, lambda x: np.exp(x) - 1),
    "round half up": ("float[3]", np.round, lambda x: np.floor(x + 0.5)),
    "last of equal maxima": ("float[5]", np.argmax, lambda x: 4 - x[::-1].argmax()),
    "variance by moments": ("float[2,8]", lambda x: x.var(1), lambda x: (x * x).mean(1) - x.mean(1) ** 2),
    "division in float32": ("int32[4]", lambda x: x // 3, lambda x: np.floor(x.astype(F32) / 3).astype(np.int32)),
    "sum in 32 bits": ("int32[5]", lambda x: abs(x).cumsum(dtype=np.int64), lambda x: abs(x).cumsum(dtype=np.int32)),
    "narrowed to 32 bits": ("int64[2]", lambda x: x, lambda x: x.astype(np.int32)),
    "through float64": ("int64[2]", lambda x: x, lambda x: x.astype(float).astype(np.int64)),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_probe_shows_what_ordinary_values_hide(mistake, tmp_path):
    declared, right, wrong = MISTAKES[mistake]
    model = Model(tmp_path, f"({declared} x) => ({declared} y) {{y = Identity(x)}}")

    def shows(arrays):
        with np.errstate(all="ignore"):
            a, b = right(arrays["x"]), wrong(arrays["x"])
        if a.shape != b.shape or a.dtype.kind != "f":
            return not np.array_equal(a, b)
        return not np.allclose(a, b, rtol=1e-4, atol=0, equal_nan=True)

    assert not shows(model.samples()[0].arrays)
    assert any(map(shows, model.probes().values()))


def test_one_input_becomes_a_multiple_of_the_other_and_no_divisor_is_zero(tmp_path):
    found = Model(tmp_path, "(int64[3,4] a, int64[4] b) => (int64[] y) {y = Mod(a, b)}").probes()
    multiples = found["exact multiples"]
    assert not (multiples["a"] % multiples["b"]).any() and (multiples["a"] * multiples["b"] < 0).any()
    assert all(arrays["b"].all() for arrays in found.values())


def test_multiples_and_thresholds_are_met_through_an_offset(tmp_path):
    text = "(float[4] x) => (float[] y, bool[] z) {s = Add(x, c) y = Mod<fmod=1>(s, d) z = Less(s, e)}"
    model = Model(tmp_path, text, c=F32(0.25), d=F32(7), e=F32(11))
    found = model.probes()
    assert not model.run(found["exact multiples"]).any()
    assert -0.25 in found["rows that an offset makes zero"]["x"]
    assert 10.75 in found["thresholds"]["x"]


def test_masks_get_a_fully_masked_row(tmp_path):
    text = """(float[3,4] x, float[3,4] mask, bool[3,4] keep, int64[3,4] pad_mask) => (float[] y)
    {s = Add(x, mask) y = Softmax(s)}"""
    arrays = Model(tmp_path, text).probes()["fully masked rows"]
    assert np.isneginf(arrays["mask"]).all(axis=1).sum() == 1
    assert np.isfinite(arrays["x"]).all()
    for name in ("keep", "pad_mask"):
        assert arrays[name].all(axis=1).any() and not arrays[name].any(axis=1).all()


def test_indices_and_sizes_never_grow(tmp_path):
    text = """(int64[5] i, int64[2] s, int64[2] hidden, int64[5] v) => (float[] y, float[] z, int64[] t)
    {y = Gather(w, i) z = ConstantOfShape(s) h = Mul(hidden, hidden) u = ConstantOfShape(h) t = Neg(v)}"""
    found = Model(tmp_path, text, w=(4, 2)).probes().values()
    assert max(abs(arrays[name]).max() for arrays in found for name in ("i", "s", "hidden")) < 10
    assert max(arrays["v"].max() for arrays in found) > 2**53


def test_negative_indices_select_the_same_elements(tmp_path):
    model = Model(tmp_path, "(float[2,9] x, int64[5,2] i) => (float[] y) {y = GatherND(x, i)}")
    arrays = model.probes()["negative indices"]
    assert (arrays["i"] < 0).all() and (model.run(arrays) == model.run(model.samples()[0].arrays)).all()


def test_indices_stay_valid_when_an_axis_shrinks(tmp_path):
    model = Model(tmp_path, "(float[n] x, int64[5] i) => (float[] y) {y = Gather(x, i)}")
    assert model.run(model.probes()["axes of size 1"]).shape == (5,)


def test_a_value_that_fp16_cannot_hold_is_not_tried(tmp_path):
    model = Model(tmp_path, "(float[4] x) => (float[] y) {y = Neg(x)}")
    assert all(abs(arrays["x"]).max() < 65504 for arrays in model.probes(precision="fp16").values())


def every_sample(inputs, tmp_path):
    samples = generate(inputs, None, tmp_path, Options(), lambda arrays: "")
    return [*samples, *probes(samples[0], inputs, None, tmp_path, Options())]


def test_each_axis_that_may_be_empty_is_emptied_in_turn(tmp_path):
    inputs = [Input("x", np.dtype(F32), (Axis("a"), Axis("b", low=2), Axis("c", low=3)))]
    shapes = [sample.arrays["x"].shape for sample in every_sample(inputs, tmp_path)]
    assert [shape.index(0) for shape in shapes if 0 in shape] == [0, 1]
    assert min(shape[2] for shape in shapes) >= 3 and any(shape[:2] == (1, 1) for shape in shapes)


@pytest.mark.parametrize("dims", [(), (1,), (0, 2), (Axis("n"), 3), None])
@pytest.mark.parametrize(
    "dtype",
    [*"? b B h H i I q Q e f d F O".split(), ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4],  # noqa: SIM905
)
@pytest.mark.filterwarnings("error")
def test_every_element_type_and_rank(dtype, dims, tmp_path):
    for sample in every_sample([Input("x", np.dtype(dtype), dims)], tmp_path):
        array = sample.arrays["x"]
        assert isinstance(array, np.ndarray) and array.dtype == dtype and array.flags.c_contiguous
        assert dims is None or array.ndim == len(dims)
