"""Generated inputs take both sides of each branch."""

import numpy as np
import pytest

from tests.models import parse
from tests.verifier.checks import verify

CONSTANTS = {"zero": np.float32(0), "many": np.float32(300), "few": np.float32(0.001), "one": np.int64(1)}
CONSTANTS |= {"rate": np.int64(16000), "long": np.int64(100), "two": np.int64(2)}
SUM = "sum = ReduceSum<keepdims = 0>(x)"
LENGTH = "shape = Shape(x) n = Gather(shape, one)"
CONDITIONS = {
    "sign": ("", "top = ReduceMax<keepdims = 0>(x) c = Less(top, zero)"),
    "large": ("", f"{SUM} c = Greater(sum, many)"),
    "small": ("", "norm = ReduceL2<keepdims = 0>(x) c = Less(norm, few)"),
    "setting": (", int64 sr", "c = Equal(sr, rate)"),
    "flags": (", bool p, bool q", "r = Not(q) c = And(p, r)"),
    "unpadded": (
        ", bool[5] keep",
        "k = Cast<to = 1>(keep) least = ReduceMin<keepdims = 0>(k) c = Greater(least, zero)",
    ),
    "one token": ("", f"{LENGTH} c = Equal(n, one)"),
    "long": ("", f"{LENGTH} c = Greater(n, long)"),
}


def branch(name, condition, inside):
    """`inside` makes `{name}_then`."""
    return f"""{name} = If({condition}) <then_branch = t () => (float[?, ?] {name}_then) {{ {inside} }},
        else_branch = e () => (float[?, ?] {name}_else) {{ {name}_else = Cos(x) }}>"""


def model(nodes, inputs=""):
    used = {name: value for name, value in CONSTANTS.items() if f"{name})" in nodes}
    return parse(f"g (float[batch, length] x{inputs}) => (float[?, ?] y) {{ {nodes} }}", **used)


def is_taken(report):
    """The fault in the branch has reached the output, on a sample that is no probe."""
    return report.verdict == "fail" and not report.outputs[0].agrees


@pytest.mark.parametrize("case", CONDITIONS)
def test_a_side_that_random_values_miss_is_taken(case):
    inputs, condition = CONDITIONS[case]
    report = verify(model(f"{condition} {branch('y', 'c', '[wrong] y_then = Sin(x)')}", inputs), target="planted")
    assert is_taken(report)
    assert len([sample for sample in report.samples if sample.origin == "generated"]) == 4


def test_a_branch_inside_a_branch_that_only_a_variant_takes():
    inner = f"{LENGTH} d = Equal(n, one) {branch('y_then', 'd', '[wrong] y_then_then = Sin(x)')}"
    assert is_taken(verify(model(f"{CONDITIONS['sign'][1]} {branch('y', 'c', inner)}"), target="planted"))


def test_a_branch_inside_a_loop():
    inner = f"{CONDITIONS['sign'][1]} {branch('z', 'c', '[wrong] z_then = Sin(x)')}"
    loop = f"""y = Loop(two, "", x) <body = b (int64 i, bool on, float[?, ?] h) => (bool more, float[?, ?] later) {{
        more = Identity(on) {inner} later = Add(h, z) }}> unused = Identity(two)"""
    assert is_taken(verify(model(loop), target="planted"))


def test_a_side_that_gives_nan_or_was_not_asked_for_adds_no_sample():
    nan = model(f"{CONDITIONS['sign'][1]} {branch('y', 'c', 'y_then = Sqrt(x)')}")
    short = model(f"{CONDITIONS['long'][1]} {branch('y', 'c', 'y_then = Sin(x)')}")
    for report in (verify(nan), verify(short, shapes={"x": [2, 3]})):
        assert not [sample for sample in report.samples if sample.origin == "generated" and "," in sample.name]


def test_both_sides_of_a_programs_cond():
    torch = pytest.importorskip("torch")

    class Choice(torch.nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 50, torch.sin, torch.cos, (x,))

    assert verify(torch.export.export(Choice(), (torch.ones(2, 3),))).verdict == "pass"
