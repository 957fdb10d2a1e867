from collections import defaultdict

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from opblame.converters.backend import RefusedError
from opblame.converters.tensorrt import engine, network
from tests.gpu import require_gpu
from tests.tensorrt.node_suite import FORMS, cases, judge
from tests.upstream.tensorrt_node_suite import ROUNDING, ROUNDING_ONLY, TENSORRT_FAULTS, listed

# Keeps a test from passing because next to nothing builds.
FEWEST_MATCHED = {"published": 950, "constant": 700}


def each_case(faults):
    return [
        pytest.param(fault, form, name, id=f"{form}-{name}")
        for fault in faults
        for form in FORMS
        for name in getattr(fault, form)
    ]


def find(form, name):
    return next(case for case in cases(form) if case.name == name)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_case_that_builds_is_evaluated_and_matches_or_is_listed(form, tmp_path):
    outcomes = defaultdict(dict)
    for case in cases(form):
        outcome, detail = judge(case, tmp_path)
        outcomes[outcome][case.name] = detail

    built = sum(len(outcomes[outcome]) for outcome in ("not evaluated", "mismatched", "matched"))
    assert len(outcomes["not evaluated"]) <= 0.02 * built
    assert {name: why for name, why in outcomes["not evaluated"].items() if "plugin" not in why} == {}
    assert {name: why for name, why in outcomes["mismatched"].items() if name not in listed(form)} == {}
    assert listed(form) - outcomes["mismatched"].keys() == set(), "these are listed, but no longer mismatch"
    assert len(outcomes["matched"]) >= FEWEST_MATCHED[form]


@pytest.mark.parametrize(("fault", "form", "name"), each_case(TENSORRT_FAULTS))
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_listed_fault_explains_the_outputs(fault, form, name, tmp_path):
    case = find(form, name)
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    if fault.body:
        del model.graph.node[:]
        model.graph.node.extend(onnx.parser.parse_graph(f"g () => () {{ {fault.body} }}").node)
    for attribute, value in fault.attributes.items():
        (node,) = model.graph.node
        kept = [other for other in node.attribute if other.name != attribute]
        del node.attribute[:]
        node.attribute.extend(kept if value is None else [*kept, onnx.helper.make_attribute(attribute, value)])

    as_if = dict(zip(case.expected, ReferenceEvaluator(model).run(None, case.feeds), strict=True))

    assert case.difference(case.run(network, tmp_path, compile=False).outputs, as_if) is None


@pytest.mark.parametrize(("fault", "form", "name"), each_case(ROUNDING_ONLY))
def test_a_case_listed_for_rounding_is_off_by_no_more(fault, form, name, tmp_path):
    case = find(form, name)
    (got,), (want,) = case.run(network, tmp_path, compile=False).outputs.values(), case.expected.values()
    scale = float(np.abs(next(iter(case.feeds.values()))).max())

    np.testing.assert_allclose(got, want, rtol=case.rtol, atol=ROUNDING * float(ml_dtypes.finfo(got.dtype).eps) * scale)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_engines_agree_with_the_evaluator(form, tmp_path):
    require_gpu()
    rounding = {name for fault in ROUNDING_ONLY for name in getattr(fault, form)}
    differences, compared = {}, 0
    for case in cases(form):
        try:
            evaluated = case.run(network, tmp_path, compile=False)
            executed = case.run(engine, tmp_path)
        except RefusedError as error:
            if "parser refuses" not in str(error) and "builder refuses" not in str(error):
                differences[case.name] = str(error)
            continue
        compared += 1
        expected = {name: evaluated.outputs.get(name, value) for name, value in case.expected.items()}
        if case.name not in rounding and (difference := case.difference(executed.outputs, expected)):
            differences[case.name] = difference

    assert differences == {}
    assert compared >= FEWEST_MATCHED[form]
