"""Loops whose results say little: random ones, chaotic ones, and those that go wrong only late."""

import numpy as np
import pytest

from tests.models import normal, parse
from tests.verifier.checks import verify

X = {"x": normal(16)}
SAMPLER = "e = RandomNormalLike <scale = 0.01> (s) [pick] k = Gather(table, i) u = Add(s, k) next = Add(u, e)"
CHAOS = "m = MatMul(s, w) next = Tanh(m)"
TABLE = normal(300, 16, seed=2)


def loop(body, trips, before="Identity", after="", table=TABLE):
    result = "z" if after else "y"
    text = f"""g (float[16] x) => (float[16] y) {{ first = {before}(x)
        [loop] {result} = Loop(trips, "", first) <body = trip (int64 i, bool on, float[16] s) =>
            (bool go, float[16] next) {{ go = Identity(on) {body} }}> {after} }}"""
    return parse(text, trips=np.array(trips), w=normal(16, 16, seed=1), table=table)


def with_row_changed(row):
    return TABLE * np.where(np.arange(len(TABLE)) == row, np.float32(1.1), np.float32(1))[:, None]


def errors(report):
    return [finding.paths for finding in report.findings if finding.severity == "error"]


def gaps(report):
    return {gap.reason for target in report.targets for gap in target.gaps}


def test_a_random_loop_passes_against_its_copy():
    assert verify(loop(SAMPLER, 20), X, converted=loop(SAMPLER, 20)).verdict == "pass"


@pytest.mark.parametrize("change", [{"trips": 1}, {"trips": 20, "after": "y = Neg(z)"}])
def test_a_change_around_a_random_loop_is_no_pass(change):
    report = verify(loop(SAMPLER, 20), X, converted=loop(SAMPLER, **change))
    assert report.verdict != "pass"
    assert gaps(report) == {"beside_random"}


@pytest.mark.parametrize("body", [SAMPLER, "[pick] k = Gather(table, i) next = Add(s, k)"], ids=["random", "plain"])
def test_a_fault_of_one_late_trip_is_named(body):
    report = verify(loop(body, 50), X, converted=loop(body, 50, table=with_row_changed(40)))
    assert errors(report) == [["loop/pick"]]


def test_a_random_loop_too_long_to_follow_is_no_pass():
    report = verify(loop(SAMPLER, 300), X, converted=loop(SAMPLER, 300, table=with_row_changed(290)))
    assert report.verdict == "incomplete"


def test_rounding_that_swamps_a_loop_excuses_nothing():
    report = verify(loop(CHAOS, 200), X, converted=loop(CHAOS, 199))
    assert (report.verdict, gaps(report)) == ("incomplete", {"chaotic"})
