"""Writes a folder that shows one finding without opblame, fit to attach to a bug report."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opblame.converters import packing
from opblame.converters.backend import Array
from opblame.converters.containers import Layout
from opblame.verifier.graph import floats
from opblame.verifier.graph.onnx_names import as_text, respell
from opblame.verifier.graph.structure import weight_size
from opblame.verifier.graph.weights import weight_array
from opblame.verifier.repro import programs, scripts
from opblame.verifier.repro.excerpts import Excerpt
from opblame.verifier.repro.scrambling import scrambled
from opblame.verifier.results.findings import REFUSALS, Evidence, Finding
from opblame.verifier.schema import report
from opblame.verifier.schema.escaping import for_terminal
from opblame.verifier.schema.options import base_of
from opblame.verifier.sources.conversions import Conversions

SINGLE_FILE_BYTES = 2**30
DATA_FILES = ("model.onnx", "model.onnx.data", "model.pt2", "inputs.npz", "expected.npz")
SAFE = "Safe to share: its weights and inputs are random. It keeps the ops, their names, shapes and single constants."
NOT_SAFE = "NOT SAFE TO SHARE: it holds weights and values of your model and your inputs."


@dataclass(frozen=True)
class Written:
    is_random: bool = False
    message: str = ""
    """In the place of the finding's, which quotes the user's values."""


def write_reproducer(
    conversions: Conversions,
    found: Finding,
    finding: report.Finding,
    root: Path,
    prefix: int | str,
    private: bool = True,
) -> str:
    """Returns the folder's name, which is empty where nothing could be cut out. Sets the finding's `shareable`.

    Where the model is `private`, its weights and inputs give way to random ones if the fault shows with those too.
    """
    label = re.sub(r"[^\w.-]+", "_", next(iter(finding.ops), "model"), flags=re.ASCII)[:60]
    folder = root / f"{prefix}-{finding.target}-{label}"
    if not (written := _write_files(conversions, found, folder, private)):
        return ""
    finding.shareable = not private or written.is_random
    versions = conversions.space.versions() | (conversions.program.versions if conversions.program else {})
    if found.evidence:  # Of several versions of a runtime, only the one that showed it.
        child = found.evidence.runner.runtime.child
        others = {name: version for name, version in versions.items() if base_of(name) not in child.versions}
        versions = child.labelled_versions() | others
    lines = [
        f"{', '.join(finding.ops) or 'The whole model'} at {', '.join(finding.paths) or 'its outputs'}",
        f"Target {finding.target}, {finding.stage} stage: {written.message or finding.message}",
        *([f"Remedy: {finding.remedy}"] if finding.remedy else []),
        f"Seen with {', '.join(f'{name} {version}' for name, version in versions.items())}",
        f"To see it: python repro.py{_where(found)}",
        *([SAFE if written.is_random else NOT_SAFE] if private else []),
    ]
    (folder / "README.txt").write_text("".join(f"{for_terminal(line)}\n" for line in lines), encoding="utf-8")
    return folder.name


def _write_files(conversions: Conversions, found: Finding, folder: Path, private: bool) -> Written | None:
    allowed, program = found.worst.allowed if found.worst else None, conversions.program
    for name in DATA_FILES:  # An earlier run's weights must not be left beside random ones.
        (folder / name).unlink(missing_ok=True)
    if found.compiled:
        return Written() if programs.write_compilation(found.compiled, folder, allowed) else None
    nodes = [node.name for node in found.among or found.nodes or conversions.model.nodes]
    if program and found.eager and programs.write_export(program, nodes, found.eager, folder, allowed):
        raises = found.kind in REFUSALS
        if private and programs.scramble_export(conversions.space, program, folder, raises):
            return Written(True, "" if raises else "the export differs from PyTorch")
        return Written()
    if not found.evidence:
        return None
    folder.mkdir(parents=True, exist_ok=True)
    own = Excerpt.of(found.evidence)
    excerpt, message = (scrambled(conversions, found, own) if private else None) or (own, "")
    _write_onnx(excerpt, found.evidence, folder)
    return Written(excerpt is not own, message)


def _where(found: Finding) -> str:
    child = found.compiled.runner.child if found.compiled else found.evidence and found.evidence.runner.runtime.child
    toolchain = child.toolchain if child else None
    if toolchain and toolchain.programs:
        return f", with {' and '.join(toolchain.programs)} set to an install like the toolchain {toolchain.name}"
    return f", in an environment like the toolchain {toolchain.name}" if toolchain else ""


def _write_onnx(excerpt: Excerpt, evidence: Evidence, folder: Path) -> None:
    runner, model, feeds = excerpt.runner, excerpt.model, excerpt.feeds
    large = sum(map(weight_size, model.graph.initializer)) > SINGLE_FILE_BYTES
    for weight in model.graph.initializer:
        if weight.data_location == onnx.TensorProto.EXTERNAL:
            weight.CopyFrom(numpy_helper.from_array(weight_array(weight, runner.space.folder), weight.name))
    names = _use_native_types(model)
    respell(model, _harmless)  # The script prints names, and so do runtimes when they fail.
    onnx.save(model, folder / "model.onnx", save_as_external_data=large, location="model.onnx.data")

    outputs, wanted = [], []
    for name, tensor in excerpt.expected.items():
        array, tolerance = _native(tensor.array()), evidence.tolerances[name]
        floor = tolerance.floor(array) if floats.is_float(array.dtype) else 0
        outputs.append((_harmless(names.get(name, name)), tolerance.relative, floor, tolerance.same_dtype))
        wanted.append(array)
    _save(folder / "inputs.npz", (_native(tensor.array()) for tensor in feeds.values()))
    _save(folder / "expected.npz", wanted)
    spec = runner.runtime.spec
    settings = runner.kept_settings | ({"cut": True} if spec.native and not evidence.untouched else {})
    inputs = [_harmless(names.get(name, name)) for name in feeds]
    given = {**feeds, **excerpt.expected}
    layouts = {_harmless(name): _plain(value.layout) for name, value in given.items() if value.layout}
    has_containers = bool(layouts) or not all(map(runner.graph.is_tensor, excerpt.expected))
    scripts.render(
        folder, spec=spec, outputs=outputs, inputs=inputs, settings=settings, layouts=layouts, containers=has_containers
    )
    if parts := [*spec.repro_needs, *(["containers.py"] if has_containers else [])]:
        scripts.take_along(parts, folder)


def _harmless(name: str | bytes) -> str:
    return for_terminal(as_text(name))


def _plain(layout: Layout) -> tuple[object, ...]:
    return layout.kind, layout.shape, tuple(map(_plain, layout.items)), layout.keys


def _use_native_types(model: onnx.ModelProto) -> dict[str, str]:
    """Pass the types that numpy lacks as float32, through casts. Returns the new names."""
    names, body = {}, model.graph
    for value in [*body.input, *body.output]:
        number = value.type.tensor_type.elem_type
        if number and not packing.is_native(helper.tensor_dtype_to_np_dtype(number)):
            names[value.name] = new = f"{value.name}:float32"
            if any(value is given for given in body.input):
                body.node.insert(0, helper.make_node("Cast", [new], [value.name], to=number))
            else:
                body.node.append(helper.make_node("Cast", [value.name], [new], to=onnx.TensorProto.FLOAT))
            value.name, value.type.tensor_type.elem_type = new, onnx.TensorProto.FLOAT
    return names


def _native(array: Array) -> Array:
    return array if packing.is_native(array.dtype) else array.astype(np.float32)


def _save(path: Path, arrays: Iterable[Array]) -> None:
    """By position, since a tensor's name may be anything."""
    np.savez_compressed(path, *arrays)
