"""ONNX's node test suite, run through a TensorRT backend.

    python -m tests.tensorrt.node_suite 2>/dev/null

builds every case and prints the figures of docs/benchmarks.md.
"""

import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from opblame.converters.backend import Array, Backend, RefusedError, Result
from opblame.converters.tensorrt import network
from opblame.converters.tensorrt.dtypes import is_float

FORMS = ("published", "constant")
"""The suite feeds every operand as an input, and TensorRT refuses many ops unless their axes or scales are constant.
So each case with several inputs also runs in a second form, with all but the first made initializers."""

_RANDOM_OPS = {"Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    feeds: dict[str, Array]
    expected: dict[str, Array]
    rtol: float
    atol: float

    def run(self, backend: Backend, folder: Path, **settings: object) -> Result:
        path = folder / "case.onnx"
        path.write_bytes(self.model.SerializeToString())
        return backend.build(path, self.feeds, settings)(self.feeds)

    def difference(self, actual: dict[str, Array], expected: dict[str, Array]) -> str | None:
        """The first way in which the outputs differ, by the suite's own tolerance."""
        is_random = any(node.op_type in _RANDOM_OPS for node in self.model.graph.node)
        for name, want in expected.items():
            got = actual[name]
            # TensorRT has no float64. The verifier reports that by itself, so it is not a mismatch of values.
            if got.shape != want.shape or got.dtype != (np.float32 if want.dtype == np.float64 else want.dtype):
                return f"{name} is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
            if is_random:
                continue
            if is_float(got.dtype):
                # The suite's 1e-3 is finer than the steps of bf16, and as fine as those of fp16.
                steps = 2 * float(ml_dtypes.finfo(got.dtype).eps) if got.itemsize == 2 else 0
                same = np.isclose(got.astype("f8"), want.astype("f8"), max(self.rtol, steps), self.atol, equal_nan=True)
            else:
                same = got == want
            if not same.all():
                return f"{name} has {got[~same][0]} for {want[~same][0]}, and {(~same).sum()} of {same.size} are wrong"
        return None


@cache
def cases(form: str) -> list[Case]:
    """The cases of a form. Those with sequences or optionals, which no backend is given, are left out."""
    if form == "constant":
        return [_with_constants(case) for case in cases("published") if len(case.feeds) > 1]
    with warnings.catch_warnings(action="ignore"):
        published = collect_testcases()
    found = []
    for case in published:
        graph = case.model.graph
        if all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output)):
            feeds, expected = (
                {value.name: _array(data) for value, data in zip(values, tensors, strict=True)}
                for values, tensors in zip((graph.input, graph.output), case.data_sets[0], strict=True)
            )
            found.append(Case(case.name.removeprefix("test_"), case.model, feeds, expected, case.rtol, case.atol))
    return found


def _array(data: object) -> Array:
    array = numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.array(data)
    array.flags.writeable = False
    return array


def _with_constants(case: Case) -> Case:
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    first, *others = case.feeds
    model.graph.initializer.extend(numpy_helper.from_array(case.feeds[name], name) for name in others)
    del model.graph.input[1:]
    return Case(case.name, model, {first: case.feeds[first]}, case.expected, case.rtol, case.atol)


def judge(case: Case, folder: Path) -> tuple[str, str]:
    """The outcome of a case with its detail: not parsed, not built, not evaluated, mismatched or matched."""
    try:
        result = case.run(network, folder)
    except RefusedError as error:
        return "not built" if "builder refuses" in str(error) else "not parsed", str(error)
    if result.skipped:
        return "not evaluated", next(iter(result.skipped.values()))
    difference = case.difference(result.outputs, case.expected)
    return ("mismatched", difference) if difference else ("matched", "")


def main() -> None:
    print(network.describe(), "onnx", onnx.__version__)
    with tempfile.TemporaryDirectory() as folder:
        for form in FORMS:
            outcomes = Counter(judge(case, Path(folder))[0] for case in cases(form))
            print(f"{form}: {outcomes.total()} cases, {dict(outcomes)}")


if __name__ == "__main__":
    main()
