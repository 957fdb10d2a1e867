"""A runtime's child process."""

import numpy as np
import pytest

from opblame.verifier.execution.workspace import Workspace
from tests.models import parse, save


def test_a_hang_ends_the_child_and_the_next_run_gets_a_new_one(tmp_path):
    graph = """g (int64 turns, float v) => (float y) <bool go = {1}> {
        y = Loop(turns, go, v) <body = body (int64 i, bool on, float a) => (bool still, float b) {
            still = Identity(on) b = Sin(a)
        }>
    }"""
    model = save(tmp_path, "loop.onnx", parse(graph))
    with Workspace({}) as space:
        endless, short = (space.store({"turns": np.array(n), "v": np.array(1, np.float32)}) for n in (2**60, 1))
        runtime = space.runtime("onnxruntime")
        failure = runtime.run(model, endless, 1, 0, False, {})
        assert (failure.phase, failure.built) == ("hang", True)
        assert runtime.run(model, short, 60, 0, False, {}).outputs["y"].array() == pytest.approx(np.sin(1))


def test_a_crash_after_a_good_run_is_one_of_building(tmp_path):
    sound, crashing = (
        save(tmp_path, f"{name}.onnx", parse(f"g (float[1] x) => (float[1] {name}) {{ {name} = Abs(x) }}"))
        for name in ("sound", "crashes")
    )
    with Workspace({}) as space:
        runtime, feeds = space.runtime("planted"), space.store({"x": np.ones(1, np.float32)})
        assert runtime.run(sound, feeds, 60, 0, False, {}).outputs
        failure = runtime.run(crashing, feeds, 60, 0, False, {})
        assert (failure.phase, failure.built) == ("crash", False)
