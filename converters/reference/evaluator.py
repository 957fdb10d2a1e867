"""onnx.reference's evaluator, with our corrections in place."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from onnx.reference.ops import aionnxml, load_op

from . import (  # noqa: F401  Importing them declares their ops.
    ops_arithmetic,
    ops_containers,
    ops_control,
    ops_convolving,
    ops_detection,
    ops_features,
    ops_indexing,
    ops_pooling,
    ops_qoperator,
    ops_quantised,
    ops_recurrent,
    ops_sampling,
    ops_svm,
    ops_text,
    ops_trees,
    ops_weights,
)
from .corrections import CORRECTIONS, Call, Correction
from .functions import inlined


class Evaluator(ReferenceEvaluator):
    """The base class evaluates bodies and functions with new instances of this class, but hands `new_ops` to only some.

    So each instance chooses its own, for its own opset.
    """

    def __init__(self, proto: Any, opsets: dict[str, int] | None = None, **options: Any) -> None:
        if isinstance(proto, onnx.ModelProto) and proto.functions:
            proto = inlined(proto)
        imported = opsets or {entry.domain: entry.version for entry in proto.opset_import}
        nodes = (proto.graph if isinstance(proto, onnx.ModelProto) else proto).node
        ours = _ops_at(imported.get("", 0))  # The base class takes long over each that it is given.
        options["new_ops"] = [ours[key] for node in nodes if (key := (node.domain, node.op_type)) in ours]
        super().__init__(proto, opsets, **options)


class _Corrected(OpRun):
    op_schema = None
    """Or the defaults of the newest opset would be filled in."""
    correction: ClassVar[Correction]

    def need_context(self) -> bool:
        return bool(self.has_subgraph)

    def _check_and_fix_outputs(self, res: tuple[Any, ...]) -> tuple[Any, ...]:
        """The base class refuses None, which is an optional with no value."""
        return tuple(np.array(value) if np.isscalar(value) else value for value in res)

    def _run(self, *inputs: Any, context: Any = None, attributes: Any = None, bindings: Any = None, **own: Any) -> Any:
        if attributes:
            raise NotImplementedError("a body that refers to the attributes of a function")
        function = self.correction.function
        if (known := _parameters(function)) is not None and (unknown := own.keys() - known):
            raise NotImplementedError(f"the attribute {min(unknown)}")
        domain = self.correction.domain
        opset = self.run_params["opsets"][domain]
        outputs = max((at + 1 for at, name in enumerate(self.output) if name), default=1)

        def uncorrected(*inputs: Any) -> Any:
            load: Any = aionnxml.load_op if domain else load_op
            return load(domain, self.op_type, opset)(self.onnx_node, self.run_params).run(*inputs)

        results = function(Call(opset, outputs, context or {}, uncorrected), *inputs, **own)
        results = results if isinstance(results, tuple) else (results,)
        if len(results) < outputs:
            raise NotImplementedError(f"{outputs} outputs")
        return results


@cache
def _parameters(function: Callable[..., Any]) -> set[str] | None:
    """None where it takes any."""
    parameters = inspect.signature(function).parameters
    return None if any(each.kind == each.VAR_KEYWORD for each in parameters.values()) else set(parameters)


@cache
def _ops_at(opset: int) -> dict[tuple[str, str], type[OpRun]]:
    """The evaluator knows an op by the name of its class. Of two corrections, the first counts."""
    return {
        (each.domain, each.op): type(each.op, (_Corrected,), {"correction": each, "op_domain": each.domain})
        for each in reversed(CORRECTIONS)
        if each.before is None or opset < each.before
    }
