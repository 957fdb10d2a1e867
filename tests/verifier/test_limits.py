"""Limits on what only a run, or an expansion, shows."""

import numpy as np
import pytest

import opblame
from tests.models import normal, parse
from tests.verifier.checks import verify

FILLING = "g (int64[2] size) => (float y) { all = ConstantOfShape(size) y = ReduceSum<keepdims = 0>(all) }"
HEAD = '<domain: "local", opset_import: ["": 18, "local": 1]>'


def looping(step):
    return parse(f"""g (float[2] x) => (float y) <bool yes = {{1}}> {{
        t = Tanh(x)
        loop = Loop("", yes, t) <body = body (int64 i, bool on, float[n] v) => (bool still, float[m] next) {{
            still = Identity(on) next = {step} }}>
        y = ReduceSum<keepdims = 0>(loop)
    }}""")


@pytest.mark.parametrize("side", [1000, 10**7], ids=["computed", "beyond any machine"])
def test_a_tensor_whose_size_is_an_input(monkeypatch, side):
    monkeypatch.setenv("OPBLAME_MAX_TENSOR_BYTES", "1000000")
    with pytest.raises(opblame.InputError, match=f"ConstantOfShape at all, would take {4 * side**2:,} .*TENSOR_BYTES"):
        verify(parse(FILLING), np.array([side, side]))


def test_a_tensor_that_a_loop_doubles(monkeypatch):
    monkeypatch.setenv("OPBLAME_MAX_TENSOR_BYTES", "1000000")
    monkeypatch.setattr("opblame.verifier.graph.limits.WORKING_BYTES", 2**28)
    with pytest.raises(opblame.InputError, match=r"Loop at loop needs more memory .*OPBLAME_MAX_TENSOR_BYTES"):
        verify(looping("Concat<axis = 0>(v, v)"), normal(2))


@pytest.mark.parametrize("inputs", [normal(2), None], ids=["given", "generated"])
def test_a_loop_that_never_ends(monkeypatch, inputs):
    monkeypatch.setenv("OPBLAME_MAX_LOOP_SECONDS", "1")
    with pytest.raises(opblame.InputError, match=r"Loop at loop did not end .*OPBLAME_MAX_LOOP_SECONDS"):
        verify(looping("Sin(v)"), inputs)


def calling(functions):
    return parse("g (float[2] x) => (float[2] y) { y = local.f0(x) } " + " ".join(f"{HEAD} {f}" for f in functions))


@pytest.mark.parametrize(
    ("functions", "cause"),
    [
        (["f0 (p) => (r) { r = local.f1(p) }", "f1 (p) => (r) { r = local.f0(p) }"], "calls itself.*MAX_NODES"),
        ([f"f{n} (p) => (r) {{ r = local.f{n + 1}(p) }}" for n in range(2000)], "over 100 deep"),
    ],
    ids=["recursive", "deep"],
)
def test_functions_that_cannot_be_inlined(functions, cause):
    with pytest.raises(opblame.InputError, match=cause):
        verify(calling(functions), normal(2))


def test_a_graph_that_functions_hand_on_counts_at_each_use(monkeypatch):
    monkeypatch.setenv("OPBLAME_MAX_NODES", "100")
    chain = " ".join(f"t{n + 1} = Sin(t{n})" for n in range(60))
    functions = [
        f"f0 (t0) => (r) {{ c = Constant<value = bool {{1}}>() r = local.f1<side = s () => (t60) {{ {chain} }}>(c) }}",
        "f1 <side> (c) => (r) { r = If<then_branch: graph = @side, else_branch: graph = @side>(c) }",
    ]
    with pytest.raises(opblame.InputError, match=r"has 124 nodes.*OPBLAME_MAX_NODES"):
        verify(calling(functions), normal(2))
