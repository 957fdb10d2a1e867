"""`opblame doctor --full`: holds each GPU target to models whose answers are known. It needs no checkout."""

import math
import platform
import signal
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper
from pydantic import BaseModel

from opblame import __version__
from opblame.converters.backend import Array
from opblame.converters.process.parent import START_SECONDS, Confine
from opblame.converters.process.runtime import Failure
from opblame.converters.specs import declared
from opblame.converters.tensorrt.gpu import cards, driver_version, has_gpu
from opblame.verifier.execution import targets
from opblame.verifier.execution.targets import TargetState
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph import floats, ops
from opblame.verifier.numerics.compare import Tolerance, compare
from opblame.verifier.numerics.tolerance import tolerance_for
from opblame.verifier.pipeline import verify_files
from opblame.verifier.schema.options import Options, make_options
from opblame.verifier.schema.report import Report
from opblame.verifier.stages.stage import Progress
from opblame.verifier.sweep.cases import OnnxCase
from opblame.verifier.sweep.node_suite import node_cases

Result = Literal["pass", "fail", "skipped"]
Confiner = Callable[[Sequence[Path | None]], Confine | None]
"""Takes the files that a confined child may read."""

SECONDS = 540
MODELS_SHARE = 0.7
"""Of the time. What the models leave goes to the node suite."""
GRACE_SECONDS = 30
PRECISIONS = ("fp32", "fp16", "tf32", "bf16")

HEALTHY = """healthy (float[batch, 3, 16, 16] x) => (float[batch, 10] y) {
    conv = Conv<pads = [1, 1, 1, 1]>(x, kernel)
    relu = Relu(conv)
    pool = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(relu)
    tokens = Reshape(pool, rows)
    norm = LayerNormalization(tokens, scale)
    keys = Transpose<perm = [0, 2, 1]>(norm)
    scores = MatMul(norm, keys)
    small = Mul(scores, step)
    weights = Softmax(small)
    mixed = MatMul(weights, tokens)
    erf = Erf(mixed)
    gate = Sigmoid(mixed)
    gated = Mul(erf, gate)
    mean = ReduceMean<axes = [1], keepdims = 0>(gated)
    tanh = Tanh(mean)
    y = Gemm(tanh, head)
}"""
SORT = "g (float[n] x) => (float[n] y) { k = Shape(x) y, at = TopK(x, k) }"
SHAPED = "g (float[n, 6] x, int64[2] shape) => (float[a, b] y) { r = Reshape(x, shape) y = Relu(r) }"
CACHED = "g (float[1, past] cache, float[1, 2] x) => (float[1, n] y) { c = Concat<axis = 1>(cache, x) y = Exp(c) }"
MASKED = "g (float[4, 4] x) => (float[4, 4] y) { scores = Tanh(x) mask = Trilu(scores) y = Softmax(mask) }"
UNARY = "g (float[n, 4] x) => (float[n, 4] y) {{ y = {}(x) }}"


class Check(BaseModel):
    target: str
    name: str
    result: Result
    detail: str = ""
    seconds: float = 0


class Margin(BaseModel):
    """How far a healthy kernel comes to its tolerance. At a `share` of 1 it is there."""

    target: str
    precision: str
    op: str
    share: float


class Agreement(BaseModel):
    """Of the network evaluator with real engines, on ONNX's node suite."""

    target: str
    cases: int
    """How many there are, of which the time may not allow all."""
    tried: int = 0
    compared: int = 0
    differences: dict[str, str] = {}


class SuiteReport(BaseModel):
    format: Literal[1] = 1
    environment: dict[str, str]
    targets: list[TargetState] = []
    checks: list[Check] = []
    margins: list[Margin] = []
    evaluator: list[Agreement] = []
    seconds: float = 0

    @property
    def result(self) -> Result:
        results = {check.result for check in self.checks}
        return "fail" if "fail" in results else "pass" if results == {"pass"} else "skipped"


class _OutOfTime(BaseException):
    pass


def run_suite(progress: Progress, confiner: Confiner, seconds: float = SECONDS) -> SuiteReport:
    """For the main thread, whose alarm ends a build that would outlast the time."""
    started = time.monotonic()
    machine = {"opblame": __version__, "python": platform.python_version(), "machine": platform.platform()}
    report = SuiteReport(environment=machine | {"driver": driver_version(), "cards": "; ".join(cards())})

    def stop(*_: object) -> None:
        raise _OutOfTime

    before = signal.signal(signal.SIGALRM, stop)
    signal.alarm(math.ceil(seconds + GRACE_SECONDS))
    try:
        with tempfile.TemporaryDirectory(prefix="opblame-") as folder:
            _Suite(report, Path(folder), progress, confiner, started, seconds).run()
    except _OutOfTime:
        report.checks.append(Check(target="", name="the rest", result="skipped", detail="the time ran out"))
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)
    report.seconds = round(time.monotonic() - started, 1)
    return report


@dataclass
class _Suite:
    report: SuiteReport
    folder: Path
    progress: Progress
    confiner: Confiner
    started: float
    seconds: float
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def run(self) -> None:
        self.progress("Checking which targets run")
        self.report.targets = states = targets.survey(confine=self.confiner([]), fresh=True)
        tried = [state for state in states if state.versions and declared(state.name).gpu]
        for state in tried:
            result: Result = "fail" if state.problem else "pass"
            self.report.checks.append(Check(target=state.name, name="self-check", result=result, detail=state.problem))
        if not tried:
            why = "no GPU target starts here" if has_gpu() else "this machine shows no NVIDIA GPU"
            self.report.checks.append(Check(target="", name="self-check", result="skipped", detail=why))
        sound = list({state.self_check: state.name for state in reversed(tried) if not state.problem}.values())[::-1]
        turns = zip_longest(*([(name, *check) for check in self._checks(name)] for name in sound))
        for target, name, work in filter(None, chain.from_iterable(turns)):
            self._check(target, name, work)
        for target in sound:
            if declared(target).builds_engine:
                self._compare_evaluator(target)

    def _checks(self, target: str) -> Iterator[tuple[str, Callable[[], str]]]:
        """Each gives what is amiss. Those that tell most come first."""
        spec, verify = declared(target), partial(self._verify, target)
        if spec.takes == "program":
            yield from [("a healthy program", partial(self._program, target))] if find_spec("torch") else []
            return
        healthy = [(f"a healthy model in {each}", partial(self._healthy, target, each)) for each in PRECISIONS]
        yield from healthy[:2]
        if spec.builds_engine:
            yield "a saved engine passes for its model, and fails for another", partial(self._saved, target)
            cache = {"cache": self._normal(1, 0), "x": self._normal(1, 2)}
            yield "a cache from empty to 64", lambda: _amiss(verify(CACHED, cache, max_shapes="cache:1x64"))
            yield "a sort for a range", lambda: _amiss(verify(SORT, {"x": self._normal(50)}, max_shapes="x:3000"))
            past = partial(verify, SORT, {"x": self._normal(50)}, max_shapes="x:6000")
            yield "a sort past its limit is blamed", lambda: _amiss(past(), "y")
            yield "the parser's Trilu is blamed", lambda: _amiss(verify(MASKED, {"x": self._normal(4, 4)}), "mask")
        shaped = {"x": self._normal(2, 6), "shape": np.array([3, 4], np.int64)}
        yield "an input that holds a shape", lambda: _amiss(verify(SHAPED, shaped))
        yield from healthy[2:]

    def _check(self, target: str, name: str, work: Callable[[], str]) -> None:
        check, started = Check(target=target, name=name, result="skipped", detail="the time ran out"), time.monotonic()
        self.report.checks.append(check)
        if started - self.started < MODELS_SHARE * self.seconds:
            self.progress(f"Checking {target}: {name}")
            try:
                check.detail = work()
            except Exception as error:  # Our own failures on a GPU are what the file is for.
                check.detail = f"{type(error).__name__}: {error}"
            check.result, check.seconds = "fail" if check.detail else "pass", round(time.monotonic() - started, 1)

    def _normal(self, *shape: int) -> Array:
        return self.random.standard_normal(shape).astype(np.float32)

    def _verify(
        self,
        target: str,
        text: str,
        inputs: dict[str, Array],
        weights: dict[str, Array] | None = None,
        engine: Path | None = None,
        save_engine: Path | None = None,
        **options: Any,
    ) -> Report:
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
        for node in model.graph.node:
            node.name = node.output[0]
        model.graph.initializer.extend(numpy_helper.from_array(each, name) for name, each in (weights or {}).items())
        onnx.save(model, path := self.folder / "model.onnx")
        chosen, confine = make_options(targets=[] if engine else [target], **options), self.confiner([engine])
        return verify_files(path, chosen, inputs=[inputs], engine=engine, save_engine=save_engine, confine=confine)

    def _healthy(self, target: str, precision: str) -> str:
        weights = {"kernel": self._normal(32, 3, 3, 3) / 5, "head": self._normal(64, 10) / 8}
        weights |= {"scale": np.ones(64, np.float32), "step": np.array(1 / 64, np.float32)}
        weights |= {"rows": np.array([0, 32, 64], np.int64)}
        report = self._verify(target, HEALTHY, {"x": self._normal(2, 3, 16, 16)}, weights, precision=precision)
        self._note_margins(target, report)
        return _amiss(report)

    def _program(self, target: str) -> str:
        import torch

        from opblame.converters.pytorch.controls import Chain

        weights = {"Conv": torch.tensor(self._normal(32, 3, 3, 3) / 5), "MatMul": torch.tensor(self._normal(14, 10))}
        module, x = Chain(["Conv", "Relu", "MatMul", "Tanh", "Softmax"], weights), self._normal(2, 3, 16, 16)
        torch.export.save(torch.export.export(module, (torch.tensor(x),)), path := self.folder / "model.pt2")
        report = verify_files(path, Options(targets=[target]), inputs=[(x,)], confine=self.confiner([path]))
        self._note_margins(target, report)
        return _amiss(report)

    def _saved(self, target: str) -> str:
        plan, inputs = self.folder / "model.plan", {"x": self._normal(2, 4)}
        verify = partial(self._verify, target, inputs=inputs)
        if amiss := _amiss(verify(UNARY.format("Sin"), save_engine=plan, min_shapes="x:1x4", max_shapes="x:8x4")):
            return amiss
        if "@" in target:  # A user's engine runs in opblame's own environment, whose TensorRT may be another.
            return "" if plan.exists() else "no engine was saved"
        amiss = _amiss(verify(UNARY.format("Sin"), engine=plan))
        return amiss or ("" if verify(UNARY.format("Cos"), engine=plan).verdict == "fail" else "a wrong one passes")

    def _note_margins(self, target: str, report: Report) -> None:
        shares: defaultdict[str, float] = defaultdict(float)
        for row in report.ops:
            if row.target == target and row.allowed and isinstance(row.error, int | float):
                shares[row.op] = max(shares[row.op], row.error / row.allowed)
        self.report.margins += [
            Margin(target=target, precision=report.precision, op=op, share=float(f"{share:.3g}"))
            for op, share in shares.items()
        ]

    def _compare_evaluator(self, target: str) -> None:
        """One case of each op comes before a second of any."""
        by_op = defaultdict(list)
        for case in node_cases():
            if not case.unfit and case.label.op not in (*ops.RANDOM, "Dropout"):
                by_op[case.label.op].append(case)
        cases = list(filter(None, chain.from_iterable(zip_longest(*map(reversed, by_op.values())))))
        self.report.evaluator.append(agreement := Agreement(target=target, cases=len(cases)))
        with Workspace(targets.runtime_settings(Options())) as space:
            for case in cases:
                if time.monotonic() - self.started > self.seconds:
                    break
                self.progress(f"Comparing the evaluator with engines, on {case.label.op}")
                difference = _difference(space, target, case)
                agreement.tried += 1
                agreement.compared += difference is not None
                agreement.differences |= {case.label.name: difference} if difference else {}


def _difference(space: Workspace, target: str, case: OnnxCase) -> str | None:
    """None where there is nothing to compare."""
    real = space.runtime(target)
    path, feeds = space.write_model(case.model.SerializeToString()), space.store(case.feeds)
    evaluated = space.runtime(real.sibling(real.spec.twin)).run(
        path, feeds, START_SECONDS, 0, False, {"compile": False}
    )
    if isinstance(evaluated, Failure) or not evaluated.outputs:
        return None
    executed = real.run(path, feeds, START_SECONDS, 0, False, {})
    if isinstance(executed, Failure):
        return None if executed.phase == "build" else executed.message
    if executed.unavailable:
        return None
    for name, want in evaluated.outputs.items():
        tolerance = Tolerance()
        if floats.is_float(want.dtype):
            tolerance = tolerance_for([case.label.op], want.dtype, gpu=True)
        if name not in executed.outputs:
            return f"the engine gives no {name}"
        if not (difference := compare(name, want, executed.outputs[name], tolerance)).agrees:
            return difference.message
    return ""


def _amiss(report: Report, guilty: str = "") -> str:
    """Empty if exactly that node is blamed, or with none if the model passes."""
    errors = [finding for finding in report.findings if finding.severity == "error"]
    if [finding.nodes for finding in errors] == [[guilty]] if guilty else report.verdict == "pass":
        return ""
    said = [f"{', '.join(finding.nodes) or 'the model'}: {finding.message}" for finding in errors]
    return "; ".join([report.verdict, *said, *(gap for target in report.targets for gap in target.not_checked)])
