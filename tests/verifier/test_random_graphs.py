"""On random graphs, every planted fault is named and no other node is."""

import numpy as np
import onnx
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from benchmarks.planting import scramble_names
from tests.models import normal, parse
from tests.verifier.checks import blamed, verify

# Each op as it should be, and as a converter might get it wrong. Every one keeps its results near 1 and varied.
OPS = [
    ("Softmax<axis = 1>({a})", "Softmax<axis = 0>({a})"),
    ("Tanh({a})", "Erf({a})"),
    ("Sin({a})", "Cos({a})"),
    ("Elu<alpha = 0.5>({n})", "Elu<alpha = 0.51>({n})"),
    ("MatMul({a}, w{at})", "MatMul({a}, off{at})"),
    ("Mul({a}, gain)", "Mul({a}, gain_off)"),
    ("Sub({a}, {n})", "Sub({n}, {a})"),
    ("Add({a}, {n})", "Sub({a}, {n})"),
    ("LayerNormalization({a}, scale)", "LayerNormalization<epsilon = 0.01>({a}, scale)"),
]
STEPS = st.lists(st.tuples(st.sampled_from(OPS), st.integers(0, 2), st.booleans()), min_size=2, max_size=12)
QUICK = settings(
    derandomize=True, database=None, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)


def build(steps, wrong):
    weights = {"gain": np.float32(1.5), "gain_off": np.float32(1.501), "scale": normal(6)}
    names, lines = ["x"], []
    for at, (forms, back, _) in enumerate(steps):
        weights[f"w{at}"] = normal(6, 6, seed=at) / 2
        weights[f"off{at}"] = weights[f"w{at}"] * np.float32([1, 1, 1.02, 1, 1, 1])
        weights[f"noise{at}"] = normal(5, 6, seed=100 + at)
        lines.append(f"mixed{at} = Add({names[max(-len(names), -1 - back)]}, noise{at})")
        lines.append(f"op{at} = " + forms[at in wrong].format(a=names[-1], n=f"mixed{at}", at=at))
        names.append(f"op{at}")
    return parse(
        f"g (float[5,6] x) => (float[5,6] y) {{ {' '.join(lines)} y = Sum({', '.join(names[1:])}) }}", **weights
    )


@settings(QUICK, max_examples=14)
@given(STEPS, st.booleans())
def test_planted_faults_and_no_others_are_named(tmp_path_factory, steps, renamed):
    wrong = [at for at, step in enumerate(steps) if step[2]][:3]
    converted = build(steps, wrong)
    if renamed:
        scramble_names(converted)
    onnx.save(converted, path := tmp_path_factory.mktemp("pair") / "converted.onnx")
    report = verify(build(steps, []), {"x": normal(5, 6)}, converted=path)
    assert {node for nodes in blamed(report) for node in nodes} == {f"op{at}" for at in wrong}
    assert report.verdict == ("fail" if wrong else "pass")


@settings(QUICK, max_examples=6)
@given(STEPS, st.sampled_from(["openvino", "tensorrt-network"]), st.sampled_from(["fp32", "fp16"]))
def test_healthy_graphs_pass(steps, target, precision):
    report = verify(build(steps, []), {"x": normal(5, 6)}, target, precision=precision)
    assert (report.verdict, report.findings) == ("pass", [])
