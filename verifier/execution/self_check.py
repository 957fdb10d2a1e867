"""A GPU target proves itself on a few tiny models before it is used, so that a broken machine blames no model.

A pass is remembered for the driver, the card, the versions and the sandbox. A failure never is.
"""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto, helper, numpy_helper

from opblame import __version__
from opblame.converters.backend import Array, UnavailableError
from opblame.converters.process import tensors
from opblame.converters.process.messages import ControlCommands, Versions
from opblame.converters.process.parent import START_SECONDS, Child, CrashError
from opblame.converters.process.runtime import Failure, Outcome, Run, Runtime
from opblame.converters.specs import declared, locate
from opblame.converters.tensorrt.gpu import cards, driver_version
from opblame.converters.toolchains import Toolchain
from opblame.verifier.execution.deployment import BuildSettings, Profile
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph import floats
from opblame.verifier.numerics.compare import compare
from opblame.verifier.numerics.tolerance import tolerance_for

PASSED = "OPBLAME_SELF_CHECKED"
"""The keys of the checks that a worker has seen pass, for its jobs, which can read no cache."""

OPS: dict[str, Callable[[Array, Mapping[str, Array]], Array]] = {
    "Tanh": lambda x, _: np.tanh(x),
    "Sigmoid": lambda x, _: 1 / (1 + np.exp(-x)),
    "Relu": lambda x, _: np.maximum(x, 0),
    "Softmax": lambda x, _: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    "Add": lambda x, weights: x + weights["Add"],
    "MatMul": lambda x, weights: x @ weights["MatMul"],
    "Conv": lambda x, w: np.einsum("nchwij,ocij->nohw", sliding_window_view(x, (3, 3), (2, 3)), w["Conv"]),
}
WEIGHTS = {"Add": (16,), "MatMul": (16, 8), "Conv": (4, 3, 3, 3)}
MOST_ROWS = 8

SUPPORT = "See that this build supports the card and the driver, and install one that does."
HEALTH = "Look for errors with nvidia-smi -q, update the driver, and try another card."
RESOURCES = "Free the GPU's memory, and see that the driver and CUDA's libraries are installed."


@dataclass(frozen=True)
class Control:
    title: str
    ops: tuple[str, ...]
    """A chain, from x to y."""
    shape: tuple[int, ...]

    def given(self) -> dict[str, Array]:
        random = np.random.default_rng(0)
        shapes = {op: WEIGHTS[op] for op in self.ops if op in WEIGHTS} | {"x": self.shape}
        return {name: (random.standard_normal(shape) / 2).astype(np.float32) for name, shape in shapes.items()}

    def expected(self) -> Array:
        given = self.given()
        y = given["x"].astype(np.float64)
        for op in self.ops:
            y = OPS[op](y, given)
        return y.astype(np.float32)


SOUND = (
    Control("a pointwise model", ("Add", "Tanh"), (4, 16)),
    Control("a matrix product", ("MatMul", "Softmax"), (3, 16)),
    Control("the same product at another batch size", ("MatMul", "Softmax"), (MOST_ROWS, 16)),
    Control("a convolution", ("Conv", "Relu"), (1, 3, 8, 8)),
)
PLANTED = Control("a pointwise model with one op changed", ("Add", "Sigmoid"), SOUND[0].shape)
"""It must not pass for the first of those."""


@dataclass(frozen=True)
class SelfCheck:
    space: Workspace
    target: str
    versions: Versions
    toolchain: Toolchain | None = None
    """Where it is not the target's own."""

    @property
    def key(self) -> str:
        spec, visible = declared(self.target), os.environ.get("CUDA_VISIBLE_DEVICES")
        what = [__version__, spec.module, self.versions, driver_version(), cards(), visible, bool(self.space.confine)]
        return hashlib.sha256(json.dumps(what, sort_keys=True).encode()).hexdigest()[:32]

    def problem(self, fresh: bool = False) -> str:
        """With its cure. Empty where the target passes, or unless `fresh` has passed before."""
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
        record = Path(cache, "opblame", "self-checks", self.key)
        if not fresh and self.key in self.space.self_checks:
            return self.space.self_checks[self.key]
        with suppress(OSError):
            if not fresh and (self.key in os.environ.get(PASSED, "").split(":") or record.exists()):
                return ""
        problem = self._run()
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            (partial(record.unlink, missing_ok=True) if problem else record.touch)()
        card = next((text for name, text in self.versions.items() if name.partition("@")[0] == "gpu"), "GPU")
        self.space.self_checks[self.key] = problem and f"it fails its self-check on this {card}: {problem}"
        return self.space.self_checks[self.key]

    def _run(self) -> str:
        spec, space = declared(self.target), self.space
        if not spec.controls:
            runtime = space.runtime(self.target)
            builds, problem = runtime.builds, judge(space, partial(_on_runtime, space, runtime))
            runtime.builds = builds
            return problem
        toolchain = self.toolchain or locate(self.target)[1]
        child = space.child(f"opblame.converters.{spec.controls}", f"controls of {self.target}", True, toolchain)
        try:
            return judge(space, partial(on_program, space, child, True))
        finally:
            child.close()


def judge(space: Workspace, run: Callable[[Control], Outcome]) -> str:
    for control in (*SOUND, PLANTED):
        outcome = run(control)
        if isinstance(outcome, Failure):
            verb, cure = ("refuses", SUPPORT) if outcome.phase == "build" else ("fails on", HEALTH)
            return f"it {verb} {control.title} ({outcome.message.rstrip('.')}). {cure}"
        if "y" not in outcome.outputs:
            return f"it can't run {control.title} ({outcome.why_missing('y').rstrip('.')}). {RESOURCES}"
        if outcome.fallbacks:
            return f"it leaves {control.title} to the CPU or to PyTorch. {SUPPORT}"
        tolerance = tolerance_for(control.ops, floats.FLOAT32, gpu=True)
        own, sound = space.store({"own": control.expected(), "sound": SOUND[0].expected()}).values()
        if control is PLANTED and compare("y", sound, outcome.outputs["y"], tolerance).agrees:
            return (
                "a planted fault is not caught, so what runs is not the model that it is given. "
                "Clear its caches of engines and kernels, and remove any plugin libraries."
            )
        if not (difference := compare("y", own, outcome.outputs["y"], tolerance)).agrees:
            return f"it gets {control.title} wrong ({difference.message}). {HEALTH}"
    return ""


def on_program(space: Workspace, child: Child, gpu: bool, control: Control) -> Outcome:
    given = space.store(control.given())
    try:
        reply = child.ask(ControlCommands, START_SECONDS).control(list(control.ops), tensors.to_json(given), gpu)
    except CrashError as error:
        return Failure("crash", str(error))
    except UnavailableError as error:
        return Run({}, unavailable=str(error))
    if "failure" in reply:
        return Failure("build", reply["failure"])
    return Run(tensors.from_json(reply["values"], owned_in=child.folder))


def _on_runtime(space: Workspace, runtime: Runtime, control: Control) -> Outcome:
    given, names = control.given(), ["x", *(f"{op} result" for op in control.ops[:-1]), "y"]
    nodes = [
        helper.make_node(op, [names[at], *([op] if op in WEIGHTS else [])], [names[at + 1]], op)
        for at, op in enumerate(control.ops)
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *control.shape[1:]])
    weights = [numpy_helper.from_array(array, name) for name, array in given.items() if name != "x"]
    graph = helper.make_graph(
        nodes, "control", [x], [helper.make_tensor_value_info("y", x.type.tensor_type.elem_type, None)], weights
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    low, opt, high = ({"x": (rows, *control.shape[1:])} for rows in (1, 2, MOST_ROWS))
    settings = BuildSettings(
        tf32=False, float64=False, profile=Profile(low, opt, high) if runtime.spec.ranges else None
    )
    path = space.write_model(model.SerializeToString())
    return runtime.run(path, space.store({"x": given["x"]}), START_SECONDS, 0, True, settings.message())
