"""The search for blame, and the verdict that follows from it, on a made-up subject."""

import random

import numpy as np
import pytest

from opblame.converters.process.runtime import Run
from opblame.verifier.numerics.compare import Tolerance
from tests.core.made_up import EFFECTS, EXCUSES, OCCASIONS, Fault, MadeUp, chain, graph_of, report_on, waiving
from tests.verifier.checks import blamed, statuses

FORK = {"a": "x", "b": "a", "left": "b", "c": "x", "d": "c", "right": "d"}


def reasons(report):
    return [gap.reason for gap in report.targets[0].gaps]


def test_a_healthy_subject_passes_in_one_build_for_each_unit(tmp_path):
    subject = MadeUp(tmp_path, chain(5))
    report = report_on(subject)
    assert (report.verdict, set(statuses(report, "made-up").values()), subject.builds) == ("pass", {"agrees"}, 6)


@pytest.mark.parametrize(
    ("effect", "kind"), [("wrong", "values"), ("misshapen", "shape"), ("refused", "unsupported"), ("crashes", "crash")]
)
@pytest.mark.parametrize(
    ("when", "nodes"), [("always", ["n3"]), ("fused", ["n2", "n3"]), ("dynamic", ["n3"]), ("untouched", [])]
)
def test_a_fault_is_named_and_no_victim(effect, kind, when, nodes, tmp_path):
    report = report_on(MadeUp(tmp_path, chain(7), [Fault("n3", effect, when)]))
    assert [(finding.severity, finding.nodes, finding.kind) for finding in report.findings] == [("error", nodes, kind)]


def test_faults_of_every_occasion_are_found_in_one_run(tmp_path):
    faults = [Fault("n1"), Fault("n4", when="fused"), Fault("n6", when="dynamic"), Fault("n8")]
    report = report_on(MadeUp(tmp_path, chain(10), faults))
    assert sorted(blamed(report)) == [["n1"], ["n3", "n4"], ["n6"], ["n8"]]
    assert waiving(report, report.findings) == "accepted"


def test_an_error_explains_only_the_outputs_behind_it(tmp_path):
    faults = [Fault("a"), Fault("d", when="untouched")]
    assert blamed(report_on(MadeUp(tmp_path, graph_of(FORK, ["left", "right"]), faults))) == [["a"], []]


def test_a_warning_explains_no_more_than_its_own_difference(tmp_path):
    assert report_on(MadeUp(tmp_path, chain(4), excuses={"n1": "disputed"})).verdict == "pass"
    report = report_on(MadeUp(tmp_path, chain(4), [Fault("n2", when="untouched")], {"n1": "disputed"}))
    assert (blamed(report), blamed(report, "warning")) == ([[]], [["n1"]])


def test_an_output_stays_open_where_the_errors_do_not_account_for_it(tmp_path):
    report = report_on(MadeUp(tmp_path, chain(5), [Fault("n1", when="fused"), Fault("n3", when="untouched")]))
    assert (blamed(report), reasons(report)) == ([["n0", "n1"]], ["hidden_by_error"])
    assert report.targets[0].gaps[0].outputs == ["n4"]
    assert waiving(report, report.findings) == "incomplete"


@pytest.mark.parametrize(("effect", "result"), [("refused", "accepted"), ("crashes", "incomplete")])
def test_only_an_op_that_the_target_lacks_can_be_waived_with_no_output_of_the_whole(effect, result, tmp_path):
    report = report_on(MadeUp(tmp_path, chain(5), [Fault("n2", effect)]))
    assert waiving(report, report.findings) == result


def test_an_excuse_covers_its_elements_and_no_others(tmp_path):
    assert report_on(MadeUp(tmp_path, chain(3), excuses={"n1": "contested"})).verdict == "pass"
    assert blamed(report_on(MadeUp(tmp_path, chain(3), [Fault("n1")], {"n1": "contested"}))) == [["n1"]]


def test_a_search_that_runs_out_of_time_is_left_open(tmp_path):
    report = report_on(MadeUp(tmp_path, chain(6), [Fault("n2", when="fused")]), seconds=0)
    assert set(reasons(report)) == {"out_of_time"}
    assert waiving(report, report.findings) == "incomplete"


def test_an_empty_sample_settles_nothing_and_another_makes_up_for_it(tmp_path):
    graph = chain(2)
    empty = MadeUp(tmp_path, graph, [Fault("n0")], x=np.arange(0))
    assert (report_on(empty).verdict, reasons(report_on(empty))) == ("incomplete", ["empty"])
    assert report_on(MadeUp(tmp_path, graph, x=np.arange(0)), MadeUp(tmp_path, graph)).verdict == "pass"


def test_a_probe_settles_nothing_and_only_warns(tmp_path):
    graph = chain(2)
    probe = MadeUp(tmp_path, graph, [Fault("n0")])
    probe.probe = True
    assert report_on(probe).verdict == "incomplete"
    report = report_on(MadeUp(tmp_path, graph), probe)
    assert (report.verdict, [finding.caveat for finding in report.findings]) == ("pass", ["probe"])


def test_a_fault_of_an_earlier_sample_is_reported_once_and_hides_no_later_one(tmp_path):
    graph, first = chain(6), Fault("n1", when="fused")
    report = report_on(MadeUp(tmp_path, graph, [first]), MadeUp(tmp_path, graph, [first, Fault("n4", when="dynamic")]))
    assert blamed(report) == [["n0", "n1"], ["n4"]]


def test_a_unit_that_a_subject_forgets_is_not_said_to_agree(tmp_path):
    subject = MadeUp(tmp_path, chain(3))
    subject.units = lambda: MadeUp.units(subject)[1:]
    report = report_on(subject)
    assert (report.verdict, statuses(report, "made-up")["n0"]) == ("incomplete", "not_checked")


def test_an_output_that_the_target_does_not_give_is_open(tmp_path):
    subject = MadeUp(tmp_path, chain(3))
    subject.whole = lambda: Run({})
    assert (report_on(subject).verdict, reasons(report_on(subject))) == ("incomplete", ["not_evaluated"])


def test_the_users_tolerance_does_not_apply_to_integers(tmp_path):
    subject = MadeUp(tmp_path, chain(3), [Fault("n1")])
    subject.tolerance = Tolerance(absolute=2000)
    assert report_on(subject).verdict == "fail"


def a_case(seed):
    """A tree of nodes, two faults on different ones, and up to two excuses anywhere."""
    rng = random.Random(seed)
    names = [f"n{at}" for at in range(rng.randint(4, 9))]
    reads = {
        name: rng.choice(["x", *names[max(0, at - 2) : at], *names[at - 1 : at] * 4]) for at, name in enumerate(names)
    }
    graph = graph_of(reads, [name for name in names if name not in reads.values()])
    faults = [Fault(node, rng.choice(["wrong", *EFFECTS]), rng.choice(OCCASIONS)) for node in rng.sample(names, 2)]
    return graph, *faults, {rng.choice(names): rng.choice(EXCUSES) for _ in range(rng.randint(0, 2))}


def can_show(graph, fault, other, excuses):
    """Whether the fault changes anything that has a right answer, and is another fault than the waived one."""
    node = graph.producer[fault.node]
    feeder = graph.producer.get(node.operand(0))
    if fault.when == "fused" and not feeder:
        return False
    random_nodes = [graph.producer[name] for name, excuse in excuses.items() if excuse == "random"]
    if fault.effect in ("wrong", "misshapen"):
        involved = [node, feeder] if fault.when == "fused" else [node]
        if (fault.when != "always" or fault.effect == "wrong") and any(each in random_nodes for each in involved):
            return False
        if fault.when != "always" and graph.tainted([node]).intersection(graph.outputs) <= graph.tainted(random_nodes):
            readers = graph.consumers[feeder.name] if fault.when == "fused" else []
            if fault.when == "untouched" or any(each.name in excuses for each in (*involved, *readers)):
                return False
    if other is None:
        return True
    # A model that a target lacks an op of has no untouched form, and nothing fuses with that op.
    waived = {other.node, *([graph.producer[other.node].operand(0)] if other.when == "fused" else [])}
    touches = not waived.isdisjoint({fault.node, feeder.name if fault.when == "fused" else ""})
    if other.effect == "refused":
        return fault.when != "untouched" and not (touches and fault.when != "always")
    return True


@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in range(0, 500, 100)], ids=str)
def test_no_fault_passes_under_any_excuse_or_any_waiver_of_another(seeds, tmp_path):
    tried = 0
    for seed in seeds:
        graph, waived, fault, excuses = a_case(seed)
        assert report_on(MadeUp(tmp_path, graph, [], excuses)).verdict != "fail", seed
        if can_show(graph, fault, None, excuses):
            assert report_on(MadeUp(tmp_path, graph, [fault], excuses)).verdict != "pass", seed
        if can_show(graph, fault, waived, excuses):
            tried += 1
            before = report_on(MadeUp(tmp_path, graph, [waived], excuses))
            after = report_on(MadeUp(tmp_path, graph, [waived, fault], excuses))
            errors = [finding for finding in before.findings if finding.severity == "error"]
            assert waiving(after, errors) in ("fail", "incomplete"), seed
    assert tried > len(seeds) / 2
