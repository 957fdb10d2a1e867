"""Sizes that a file holds though it declares their axes dynamic."""

import numpy as np
import pytest

from tests.models import normal, parse
from tests.verifier.checks import blamed, reproduce, verify


def model(body, takes="float[batch, seq, 4] x", **weights):
    arrays = {name: np.array(value) if isinstance(value, list | int) else value for name, value in weights.items()}
    return parse(f"g ({takes}) => (float[?, ?, ?] y) {{ {body} }}", **arrays)


POSITIONS = "shape = Shape(x) n = Gather(shape, one) at = Range(zero, n, one) "
COUNTING = {"one": 1, "zero": 0}

BAKED = {
    "a batch": (model("a = Sin(x) held = Reshape(a, s) y = Cos(held)", s=[1, 7, 4], takes="float[batch, 7, 4] x"), 1),
    "a batch that only a later node fails on": (
        model("held = Reshape(x, s) a = Sin(held) y = MatMul(a, w)", "float[n, 3, 4] x", s=[1, 1, -1], w=normal(12, 2)),
        1,
    ),
    "a length that no sample has": (model("held = Reshape(x, s) y = Sin(held)", s=[0, 20, 4]), 20),
    "a batch times heads": (model("held = Reshape(x, s) y = Sin(held)", "float[batch, 3, 4] x", s=[10, 3, 2]), 5),
    "an expanded token": (
        model("held = Expand(t, s) y = Concat<axis = 1>(held, x)", t=normal(1, 1, 4), s=[1, 1, 4]),
        1,
    ),
    "a folded state": (model("held = Concat<axis = 1>(h, x) y = Sin(held)", h=np.zeros((1, 1, 4), "f")), 1),
    "a folded mask": (
        model("held = Add(x, m) y = Sin(held)", "float[2, n, n] x", m=np.triu(np.full((10, 10), -9, "f"), 1)),
        10,
    ),
    "a squeezed batch": (model("held = Squeeze(x, a) y = Unsqueeze(held, a)", a=[0]), 1),
}


@pytest.mark.parametrize(("baked", "size"), BAKED.values(), ids=BAKED)
def test_the_node_that_holds_a_size_is_named(baked, size):
    report = verify(baked)
    assert blamed(report) == [["held"]], str(report)
    assert f"runs only at {size}:" in report.findings[0].message
    assert not [sample for sample in report.samples if sample.rejected and sample.origin != "probe"]
    assert not [line for target in report.targets for line in target.not_checked]


def test_every_holder_of_both_axes_is_named():
    body = "first = Reshape(x, s) a = Sin(first) fine = Reshape(a, free) second = Reshape(fine, t) y = Cos(second)"
    report = verify(model(body, s=[1, 12, 2, 2], free=[0, 0, -1], t=[1, 12, 4]), normal(3, 5, 4))
    assert blamed(report) == [["first", "second"]]


def test_a_given_sample_that_it_rejects_is_a_finding_with_a_reproducer(tmp_path):
    report = verify(BAKED["a batch"][0], [normal(3, 7, 4), normal(4, 7, 4)], repro=tmp_path)
    assert (blamed(report), report.findings[0].sample) == ([["held"]], report.samples[0].name)
    assert [(sample.origin, sample.rejected) for sample in report.samples] == [("given", "")] * 2 + [("generated", "")]
    done = reproduce(tmp_path, report.findings[0])
    assert done.returncode
    assert "cannot be reshaped" in done.stdout + done.stderr


def test_with_given_inputs_that_work_it_is_a_warning():
    report = verify(BAKED["a batch"][0], normal(1, 7, 4))
    assert (report.verdict, blamed(report, "warning")) == ("pass", [["held"]])


LIMITED = {
    "added": model("limit = Add(x, table) y = Sin(limit)", table=normal(32, 4)),
    "looked up": model(POSITIONS + "limit = Gather(table, at) y = Add(x, limit)", table=normal(64, 4), **COUNTING),
    "sliced": model(
        "n = Shape<start = 1, end = 2>(x) limit = Slice(table, zero, n) y = Add(x, limit)",
        table=normal(64, 4),
        zero=[0],
    ),
    "behind a Reshape": model("a = Reshape(x, s) limit = MatMul(a, w) y = Sin(limit)", s=[0, 1, 128], w=normal(128, 2)),
}


@pytest.mark.parametrize("limited", LIMITED.values(), ids=LIMITED)
def test_a_learned_table_is_a_limit(limited):
    report = verify(limited)
    assert report.verdict == "pass", str(report)
    assert [(finding.caveat, finding.nodes) for finding in report.findings] == [("size_limit", ["limit"])]


HEALTHY = {
    "multiples of 8": (model("y = Reshape(x, s)", s=[0, -1, 32]), normal(1, 8, 4)),
    "channels": (model("y = MatMul(x, w)", "float[batch, seq, c] x", w=normal(4, 4)), normal(1, 3, 4)),
    "a mask over cache and tokens": (
        model(
            "all = Concat<axis = 1>(past, x) y = Mul(all, m)", "float[b, p, 4] past, float[b, n, 4] x, float[b, t, 1] m"
        ),
        (normal(1, 7, 4), normal(1, 1, 4), normal(1, 8, 1)),
    ),
}


@pytest.mark.parametrize(("healthy", "inputs"), HEALTHY.values(), ids=HEALTHY)
def test_sizes_that_only_have_to_fit_each_other_are_no_finding(healthy, inputs):
    report = verify(healthy, inputs)
    assert (report.verdict, report.findings, len(report.samples)) == ("pass", [], 1)


def test_a_sample_that_is_no_multiple_stays_rejected():
    report = verify(HEALTHY["multiples of 8"][0], normal(1, 7, 4))
    assert (report.verdict, report.findings) == ("incomplete", []), str(report)


COMPUTED = model(
    POSITIONS + "f = Cast<to = 1>(at) column = Unsqueeze(f, axes) wave = Sin(column) y = Mul(x, wave)",
    axes=[1],
    **COUNTING,
)
TABLE = np.sin(np.arange(200, dtype="f"))[:, None]


@pytest.mark.parametrize(("inputs", "severity"), [(None, "error"), (normal(1, 5, 4), "warning")])
def test_a_conversion_whose_table_ends(inputs, severity):
    converted = model(POSITIONS + "wave = Gather(table, at) y = Mul(x, wave)", table=TABLE, **COUNTING)
    (finding,) = verify(COMPUTED, inputs, converted=converted).findings
    assert (finding.severity, finding.stage, finding.onnx_nodes) == (severity, "convert", ["wave"])
    assert "wave" in finding.nodes
    assert "a size is baked in" in finding.message


def test_a_conversion_that_is_silently_wrong_past_its_table():
    body = POSITIONS + "low = Min(at, last) wave = Gather(table, low) y = Mul(x, wave)"
    report = verify(COMPUTED, converted=model(body, table=TABLE, last=199, **COUNTING))
    (finding,) = report.findings
    assert (finding.severity, finding.kind) == ("error", "values")
    assert "wave" in finding.nodes
    assert finding.sample == report.samples[-1].name == "generated seq=2051"


@pytest.mark.parametrize("inputs", [None, normal(3, 7, 4)], ids=["generated", "given"])
def test_a_conversion_that_has_baked_the_batch(inputs):
    body, takes = "a = Sin(x) held = Reshape(a, s) y = Cos(held)", "float[batch, 7, 4] x"
    report = verify(model(body, takes, s=[-1, 14, 2]), inputs, converted=model(body, takes, s=[1, 14, 2]))
    assert blamed(report) == [["held"]], str(report)
