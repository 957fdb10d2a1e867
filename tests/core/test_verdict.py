"""Obligations, the references' votes, and the verdict."""

import pytest

from opblame.verifier.judging.references import Standing, standing_of
from opblame.verifier.numerics.compare import Difference
from opblame.verifier.results.findings import Finding
from opblame.verifier.results.obligations import Obligations, Output, Proof
from opblame.verifier.results.verdict import verdict
from opblame.verifier.schema.reasons import Caveat, Gap, Reason

AGREES, DIFFERS = Proof(Difference(0)), Proof(Difference(9))
EMPTY, RANDOM, UNJUDGED = (Proof(gap=Gap(reason)) for reason in (Reason.EMPTY, Reason.RANDOM, Reason.NO_REFERENCE))
ERROR = Finding("execute", "values", (), "wrong")
WARNING = Finding("execute", "values", (), "odd", caveat=Caveat.DISPUTED)


@pytest.mark.parametrize(
    ("first", "second", "findings", "due"),
    [
        ([AGREES], [AGREES], [], "pass"),
        ([AGREES], [AGREES], [WARNING], "pass"),
        ([AGREES], [AGREES], [WARNING, ERROR], "fail"),
        ([AGREES], [], [], "incomplete"),
        ([AGREES], [EMPTY], [], "incomplete"),
        ([AGREES], [EMPTY, AGREES, EMPTY], [], "pass"),
        ([AGREES], [RANDOM], [], "pass"),
        ([RANDOM], [RANDOM], [WARNING], "incomplete"),
        ([AGREES], [AGREES, UNJUDGED, RANDOM], [], "incomplete"),
        ([AGREES], [AGREES, DIFFERS], [WARNING], "incomplete"),
        ([AGREES], [Proof()], [], "incomplete"),
    ],
)
def test_a_pass_is_proved(first, second, findings, due):
    obligations = Obligations.of((), ["first", "second"])
    for name, proofs in (("first", first), ("second", second)):
        for proof in proofs:
            obligations.enter(Output(name), proof)
    assert verdict([obligations], findings) == due


def test_nothing_at_all_is_no_pass_and_neither_is_an_obstacle():
    assert verdict([], []) == "incomplete"
    obligations = Obligations(obstacles=[Gap(Reason.PRECISION, "fp16")])
    obligations.enter(Output("y"), AGREES)
    assert verdict([obligations], []) == "incomplete"


def test_every_reason_has_a_sentence():
    assert all(str(Gap(reason, "this")).strip() for reason in Reason)


ORT, SPEC, TIE_BREAK = "onnxruntime-plain", "onnx-reference", "openvino"


@pytest.mark.parametrize(
    ("backers", "critics", "own", "critics_agree", "due"),
    [
        ([ORT, SPEC], [], None, False, Standing.RIGHT),
        ([SPEC], [], True, False, Standing.RIGHT),
        ([ORT, SPEC], [TIE_BREAK], None, False, Standing.RIGHT),
        ([], [], True, False, Standing.UNJUDGED),
        ([], [], False, False, Standing.WRONG),
        ([], [ORT, SPEC], None, False, Standing.WRONG),
        ([], [SPEC], True, False, Standing.UNDECIDED),
        ([], [SPEC, TIE_BREAK], True, False, Standing.UNDECIDED),
        ([], [SPEC, TIE_BREAK], True, True, Standing.WRONG),
        ([ORT], [SPEC], None, False, Standing.ADMISSIBLE),
        ([SPEC], [], False, False, Standing.ADMISSIBLE),
        ([SPEC], [ORT, TIE_BREAK], None, True, Standing.UNDECIDED),
        ([TIE_BREAK], [ORT, SPEC], None, True, Standing.WRONG),
    ],
)
def test_the_references_vote(backers, critics, own, critics_agree, due):
    assert standing_of(backers, critics, own, critics_agree) == due
