"""Changes what a file declares, for a target that refuses it whatever its ops are."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import onnx
from onnx import defs, helper, version_converter

from opblame.converters.onnx_nodes import nested
from opblame.converters.process.runtime import Failure
from opblame.converters.process.tensors import Values
from opblame.verifier.fixing.editing import Names, Patch
from opblame.verifier.fixing.excerpt import Excerpt
from opblame.verifier.fixing.files import keep_metadata, opset_of
from opblame.verifier.fixing.identities import CATALOGUE
from opblame.verifier.fixing.proof import Proof
from opblame.verifier.fixing.rounds import Round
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
        original = Excerpt(round.space, draft, [feeds], {})
        for rewrite, summary, model in _older(original) if is_too_new else _plainer(draft, feeds):
            changed, proof = Excerpt(round.space, model, [feeds], {}), Proof(original, [], stage.options)
            runner = replace(stage.runner, graph=changed.graph)
            outcome = runner.run_untouched(feeds)
            if isinstance(outcome, Failure) and (not is_too_new or runner.refuses_any_file(outcome)):
                continue
            if rewrite == "change_opset":
                if proof.at_first_sight(changed) or proof.on_references(changed):
                    continue
                keep_metadata(model, draft)
            draft.CopyFrom(model)
            return [Change(kind="file", rewrites=[rewrite], summary=summary, targets=[stage.results.name])]
    return []


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.ModelProto.FromString(model.SerializeToString())


def _at_opset(draft: onnx.ModelProto, opset: int) -> Iterator[tuple[str, str, onnx.ModelProto]]:
    with suppress(RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError):
        model = _copy(draft) if opset == opset_of(draft) else version_converter.convert_version(draft, opset)
        model.ir_version = max(helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True), 8)
        yield "change_opset", f"converted to opset {opset} and IR version {model.ir_version}", model


def _older(original: Excerpt) -> Iterator[tuple[str, str, onnx.ModelProto]]:
    draft, own = original.model, opset_of(original.model)
    for opset in range(own, max(own - OPSETS_BACK, 7), -1):
        yield from list(_at_opset(draft, opset)) or _relabelled(original, opset)
    if own < MODERN_OPSET:
        yield from _at_opset(draft, MODERN_OPSET)


def _relabelled(original: Excerpt, opset: int) -> Iterator[tuple[str, str, onnx.ModelProto]]:
    """Where ONNX's converter knows no way down. The nodes that the older opset lacks are written in those it has."""
    names, whole = Names(original.model), Patch()
    for node in (node for node in original.graph.nodes if not _exists_at(node.proto, opset)):
        patches = (each.apply(original.traced, node, names) for each in CATALOGUE.values() if each.is_for(node))
        if not (patch := next((p for p in patches if p and all(_exists_at(n, opset) for n in p.nodes)), None)):
            return
        whole = whole.then(patch)
    model = original.patched(whole).model
    for entry in (entry for entry in model.opset_import if entry.domain in ("", "ai.onnx")):
        entry.version = opset
    yield from _at_opset(model, opset)


def _exists_at(node: onnx.NodeProto, opset: int) -> bool:
    try:
        return all(
            inner.domain
            or {each.name for each in inner.attribute} <= defs.get_schema(inner.op_type, opset).attributes.keys()
            for inner in nested(node)
        )
    except defs.SchemaError:
        return False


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
