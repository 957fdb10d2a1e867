"""Conversions of random ops: a faithful one passes, and one that draws otherwise does not."""

import numpy as np
import pytest
import torch

from opblame.verifier.blame.draws import other_distribution
from tests.models import normal, parse, save
from tests.verifier.checks import blamed, verify

NOISE = "r = RandomNormalLike<scale = 0.5>(x)"
X = {"x": normal(16, 16)}


def noisy(draw):
    return parse(f"g (float[16,16] x) => (float[16,16] y) <float half = {{0.5}}> {{ {draw} y = Add(x, r) }}")


@pytest.mark.parametrize(
    "draw",
    [NOISE, "r = RandomNormal<scale = 0.5, shape = [16, 16]>()", "n = RandomNormalLike(x) r = Mul(n, half)"],
)
def test_the_same_law_passes(draw, tmp_path):
    report = verify(noisy(NOISE), X, converted=save(tmp_path, "copy.onnx", noisy(draw)))
    assert (report.verdict, report.findings) == ("pass", [])


@pytest.mark.parametrize(
    "draw",
    [
        "r = Exp(x)",
        "r = RandomNormalLike<scale = 0.51>(x)",
        "r = RandomUniformLike(x)",
        "n = RandomNormalLike<scale = 0.5>(x) r = Abs(n)",
    ],
)
def test_another_law_is_blamed_on_the_draw(draw, tmp_path):
    assert blamed(verify(noisy(NOISE), X, converted=save(tmp_path, "copy.onnx", noisy(draw)))) == [["r"]]


def test_a_module_that_adds_noise_passes():
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x), x * torch.rand_like(x)

    assert verify(Noisy().eval(), (torch.randn(16, 16),)).verdict == "pass"


def test_rounding_is_no_other_distribution():
    kept = np.random.default_rng(0).random((2, 10_000)) < 0.9
    assert not other_distribution(kept[0] / np.float32(9), (kept[1] / 9).astype(np.float16))
    assert other_distribution(kept[0] / np.float32(9), kept[1] / np.float32(10))


def test_a_changed_seed_is_blamed():
    text = """g (float[4, 40] x) => (float[4, 40] y) {{
        p = RandomNormalLike<seed = 1.0>(x) q = RandomNormalLike<seed = {}>(x) y = Sub(p, q)
    }}"""
    source = parse(text.format("2.0"))
    assert blamed(verify(source, converted=parse(text.format("1.0")))) == [["q"]]
    assert verify(source, converted=source).verdict == "pass"
