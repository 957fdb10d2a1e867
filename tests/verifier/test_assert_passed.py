"""A report in a user's own tests."""

import re

import pytest

import opblame
from opblame.cli import main
from tests import models
from tests.models import normal, parse
from tests.verifier.checks import verify


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.planted(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def report(model):
    return verify(model, target="planted")


def test_its_text_is_the_terminals(model, report, capsys):
    main(["verify", str(model), "--target=planted"])
    printed, text = (re.sub(r"\(\S+ s\)", "", each) for each in (capsys.readouterr().out, f"{report}\n"))
    assert printed.startswith(text)
    assert "opblame fix " in printed.removeprefix(text)
    assert str(opblame.Report.model_validate_json(report.model_dump_json())) == str(report)


def test_an_error_raises_with_that_text(report):
    with pytest.raises(AssertionError) as failure:
        report.assert_passed()
    assert str(failure.value) == str(report)
    assert "Softsign at squash" in str(report)


def test_waivers_come_as_mappings_or_from_the_commands_file(report, tmp_path):
    before = report.model_dump()
    report.assert_passed([{"fingerprint": report.findings[0].fingerprint, "reason": "known"}])
    report.assert_passed(waivers={"ops": "Softsign", "reason": "known"})
    (config := tmp_path / "opblame.toml").write_text('[[waivers]]\nnodes = "squash"\nmodel = "ours"\nreason = "known"')
    report.assert_passed(config, name="ours")
    with pytest.raises(AssertionError):
        report.assert_passed(config)
    assert report.model_dump() == before


@pytest.mark.parametrize(
    ("waiver", "error", "words"),
    [
        ({"ops": "Softsign", "reason": "known", "expires": "2001-01-01"}, AssertionError, "expired on 2001-01-01"),
        ({"ops": "Tanh", "reason": "known"}, AssertionError, "matched no finding"),
        ({"op": "Softsign", "reason": "known"}, opblame.InputError, "Did you mean `ops`"),
        ("b58babf5ff71", opblame.InputError, "A waiver is a mapping"),
    ],
)
def test_a_waiver_that_does_not_hold_is_named(report, waiver, error, words):
    with pytest.raises(error, match=words):
        report.assert_passed([waiver])


def test_what_a_waived_error_leaves_unchecked_raises():
    report = verify(parse("g (float[4] x) => (float[4] y) { nan = Tanh(x) y = Sin(nan) }"), normal(4), "planted")
    with pytest.raises(AssertionError, match=r"^INCOMPLETE(?s:.*)not checked"):
        report.assert_passed({"nodes": "nan", "reason": "known"})
