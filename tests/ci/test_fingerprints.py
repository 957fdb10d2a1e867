"""A fingerprint follows a fault from run to run, and no other fault shares it."""

import subprocess
import sys

import pytest

from opblame.verifier.pipeline import verify_files
from opblame.verifier.schema.fingerprints import compare
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.report import Report, Sample, TargetResult
from tests.ci.reports import finding, layers, report, row
from tests.models import normal, parse, save


def fingerprint(*findings, **keys):
    return report(*findings, **keys).findings[-1].fingerprint


def test_survives_retraining_and_export_in_a_real_run(tmp_path):
    def run(first_node, classes, seed, axes):
        def build(name, first, second):
            text = f"""g (float[n, 8] x) => (float[n, {classes}] y) {{
                [node_{first_node}] a = MatMul(x, v)
                [node_{first_node + 1}] b = Softmax<axis = {first}>(a)
                [node_{first_node + 2}] c = MatMul(b, w)
                [node_{first_node + 3}] y = Softmax<axis = {second}>(c)
            }}"""
            return save(tmp_path, name, parse(text, v=normal(8, 8, seed=seed), w=normal(8, classes, seed=seed)))

        options = Options(targets=["onnxruntime"], seed=seed)
        inputs = [{"x": normal(3 + seed, 8, seed=seed)}]
        return verify_files(build(f"{seed}.onnx", 1, 1), options, inputs=inputs, converted=build("c.onnx", *axes))

    before, after = run(0, 4, 0, axes=(1, 0)), run(2, 6, 1, axes=(0, 0))
    comparison = compare(after, before)
    assert [each.nodes for each in before.findings] == [["node_3"]]
    assert [each.nodes for each in comparison.known] == [["node_5"]]
    assert [each.nodes for each in comparison.new] == [["node_3"]]


def test_the_recipe_is_fixed_because_users_store_its_results():
    assert fingerprint(finding("Softmax_2")) == "e15393fe18c8"


def test_ignores_names_sizes_fractions_messages_and_plumbing():
    def graph(number, size, alpha, plumbing):
        signature = f"(float32[{size},8], float32[8]) alpha={alpha} mode=fast sizes=[{size}, 1]"
        feeders = ["Identity_0", "Constant_0"] if plumbing else [f"Relu_{number}"]
        extra = [row("Identity_0", f"Relu_{number}"), row("Constant_0")] if plumbing else []
        return [row(f"Relu_{number}"), *extra, row(f"Scale_{number}", *feeders, signature=signature)]

    assert fingerprint(finding("Scale_1"), ops=graph(1, 2, 0.5, False)) == fingerprint(
        finding("Scale_9", kind="nan", message="Other", sample="b.npz"), ops=graph(9, 64, 0.25, True), name="v2.onnx"
    )


def test_ignores_other_findings_and_the_order_of_parallel_branches():
    assert fingerprint(finding("Softmax_2")) == fingerprint(finding("Softmax_1"), finding("Softmax_2"))
    query, key, rest = row("MatMul_q"), row("MatMul_k"), [row("Sub_1", "MatMul_q", "MatMul_k")]
    assert fingerprint(finding("MatMul_q"), ops=[query, key, *rest]) == fingerprint(
        finding("MatMul_q"), ops=[key, query, *rest]
    )


def test_tells_faults_apart():
    def last(signature):
        return [*layers()[:3], row("Softmax_2", "MatMul_2", signature=signature)]

    prints = [
        fingerprint(finding("Softmax_2")),
        fingerprint(finding("Softmax_1")),
        fingerprint(finding("MatMul_2")),
        fingerprint(finding("MatMul_2", "Softmax_2")),
        fingerprint(finding()),
        fingerprint(finding("Softmax_2", target="openvino")),
        fingerprint(finding("Softmax_2", stage="convert")),
        fingerprint(finding("Softmax_2", kind="crash")),
        fingerprint(finding("Softmax_2"), precision="fp16"),
        fingerprint(finding("Softmax_2"), finding("Softmax_2")),
        *(
            fingerprint(finding("Softmax_2"), ops=last(signature))
            for signature in ("(int64[2,8])", "(float32[2,8,1])", "(float32[2,8]) axis=0", "(float32[2,8]) axis=-1")
        ),
    ]
    assert len(set(prints)) == len(prints)


def test_an_older_report_gains_fingerprints_and_a_newer_keeps_its_own():
    document = report(finding("Softmax_2")).model_dump()
    expected = document["findings"][0].pop("fingerprint")
    assert Report.model_validate(document).findings[0].fingerprint == expected
    assert fingerprint(finding("Softmax_2", fingerprint="abc")) == "abc"


def test_compare():
    before = report(finding("Softmax_1"), finding("MatMul_1"), finding("MatMul_2", severity="warning"))
    after = report(finding("Softmax_1", severity="warning"), finding("Softmax_2"), finding("MatMul_2"))
    comparison = compare(after, before)
    assert [each.nodes for each in comparison.new] == [["Softmax_2"], ["MatMul_2"]]
    assert [each.nodes for each in comparison.known] == [["Softmax_1"]]
    assert [each.nodes for each in comparison.fixed] == [["MatMul_1"]]


@pytest.mark.parametrize(
    "keys",
    [{"not_checked": ["no GPU"]}, {"precision": "fp16"}, {"targets": [TargetResult(name="openvino", verdict="pass")]}],
)
def test_what_was_not_checked_again_is_not_fixed(keys):
    comparison = compare(report(**keys), report(finding("Softmax_1")))
    assert (len(comparison.fixed), len(comparison.not_checked)) == (0, 1)


def test_a_probe_is_known_by_its_op_and_fixed_only_by_another_probe():
    samples = [Sample(name="probe: zeros", origin="probe", tensors={})]
    one, both = (
        report(finding(*nodes, severity="warning", sample="probe: zeros"), samples=samples)
        for nodes in (["Softmax_1"], ["Softmax_1", "Softmax_2"])
    )
    assert compare(both, one).known == both.findings
    assert compare(report(), one).not_checked == compare(report(samples=samples), one).fixed == one.findings


def test_imports_nothing_heavy():
    code = "import sys, opblame.verifier.schema.fingerprints; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "onnx", "pydantic"} & set(modules)
