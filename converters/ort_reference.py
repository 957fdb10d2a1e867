"""ONNX Runtime as a reference. Its product of uint8 and int8 saturates on some CPUs, so there it gets uint8 weights."""

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from opblame.converters import ort
from opblame.converters.backend import Feeds, Program, Settings
from opblame.converters.integer_products import PRODUCTS
from opblame.converters.ort import ANY_SHAPE as ANY_SHAPE
from opblame.converters.ort import describe as describe
from opblame.converters.process.tensors import map_file

if TYPE_CHECKING:
    import onnx

PROVIDERS = ["CPUExecutionProvider"]
SHIFT = 128
TINY_BYTES = 2**14
"""Of a model with no external weights, and its inputs."""
PROBE = bytes.fromhex(
    "08083a5e0a1a0a01610a0162120179220d4d61744d756c496e74656765723a001201675a130a0161120e0a0c080212080a02"
    "08010a0208025a130a0162120e0a0c080312080a0208020a02080162130a0179120e0a0c080612080a0208010a02080142040a00100d"
)
"""The model `y = MatMulInteger(uint8[1,2] a, int8[2,1] b)`. onnx is too slow to import for it in every run."""


def build(model: Path, feeds: Feeds, settings: Settings) -> Program:
    if _is_tiny(model, feeds):
        settings = {**settings, "threads": 1}
    if not (_saturates() and _has_products(model)):
        return ort.build(model, feeds, settings)
    import onnx

    parsed = onnx.shape_inference.infer_shapes(onnx.load(model, "protobuf", load_external_data=False))
    _make_unsigned(parsed.graph, {})
    folder = [("session.model_external_initializers_file_folder_path", str(model.parent))]
    return ort.program_of(ort.open_session(parsed.SerializeToString(), {**settings, "config": folder}, PROVIDERS))


def _is_tiny(model: Path, feeds: Feeds) -> bool:
    """Whether starting a thread for each core would take longer than the run."""
    size = model.stat().st_size + sum(array.nbytes for array in feeds.values())
    return size < TINY_BYTES and b"location" not in model.read_bytes()


@cache
def _saturates() -> bool:
    feeds = {"a": np.full((1, 2), 255, np.uint8), "b": np.full((2, 1), 127, np.int8)}
    return bool(ort.open_session(PROBE, {}, PROVIDERS).run(None, feeds)[0].item() != 2 * 255 * 127)


def _has_products(model: Path) -> bool:
    with map_file(model) as data:
        return any(data.find(op.encode()) >= 0 for op in PRODUCTS)


def _make_unsigned(graph: "onnx.GraphProto", outer: dict[str, int]) -> None:
    """Adding 128 to the weights and to their zero point leaves the product as it is."""
    from onnx import TensorProto, helper, numpy_helper

    from opblame.converters.onnx_nodes import subgraphs

    types = outer | {value.name: value.type.tensor_type.elem_type for value in [*graph.input, *graph.value_info]}
    types |= {weight.name: weight.data_type for weight in graph.initializer}
    for node in list(graph.node):
        for body in subgraphs(node):
            _make_unsigned(body, types)
        if not (at := PRODUCTS.get(node.op_type)) or types.get(node.input[at.weights]) != TensorProto.INT8:
            continue
        node.input.extend([""] * (at.weights_zero + 1 - len(node.input)))
        if TensorProto.INT8 in (types.get(node.input[0]), at.zero and types.get(node.input[at.zero])):
            continue
        shift = f"{node.output[0]}:shift"
        graph.initializer.append(numpy_helper.from_array(np.array(SHIFT, np.int32), shift))
        for position in (at.weights, at.weights_zero):
            old, new = node.input[position], f"{shift}{position}"
            if old:
                graph.node.append(helper.make_node("Cast", [old], [f"{new}:wide"], to=TensorProto.INT32))
                graph.node.append(helper.make_node("Add", [f"{new}:wide", shift], [f"{new}:sum"]))
            graph.node.append(helper.make_node("Cast", [f"{new}:sum" if old else shift], [new], to=TensorProto.UINT8))
            node.input[position] = new
