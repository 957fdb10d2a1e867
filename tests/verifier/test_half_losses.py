"""Where half precision loses information, and what is kept from it."""

import numpy as np
import pytest

from opblame import InputError
from tests.models import normal, parse
from tests.verifier.checks import blamed, verify

SQUARES = "g (float[4] x) => (float[4] y) { square = Mul(x, x) root = Sqrt(square) y = Neg(root) }"


def test_each_op_has_its_headroom_and_a_small_one_is_a_warning():
    report = verify(parse(SQUARES), {"x": np.float32([200, 1, 2, 3])}, precision="fp16")
    assert (report.verdict, blamed(report, "warning")) == ("pass", [["square"]])
    rooms = {row.node: row.headroom for row in report.ops if row.target == "onnx"}
    assert (rooms["square"], rooms["root"]) == (1.64, 328)


@pytest.mark.parametrize("keep", [["square", "root"], ["Mul", "Sqrt"]])
def test_nodes_and_ops_are_kept_in_float32(keep):
    inputs = {"x": np.float32([300, 1, 2, 3])}
    assert verify(parse(SQUARES), inputs, precision="fp16").verdict == "fail"
    report = verify(parse(SQUARES), inputs, precision="fp16", keep_fp32=keep)
    assert (report.verdict, report.caution) == ("pass", "")
    assert "2 of the nodes stay in float32, since you asked for it: Mul, Sqrt." in report.notes


def test_a_pass_with_no_op_in_half_precision_says_so_first():
    report = verify(parse(SQUARES), {"x": normal(4)}, precision="fp16", keep_fp32=["Mul", "Sqrt", "Neg"])
    assert str(report).splitlines()[1].startswith("No op ran in fp16")


@pytest.mark.parametrize(
    ("options", "words"), [({"precision": "fp16"}, "no node and no op"), ({}, "is for --precision")]
)
def test_what_can_not_be_kept_is_refused(options, words):
    with pytest.raises(InputError, match=words):
        verify(parse(SQUARES), keep_fp32="Softmax", **options)


def test_a_module_keeps_what_it_casts_up_and_no_more():
    torch = pytest.importorskip("torch")

    class Norm(torch.nn.Module):
        def forward(self, x):
            wide = x.to(torch.float32)
            return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True))).to(x.dtype)

    model = torch.nn.Sequential(Norm(), torch.nn.Linear(8, 8), torch.nn.Tanh(), Norm()).eval()
    report = verify(model, torch.from_numpy(normal(2, 8) * 400), precision="fp16")
    assert report.verdict == "pass"
    assert {row.op for row in report.ops if row.headroom} == {"aten.linear.default", "aten.tanh.default"}


def test_the_op_whose_result_is_rounded_is_blamed_and_not_its_reader():
    model = parse("g (float[64] x) => (float[64] y) { angle = Mul(x, k) y = Cos(angle) }", k=np.float32(1.37))
    report = verify(model, {"x": np.arange(64, dtype=np.float32) * 128}, precision="fp16")
    assert blamed(report) == [["angle"]]


def ranking(order="Identity"):
    text = f"""g (float[1,64] x, float[1,64] tags) => (float[1,8] best, float[1,8] picked) {{
        s = Sigmoid(x) best, at = TopK(s, eight) t = {order}(tags) picked = GatherElements <axis = 1> (t, at) }}"""
    return parse(text, eight=np.array([8]))


def test_rows_that_only_swap_places_are_no_error():
    inputs = {"x": np.float32(1 + np.arange(64)[None] * 1e-4), "tags": np.float32(np.arange(64)[None])}
    assert not blamed(verify(ranking(), inputs, precision="fp16"))
    assert ["t"] in blamed(verify(ranking(), inputs, converted=ranking("Neg"), precision="fp16"))
