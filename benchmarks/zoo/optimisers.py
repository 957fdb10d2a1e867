"""Makes an optimised copy of a model. It runs in the zoo's venv."""

import sys
from collections.abc import Callable
from functools import partial

import onnx
import onnxruntime


def by_session(level: str, original: str, copy: str) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath = copy
    onnxruntime.InferenceSession(original, options, providers=["CPUExecutionProvider"])


def by_transformers_optimizer(original: str, copy: str) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(original, "bert").save_model_to_file(copy)


def by_onnxslim(original: str, copy: str) -> None:
    import onnxslim

    onnx.save(onnxslim.slim(original), copy)


def by_onnxsim(original: str, copy: str) -> None:
    import onnxsim

    onnx.save(onnxsim.simplify(original)[0], copy)


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(3)
    tools: dict[str, Callable[[str, str], None]] = {
        "ort_extended": partial(by_session, "ORT_ENABLE_EXTENDED"),
        "ort_all": partial(by_session, "ORT_ENABLE_ALL"),  # With the NCHWc layout of the CPU that makes it.
        "ort_transformers": by_transformers_optimizer,
        "onnxslim": by_onnxslim,
        "onnxsim": by_onnxsim,
    }
    tools[sys.argv[1]](*sys.argv[2:])
