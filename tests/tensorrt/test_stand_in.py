"""The GPU path, with a stand-in for the GPU. These tests show our own reasoning, and prove nothing about a card."""

import inspect
import json
from pathlib import Path

import numpy as np
import pytest
import tensorrt_rtx

from opblame.converters.process import launching
from opblame.converters.tensorrt import engine, plans
from opblame.verifier.execution import self_check, targets
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.pipeline import verify_files
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import Options
from tests.models import normal, parse, save
from tests.tensorrt import stand_in
from tests.verifier.checks import blamed

RANGE = {"min_shapes": "x:1x4", "opt_shapes": "x:4x4", "max_shapes": "x:16x4"}
PROFILE = {"x": [[1, 4], [4, 4], [16, 4]]}


def chain(middle="middle"):
    return parse(f"own (float[n, 4] x) => (float[n, 4] y) {{ a = Sin(x) [{middle}] b = Tanh(a) y = Exp(b) }}")


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(autouse=True)
def builds(tmp_path, cache, monkeypatch):
    """Gives those of a graph's name."""
    log = tmp_path / "builds"
    log.touch()
    monkeypatch.setattr(launching, "CHILD", Path(stand_in.__file__))
    monkeypatch.setenv("STAND_IN_LOG", str(log))
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    return lambda name: [each for each in map(json.loads, log.read_text().splitlines()) if each["graph"] == name]


@pytest.fixture
def ailing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return lambda ailment: monkeypatch.setenv("STAND_IN", ailment)


def run(folder, model, rows=(2,), engine=None, save_engine=None, **options):
    options = Options(**({} if engine else {"targets": ["tensorrt"]}) | options)
    inputs = [{"x": normal(count, 4)} for count in rows]
    return verify_files(save(folder, "m.onnx", model), options, inputs=inputs, engine=engine, save_engine=save_engine)


def engine_of(folder, model, profiles=(PROFILE,), prefix=b"", **keywords):
    (folder / "m.plan").write_bytes(prefix + stand_in.plan_of(model, profiles, **keywords))
    return folder / "m.plan"


def test_the_stand_in_has_only_what_nvidias_classes_have():
    runner = engine.polygraphy().backend.trt.TrtRunner
    pairs = [
        (stand_in.Runtime, tensorrt_rtx.Runtime),
        (stand_in.Engine, tensorrt_rtx.ICudaEngine),
        (stand_in.TrtRunner, runner),
    ]
    assert not [name for ours, real in pairs for name in vars(ours) if name[0] != "_" and not hasattr(real, name)]
    assert "optimization_profile" in inspect.signature(runner).parameters


def test_one_engine_is_built_for_the_range_run_at_its_ends_and_saved(tmp_path, builds):
    report = run(tmp_path, chain(), (2, 3), save_engine=tmp_path / "kept", **RANGE)
    assert (report.verdict, report.findings) == ("pass", [])
    assert builds("own") == [{"graph": "own", "profile": PROFILE, "tf32": True, "strict": False}]
    assert {(each["tf32"], each["strict"]) for each in builds("opblame")} == {(False, None)}
    assert [each.tensors["x"] for each in report.samples] == [f"float32[{n},4]" for n in (2, 3, 1, 4, 16)]
    assert report.targets[0].profiles[0].run_at == ["min", "opt", "max"]
    assert plans.read_header(tmp_path / "kept").builder == f"TensorRT-RTX {tensorrt_rtx.__version__}"
    again = run(tmp_path, chain(), engine=tmp_path / "kept")
    assert (again.verdict, again.targets[0].profiles[0].max_shapes) == ("pass", {"x": [16, 4]})


@pytest.mark.parametrize("no_tf32", [False, True])
def test_the_untouched_model_is_judged_at_the_precision_of_its_flags(no_tf32, tmp_path):
    model = parse("own (float[n, 4] x) => (float[n, 4] y) { [rounded] y = MatMul(x, w) }", w=normal(4, 4))
    report = run(tmp_path, model, no_tf32=no_tf32)
    assert (report.verdict, report.findings) == ("pass", [])
    assert (float(report.outputs[0].atol_needed) < 1e-5) == no_tf32
    assert ("--noTF32" in report.targets[0].profiles[0].command) == no_tf32


@pytest.mark.parametrize(("options", "verdict", "severity"), [(RANGE, "fail", "error"), ({}, "pass", "warning")])
def test_values_that_only_a_range_gets_wrong(options, verdict, severity, tmp_path):
    report = run(tmp_path, chain("wrong_ranged"), save_engine=tmp_path / "kept", **options)
    assert (report.verdict, len(report.findings), blamed(report, severity)) == (verdict, 1, [["wrong_ranged"]])
    assert "An engine for this one shape is right" in report.findings[0].message
    assert not (tmp_path / "kept").exists()


def test_a_poisoned_process_is_replaced_and_blames_no_other_op(tmp_path):
    report = run(tmp_path, chain("poisons"))
    assert blamed(report) == [["poisons"]]
    assert {row.node: row.status for row in report.ops} == {"a": "agrees", "poisons": "guilty", "y": "downstream"}


@pytest.mark.parametrize(
    ("ailment", "trouble", "cure"),
    [
        ("wrong", "it gets a pointwise model wrong", self_check.HEALTH),
        ("crash", "it fails on a pointwise model", self_check.HEALTH),
        ("unsupported", "it refuses a pointwise model", self_check.SUPPORT),
        ("memory", "The GPU ran out of memory", self_check.RESOURCES),
        ("driver", "can't use this Stand-in 1 or its driver", self_check.RESOURCES),
        ("stale", "a planted fault is not caught", "Clear its caches"),
    ],
)
def test_each_message_of_the_self_check(ailment, trouble, cure, ailing, tmp_path):
    ailing(ailment)
    with Workspace({}) as space:
        state = targets.state_of(space, "tensorrt")
    assert all(part in state.problem for part in ("fails its self-check on this Stand-in 1", trouble, cure))
    assert (state.self_check, list(tmp_path.glob("opblame/*/*"))) == ("", [])


def test_a_pass_is_remembered_for_one_driver(ailing, builds, tmp_path, monkeypatch):
    def checks():
        with Workspace({}) as space:
            key = targets.state_of(space, "tensorrt").self_check
        return key, len(builds("control")) // 4  # Two of its five runs share an engine.

    key, _ = checks()
    assert checks() == (key, 1)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a job's"))
    monkeypatch.setenv(self_check.PASSED, f"other:{key}")
    assert checks() == (key, 1)
    monkeypatch.setattr(self_check, "driver_version", lambda: "999.1")
    assert checks()[1] == 2


@pytest.mark.parametrize(("ailment", "words"), [("wrong", "the engine: it fails"), ("dies", "after the run, it fails")])
def test_a_broken_gpu_is_no_finding_on_the_model(ailment, words, ailing, tmp_path):
    ailing(ailment)
    report = run(tmp_path, chain("dies"))
    assert (report.verdict, report.findings) == ("incomplete", [])
    assert report.targets[0].not_checked[0].startswith(words)


def test_the_default_does_not_pass_without_an_engine_where_there_is_a_gpu(ailing, tmp_path, monkeypatch):
    ailing("unsupported")
    monkeypatch.setattr(targets, "has_gpu", lambda: True)
    report = run(tmp_path, chain(), targets=[])
    assert [(each.name, each.verdict) for each in report.targets] == [
        ("onnxruntime", "pass"),
        ("tensorrt-network", "incomplete"),
    ]
    assert self_check.SUPPORT in report.targets[1].not_checked[0]


def test_an_engine_is_run_on_each_of_its_profiles_with_metrics(tmp_path, builds):
    profiles = [PROFILE, {"x": [[8, 4], [20, 4], [40, 4]]}]
    plan = engine_of(tmp_path, chain(), profiles, prefix=b"\x02\0\0\0{}")  # As Ultralytics saves one.
    report = run(tmp_path, chain(), engine=plan, require="cosine>=0.999")
    assert (report.verdict, [each.name for each in report.targets]) == ("pass", ["tensorrt-engine"])
    assert [each.tensors["x"] for each in report.samples] == [f"float32[{n},4]" for n in (2, 1, 4, 16, 8, 20, 40)]
    assert {each.target for each in report.metrics} == {"tensorrt-engine"}
    assert not builds("own")


@pytest.mark.parametrize(
    ("in_model", "in_engine", "words", "nodes"),
    [
        ("wrong", "wrong", "is wrong in the same way: see wrong on tensorrt", [[], ["wrong"]]),
        ("wrong", "nan", "is wrong too, but in another way", [[], ["wrong"]]),
        ("middle", "wrong", "is right. So yours was built with other flags", [[]]),
        ("middle", "rounded", "is right. The error is of the size of half precision", [[]]),
    ],
)
def test_a_wrong_engine_is_rebuilt_to_find_the_op(in_model, in_engine, words, nodes, tmp_path, builds):
    report = run(tmp_path, chain(in_model), engine=engine_of(tmp_path, chain(in_engine), tf32=True))
    assert (report.verdict, blamed(report)) == ("fail", nodes)
    assert words in report.findings[0].message
    assert builds("own")[0]["profile"] == PROFILE


def test_an_engine_from_elsewhere_names_both_versions_and_cards(tmp_path):
    plan = engine_of(tmp_path, chain(), card="T4", header=b"ftrt" + bytes(20) + bytes([10, 3, 0, 30]))
    report = run(tmp_path, chain(), engine=plan)
    assert (report.verdict, report.findings) == ("incomplete", [])
    words = ("TensorRT 10.3.0.30", f"TensorRT-RTX {tensorrt_rtx.__version__} on this Stand-in 1", "8.9 got compute 7.5")
    assert all(each in report.targets[0].not_checked[0] for each in words)


def test_an_engine_loads_only_in_a_confined_child(tmp_path):
    confined = []

    def confine(command, folder):
        confined.append(command[-2])
        return command

    model, plan = save(tmp_path, "m.onnx", chain()), engine_of(tmp_path, chain())
    assert verify_files(model, Options(), inputs=[{"x": normal(2, 4)}], engine=plan, confine=confine).verdict == "pass"
    assert confined == ["opblame.converters.tensorrt.user_engine"]


def test_an_engine_that_does_not_fit_is_refused(tmp_path):
    other = parse("g (float[2] z) => (float[2] y) { y = Neg(z) }")
    with pytest.raises(InputError, match="no engine of this model: it takes an input named z"):
        run(tmp_path, chain(), engine=engine_of(tmp_path, other, [{}]))
    with pytest.raises(InputError, match="x:17x4, which lies outside your engine's profile: n 1 to 16"):
        run(tmp_path, chain(), (17,), engine=engine_of(tmp_path, chain()))
    with pytest.raises(InputError, match=r"m\.onnx is no TensorRT engine"):
        run(tmp_path, chain(), engine=tmp_path / "m.onnx")


def test_an_output_that_the_engine_lacks_is_not_passed(tmp_path):
    model = parse("own (float[n, 4] x) => (float[n, 4] y, float[n, 4] a) { a = Sin(x) b = Tanh(a) y = Exp(b) }")
    report = run(tmp_path, model, engine=engine_of(tmp_path, chain()))
    assert (report.verdict, report.targets[0].gaps[0].outputs) == ("incomplete", ["a"])


def test_samples_are_generated_inside_a_fixed_engine(tmp_path):
    plan = engine_of(tmp_path, chain(), [{"x": [[5, 4]] * 3}])
    report = run(tmp_path, chain(), (), engine=plan)
    assert report.verdict == "pass"
    assert np.all([each.tensors["x"] == "float32[5,4]" for each in report.samples if each.origin == "generated"])


def test_a_data_set_of_many_shapes_runs_on_one_engine_with_tf32(tmp_path, builds):
    model = parse("own (float[n, 4] x) => (float[n, 4] y) { [rounded] y = MatMul(x, w) }", w=normal(4, 4))
    report = run(tmp_path, model, range(2, 42))
    assert (report.verdict, report.findings, report.metrics[0].samples) == ("pass", [], 40)
    assert [each["profile"] for each in builds("own")] == [{"x": [[2, 4], [2, 4], [41, 4]]}]
