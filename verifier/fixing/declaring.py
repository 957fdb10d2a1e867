"""Changes what a file declares, for a target that refuses it whatever its ops are."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import onnx
from onnx import helper, version_converter

from opblame.converters.process.runtime import Failure
from opblame.converters.process.tensors import Values
from opblame.verifier.execution.runner import Runner
from opblame.verifier.fixing.files import keep_metadata, opset_of
from opblame.verifier.fixing.rounds import Round
from opblame.verifier.graph.onnx_graph import make_graph
from opblame.verifier.results.findings import REFUSALS
from opblame.verifier.schema.fix import Change
from opblame.verifier.schema.report import ONNX

OPSETS_BACK = 12
MODERN_OPSET = 18


def redeclare(round: Round, draft: onnx.ModelProto) -> list[Change]:
    """Edits the draft by the first change after which a target that refused it takes it."""
    refusals = {target: each for target, each in round.errors if target != ONNX and each.kind in REFUSALS}
    for stage in round.checked.verification.runtimes:
        finding = refusals.get(stage.results.name)
        if not finding or not (samples := round.samples_for(finding)):
            continue
        feeds = round.feeds(samples[0], round.graph)
        if not isinstance(failure := stage.runner.run_untouched(feeds), Failure):
            continue
        is_too_new = stage.runner.refuses_any_file(failure)
        for rewrite, summary, model in _older(draft) if is_too_new else _plainer(draft, feeds):
            runner = _runner(stage.runner, model)
            outcome = runner.run_untouched(feeds)
            if not isinstance(outcome, Failure) or (is_too_new and not runner.refuses_any_file(outcome)):
                if rewrite == "change_opset":
                    keep_metadata(model, draft)
                draft.CopyFrom(model)
                return [Change(kind="file", rewrites=[rewrite], summary=summary, targets=[stage.results.name])]
    return []


def _runner(target: Runner, model: onnx.ModelProto) -> Runner:
    return replace(target, graph=make_graph(model, target.space.write_model(model.SerializeToString())))


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.ModelProto.FromString(model.SerializeToString())


def _at_opset(draft: onnx.ModelProto, opset: int) -> Iterator[tuple[str, str, onnx.ModelProto]]:
    with suppress(RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError):
        model = _copy(draft) if opset == opset_of(draft) else version_converter.convert_version(draft, opset)
        model.ir_version = max(helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True), 8)
        yield "change_opset", f"converted to opset {opset} and IR version {model.ir_version}", model


def _older(draft: onnx.ModelProto) -> Iterator[tuple[str, str, onnx.ModelProto]]:
    own = opset_of(draft)
    for opset in [*range(own, max(own - OPSETS_BACK, 7), -1), *([MODERN_OPSET] if own < MODERN_OPSET else [])]:
        yield from _at_opset(draft, opset)


def _plainer(draft: onnx.ModelProto, feeds: Values) -> Iterator[tuple[str, str, onnx.ModelProto]]:
    model, sizes, renamed = _copy(draft), dict[str, int](), []
    for value in (value for value in model.graph.input if value.name in feeds):
        for at, (dim, size) in enumerate(zip(value.type.tensor_type.shape.dim, feeds[value.name].shape, strict=False)):
            if dim.dim_param and sizes.setdefault(dim.dim_param, size) != size:
                dim.dim_param = f"{dim.dim_param}_{value.name}_{at}"
                renamed.append(f"axis {at} of {value.name}")
    del model.graph.value_info[:]
    if renamed:
        yield "rename_axes", f"{', '.join(renamed)} no longer shares its name with an axis of another size", model
    elif draft.graph.value_info:
        yield "drop_inner_shapes", "the declared shapes of inner tensors are left out", model
    if opset_of(draft) < MODERN_OPSET:
        yield from _at_opset(draft, MODERN_OPSET)
