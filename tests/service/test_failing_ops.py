"""The running totals say what the reports say."""

from datetime import timedelta
from itertools import product
from random import Random

from opblame.store.access import ADMIN
from opblame.store.runs.tables import Run
from opblame.store.stats import queries as stats_queries
from opblame.store.stats.queries import Trait, Version, Where
from opblame.store.stats.steps import SHAPES, TYPES
from opblame.store.tables import now
from opblame.verifier.schema.report import OpResult
from tests.service.in_process import report_of


def finish(service, report, days_ago=0, **fields):
    run = service.start(**fields)
    with service.store.database.write() as session:
        row = session.get_one(Run, run["id"])
        if days_ago:
            row.created_at = row.as_of = now() - timedelta(days=days_ago)
    return service.finish(run, report)


def with_rows(report, *rows):
    for number, (op, status, signature) in enumerate(rows):
        report.ops.append(OpResult(target="onnxruntime", node=str(number), op=op, status=status, signature=signature))
    return report


def ask(service, question):
    with service.store.database.read() as session:
        return question(session, ADMIN, Where(op="Pad", target="onnxruntime", precision="fp32"))


def test_every_filter_gives_what_counting_the_reports_gives(service):
    random, history, ops = Random(0), [], ["Pad", "Resize", "Trilu"]
    for _ in range(40):
        blamed = random.choices(ops, k=random.randrange(4))
        others = [(op, random.choice(["agrees", "downstream", "not_checked"]), "") for op in ops]
        report = with_rows(report_of(*((f"bad{n}", op) for n, op in enumerate(blamed))), *others)
        for finding in report.findings:
            finding.stage = random.choice(["convert", "execute"])
        run = {"project": random.choice("pq"), "branch": random.choice(["main", "side", ""])}
        run |= {"name": f"{random.randrange(5)}.onnx", "days_ago": random.randrange(12)}
        finish(service, report, **run)
        history.append((run, report))

    for project, branch, stage, days in product([None, "p"], [None, "side"], [None, "convert"], [None, 7]):
        where = {"project": project, "branch": branch, "stage": stage, "days": days}
        where = {name: value for name, value in where.items() if value}
        runs = [
            (run, report)
            for run, report in history
            if project in (None, run["project"]) and branch in (None, run["branch"]) and run["days_ago"] < (days or 99)
        ]
        expected = {}
        for op in ops:
            hits = [(run, [f for f in r.findings if f.ops == [op] and stage in (None, f.stage)]) for run, r in runs]
            failed = [run for run, findings in hits if findings]
            checked = [run for run, r in runs if any(row.op == op and row.status != "not_checked" for row in r.ops)]
            if failed:
                expected[op] = {
                    "models": len({(run["project"], run["name"]) for run in failed}),
                    "models_checked": len({(run["project"], run["name"]) for run in checked}),
                    "runs": len(failed),
                    "findings": sum(len(findings) for _, findings in hits),
                    "trend": [sum(run["days_ago"] == day for run in failed) for day in reversed(range(days or 30))],
                }
                assert len(service.api.get("/findings", params=where | {"op": op}).json()) == expected[op]["findings"]
        listed = service.api.get("/ops", params=where).raise_for_status().json()
        assert {row["op"]: {key: row[key] for key in expected[row["op"]]} for row in listed} == expected, where
        order = [(row["failing_now"], row["models"]) for row in listed]
        assert order == sorted(order, reverse=True)


def test_first_and_last_seen_follow_the_runs_whichever_ends_first(service):
    _, last, first = (service.get(finish(service, report_of(("a", "Pad")), days_ago)) for days_ago in (5, 2, 20))
    [op] = service.api.get("/ops", params={"days": 7}).json()
    assert (op["first_seen"], op["last_seen"]) == (first["created_at"], last["created_at"])


def test_a_reused_report_counts_for_its_own_run(service):
    service.announce()
    service.finish(service.start(), report_of(("a", "Pad")))
    assert service.start(branch="side")["reused_from"]
    assert [service.api.get("/ops", params=where).json()[0]["runs"] for where in ({}, {"branch": "side"})] == [2, 1]


def test_traits_set_what_fails_beside_what_passes(service):
    rows = [
        ("Pad", "guilty", "(float16[2,3], const int64[4]) mode=reflect pads=[0, 1]"),
        ("Pad", "agrees", "(float16[8], const int64[2]) pads=[0, 1]"),
        ("Pad", "downstream", "(float32[8], const int64[2]) pads=[0, 1]"),
        ("Pad", "not_checked", "(bool[8]) mode=reflect"),
    ]
    finish(service, with_rows(report_of(), *rows))
    assert ask(service, stats_queries.traits) == {
        TYPES: [Trait("float16, int64", 1, 1), Trait("float32, int64", 0, 1)],
        SHAPES: [Trait("[2,3] [4]", 1, 0), Trait("[8] [2]", 0, 2)],
        "mode": [Trait("reflect", 1, 0), Trait("not set", 0, 2)],
        "pads": [Trait("[0, 1]", 1, 2)],
    }


def test_a_pytorch_ops_arguments_are_traits(service):
    report = with_rows(report_of(), ("Pad", "guilty", "(float32[8])"), ("Pad", "agrees", "(float32[8])"))
    report.ops[-2].arguments, report.ops[-1].arguments = "pad=[0, 1] mode=reflect", "pad=[0, 1] mode=constant"
    finish(service, report)
    assert ask(service, stats_queries.traits)["mode"] == [Trait("reflect", 1, 0), Trait("constant", 0, 1)]


def test_a_version_is_blamed_only_for_a_model_that_changed_with_it(service):
    results = {
        "steady": [("1.9", "agrees"), ("1.10", "guilty"), ("1.11", "agrees")],
        "edited": [("1.9", "agrees"), ("1.10", "agrees"), ("1.10", "guilty")],
        "newcomer": [("1.10", "guilty")],
    }
    for name, runs in results.items():
        for version, status in runs:
            report = with_rows(report_of(), ("Pad", status, ""))
            report.environment = {"onnxruntime": version, "openvino": "2026"}
            finish(service, report, name=f"{name}.onnx")
    assert ask(service, stats_queries.versions) == [
        Version("onnxruntime 1.9", passed=2),
        Version("onnxruntime 1.10", failed=3, broke=1),
        Version("onnxruntime 1.11", passed=1, mended=1),
    ]


def test_a_version_in_another_toolchain_is_seen_to_mend_it(service):
    for target, version, status in [("onnxruntime", "1.9", "guilty"), ("onnxruntime@new", "1.10", "agrees")]:
        report = report_of()
        report.targets[0].name, report.targets[0].version = target, version
        report.ops = [OpResult(target=target, node="pad", op="Pad", status=status)]
        finish(service, report)
    assert ask(service, stats_queries.versions)[1] == Version("onnxruntime 1.10", passed=1, mended=1)
