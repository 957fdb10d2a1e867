"""Data sets, their metrics, and what a user requires of those."""

import json

import numpy as np
import onnxruntime
import pytest

from opblame import InputError
from opblame.cli import main
from opblame.verifier.numerics.metrics import by_row
from tests.models import normal, parse, save
from tests.verifier.checks import blamed, verify

SAMPLES = [{"x": normal(2, 8, seed=seed)} for seed in range(40)]


def classifier(act="Tanh(h)"):
    text = f"g (float[n,8] x) => (float[n,10] logits) {{ h = MatMul(x, w) a = {act} logits = MatMul(a, v) }}"
    return parse(text, w=normal(8, 8, seed=50), v=normal(8, 10, seed=51), cap=np.float32(50))


def quantised(scale):
    text = """g (float[n,8] x) => (float[n,10] logits) { h = MatMul(x, w) t = Tanh(h)
        q = QuantizeLinear(t, scale, zero) a = DequantizeLinear(q, scale, zero) logits = MatMul(a, v) }"""
    return parse(text, w=normal(8, 8, seed=50), v=normal(8, 10, seed=51), scale=np.float32(scale), zero=np.int8(0))


def run(model):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return np.concatenate([session.run(None, sample)[0] for sample in SAMPLES]).astype(np.float64)


def means(report, target="onnxruntime"):
    return {row.metric: row.mean for row in report.metrics if row.target == target}


def test_each_metric_is_what_numpy_gives():
    want, got = run(classifier()), run(quantised(0.2))
    norm = np.linalg.norm
    report = verify(classifier(), iter(SAMPLES), converted=quantised(0.2))
    assert report.verdict == "pass"
    assert means(report) == pytest.approx(
        {
            "max_abs": np.abs(want - got).max(1).mean(),
            "snr_db": (20 * np.log10(norm(want, axis=1) / norm(want - got, axis=1))).mean(),
            "cosine": ((want * got).sum(1) / norm(want, axis=1) / norm(got, axis=1)).mean(),
            "top1": (want.argmax(1) == got.argmax(1)).mean(),
            "top5": (np.argsort(-got)[:, :5] == want.argmax(1)[:, None]).any(1).mean(),
        },
        rel=1e-4,
    )
    assert {(row.rows, row.samples) for row in report.metrics} == {(80, 40)}
    assert len([sample for sample in report.samples if sample.origin == "given"]) < 8


def test_a_fault_on_one_sample_of_many_is_named_with_it(tmp_path, capsys):
    (tmp_path / "data").mkdir()
    for number, sample in enumerate(SAMPLES):
        np.savez(tmp_path / f"data/{number}.npz", x=sample["x"] * (1000 if number == 31 else 1))
    (tmp_path / "data/labels.csv").touch()
    files = [save(tmp_path, "a.onnx", classifier("Min(h, cap)")), "--converted"]
    files += [save(tmp_path, "b.onnx", classifier("Identity(h)")), "--json", tmp_path / "report.json"]
    for inputs in ("data", "data/*.npz"):
        assert main(["verify", *map(str, files), "--target=onnxruntime", f"--inputs={tmp_path / inputs}"]) == 1
        (finding,) = json.loads((tmp_path / "report.json").read_text())["findings"]
        assert (finding["nodes"], finding["sample"]) == (["a"], "31.npz")
    assert capsys.readouterr().out.count("Not used from the folder data: labels.csv") == 1


def test_a_folder_of_one_file_for_each_input_is_paired(tmp_path):
    model = parse("g (float[4] left, float[4] right) => (float[4] y) { y = Sub(left, right) }")
    for number in range(20):
        np.save(tmp_path / f"left_{number}.npy", normal(4, seed=number))
        np.save(tmp_path / f"right_{number}.npy", normal(4, seed=number + 20))
    report = verify(model, tmp_path)
    assert (report.verdict, report.metrics[0].samples) == ("pass", 20)
    assert report.samples[0].name == "left_0.npy + right_0.npy"


def test_a_missed_requirement_fails_and_lists_the_op_that_costs_most():
    report = verify(classifier(), SAMPLES, converted=quantised(0.2), require="logits:snr_db>=40")
    assert report.verdict == "fail"
    assert blamed(report) == [[], []]
    assert "misses logits:snr_db>=40. These ops cost it most" in report.findings[0].message
    assert "leaves: a (" in report.findings[0].message
    assert verify(classifier(), SAMPLES, converted=quantised(0.008), require=["snr_db>=40"]).verdict == "pass"


def test_a_requirement_that_nothing_can_be_held_to_is_no_pass():
    assert verify(classifier(), SAMPLES[0], require="exact>=1").verdict == "incomplete"


def test_a_data_set_that_loses_a_quarter_of_its_labels_fails():
    close = parse(
        "g (float[n,8] x) => (float[n,8] logits) { s = Mul(x, k) logits = Add(s, far) }",
        k=np.float32(1),
        far=np.float32(4000),
    )
    report = verify(close, SAMPLES, precision="bf16")
    assert any("misses logits:top1>=0.75" in finding.message for finding in report.findings)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("top1", "Write METRIC>=BOUND"),
        ("accuracy>=0.9", "no metric accuracy"),
        ("top1<=0.9", "Write top1>="),
        ("top1>=99", "at most 1"),
        ("top1>=0,99", "not a number"),
        ("scores:top1>=99%", "no output named 'scores'"),
    ],
)
def test_a_requirement_that_can_not_be_meant_is_refused(text, words):
    with pytest.raises(InputError, match=words):
        verify(classifier(), SAMPLES[0], require=text)


def test_an_iterator_that_is_used_up_is_refused():
    with pytest.raises(InputError, match="gave no sample"):
        verify(classifier(), iter([]))


def test_rows_lie_along_the_axis_that_is_named():
    assert {row.rows for row in verify(classifier(), SAMPLES[0], row_axis="logits=0").metrics} == {10}


def test_a_nan_or_another_shape_is_as_bad_as_can_be():
    want = normal(2, 8)
    spoilt = np.where(np.arange(8) == want.argmin(1)[:, None], np.nan, want)
    for got in (spoilt, want[:1]):
        rows = by_row(want, got, -1, ranks=True)
        assert [rows[name].tolist() for name in ("max_abs", "cosine", "top1")] == [[np.inf] * 2, [0, 0], [0, 0]]


def test_a_tolerance_that_zeros_would_pass_is_not_offered():
    text = "g (float[4] x) => (float[4] y) {{ y = {}(x) }}"
    report = verify(parse(text.format("Abs")), {"x": normal(4)}, converted=parse(text.format("Neg")))
    assert "would pass with" not in str(report)


def test_each_missed_metric_has_a_fingerprint_of_its_own():
    def prints(*require):
        report = verify(classifier(), SAMPLES[0], converted=quantised(0.2), require=list(require))
        return {
            each.requirement: each.fingerprint for each in report.findings if each.target == "onnx" and each.requirement
        }

    both = prints("cosine>=1", "snr_db>=90")
    assert prints("snr_db>=90") == {"logits:snr_db": both["logits:snr_db"]}
    assert len(set(both.values())) == 2


@pytest.mark.parametrize("axis", ["logits=2", "-3"])
def test_an_axis_that_is_not_there_is_refused(axis):
    with pytest.raises(InputError, match="has 2 axes"):
        verify(classifier(), SAMPLES[0], row_axis=axis)


def test_samples_near_zero_do_not_ruin_a_sound_regressor():
    text = "g (float[1,1] x) => (float[1,1] y) {{ t = Tanh(x) {} }}"
    rounded = "q = QuantizeLinear(t, scale, zero) y = DequantizeLinear(q, scale, zero)"
    converted = parse(text.format(rounded), scale=np.float32(0.01), zero=np.int8(0))
    samples = [{"x": np.float32([[value]])} for value in (0.001, *np.linspace(-2, 2, 40))]
    assert verify(parse(text.format("y = Identity(t)")), samples, converted=converted).verdict == "pass"


def test_samples_near_zero_do_not_crowd_out_a_fault_in_half_precision():
    text = "g (float[8] x) => (float[8] y) {{ {} }}"
    source = parse(text.format("c = Min(x, cap) y = Sub(c, one)"), cap=np.float32(80), one=np.float32(1))
    halves = "h = Cast <to = 10> (x) c = Min(h, cap) s = Sub(c, one) y = Cast <to = 1> (s)"
    converted = parse(text.format(halves), cap=np.float16(6), one=np.float16(1))
    samples = [{"x": normal(8, seed=seed)} for seed in range(20)]
    samples += [{"x": np.full(8, 1 + step, np.float32)} for step in (1e-4, 2e-4)] + [{"x": np.full(8, 6.5, np.float32)}]
    assert ["c"] in blamed(verify(source, samples, converted=converted))


def test_a_tolerance_holds_for_every_sample_of_a_data_set():
    text = "g (float[2] x) => (float[2] y) {{ y = {} }}"
    source, converted = parse(text.format("Identity(x)")), parse(text.format("Add(x, k)"), k=np.float32([0, 0.01]))
    samples = [{"x": np.float32([0, 1 + step / 8])} for step in range(20)] + [{"x": np.float32([1000, 0.01])}]
    assert verify(source, samples[:-1], converted=converted, rtol=0.02).verdict == "pass"
    report = verify(source, samples, converted=converted, rtol=0.02)
    assert (report.verdict, report.findings[0].sample) == ("fail", "given inputs 21")


def test_a_numbered_json_file_does_not_hide_the_rest_of_its_folder(tmp_path):
    (tmp_path / "0.json").write_text(json.dumps({"x": SAMPLES[0]["x"].tolist()}))
    np.savez(tmp_path / "1.npz", **SAMPLES[1])
    report = verify(classifier(), tmp_path)
    assert [sample.name for sample in report.samples if sample.origin == "given"] == ["0.json", "1.npz"]


def test_a_large_data_set_is_held_to_its_bound_as_it_is_deployed():
    """The samples that miss it lie where the file is no longer run as it is written."""
    quiet = [{"x": normal(2, 8, seed=seed) / 50} for seed in range(9)]
    samples = [*(SAMPLES * 3)[:101], *quiet]
    report = verify(classifier(), samples, converted=quantised(0.01), require="snr_db>=49.5")
    counts = {row.target: row.samples for row in report.metrics}
    assert counts == {"onnx": 101, "onnxruntime": 110}
    assert means(report, "onnx")["snr_db"] > 49.5 > means(report)["snr_db"]
    assert [(each.target, "cost it most" in each.message) for each in report.findings if each.requirement] == [
        ("onnxruntime", True)
    ]


def test_a_target_that_refuses_the_model_is_not_asked_for_every_sample():
    model = parse("g (float[n,8] x) => (int64[2,m] y) { y = NonZero(x) }")
    report = verify(model, SAMPLES, "tensorrt-network")
    assert (report.verdict, len([each for each in report.samples if each.origin == "given"])) == ("fail", 3)
    assert any("the other 37 were not run whole" in gap for gap in report.targets[0].not_checked)
