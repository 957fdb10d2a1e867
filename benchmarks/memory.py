"""Peak memory over all processes, and how time grows with the graph: `python -m benchmarks.memory FOLDER`."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.processes import Command, peak_bytes, seconds
from benchmarks.real_models import fetch, inputs_for
from benchmarks.speed import RUN_ONNX

VERIFY: Command = ["opblame", "verify", "--inputs=inputs.npz", "--target=onnxruntime"]
MB = 2**20
WIDTH = 4096
LARGE_LAYERS = 36


def activations(models: Path, folder: Path) -> None:
    source = fetch(models, "minilm.onnx")
    for batch in (2, 20):
        inputs = {name: np.tile(array, (batch // 2, 8)) for name, array in inputs_for(source).items()}
        np.savez(folder / "inputs.npz", **inputs)  # type: ignore[arg-type]
        largest = 2 * batch * 12 * 256 * 256 * 4  # The attention scores, once as input and once as output.
        peak = peak_bytes(folder, [*VERIFY, source]) / MB
        alone = peak_bytes(folder, ["python", "-c", RUN_ONNX, source]) / MB
        print(f"MiniLM at {batch}x256: {peak:.0f} MB; largest op {largest / MB:.0f}; ONNX Runtime alone {alone:.0f}")


def large_model(folder: Path) -> None:
    random, weights = np.random.default_rng(0), []
    with (folder / "large.data").open("wb") as data:
        for layer in range(LARGE_LAYERS):
            weight = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=[WIDTH, WIDTH])
            weight.data_location = TensorProto.EXTERNAL
            for key, value in (("location", "large.data"), ("offset", data.tell()), ("length", 4 * WIDTH**2)):
                weight.external_data.add(key=key, value=str(value))
            (random.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)).tofile(data)
            weights.append(weight)
    _save_stack(folder, weights, WIDTH)
    size, peak = (folder / "large.data").stat().st_size, peak_bytes(folder, [*VERIFY, "stack.onnx"])
    print(f"A model of {size / MB:.0f} MB: {peak / MB:.0f} MB, {peak / size:.2f} times its size", flush=True)


def node_count(folder: Path) -> None:
    random, times = np.random.default_rng(0), {}
    for nodes in (2000, 20000):
        arrays = (np.linalg.qr(random.standard_normal((16, 16)))[0].astype(np.float32) for _ in range(nodes // 2))
        _save_stack(folder, [onnx.numpy_helper.from_array(array, f"w{n}") for n, array in enumerate(arrays)], 16)
        times[nodes] = seconds(folder, ([*VERIFY, "stack.onnx"], 0), runs=1)
    print(
        f"2,000 nodes: {times[2000]:.1f} s; 20,000 nodes: {times[20000]:.1f} s; ratio {times[20000] / times[2000]:.1f}"
    )


def _save_stack(folder: Path, weights: list[TensorProto], width: int) -> None:
    nodes = []
    for layer, weight in enumerate(weights):
        nodes.append(helper.make_node("MatMul", [f"x{layer}", weight.name], [f"h{layer}"], f"dense{layer}"))
        nodes.append(helper.make_node("Tanh", [f"h{layer}"], [f"x{layer + 1}"], f"tanh{layer}"))
    first, last = (helper.make_tensor_value_info(f"x{at}", TensorProto.FLOAT, [4, width]) for at in (0, len(weights)))
    graph = helper.make_graph(nodes, "stack", [first], [last], weights)
    onnx.save(
        helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)]), folder / "stack.onnx"
    )
    np.savez(folder / "inputs.npz", x0=np.random.default_rng(1).standard_normal((4, width), np.float32))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        activations(Path(sys.argv[1]).absolute(), Path(scratch))
        large_model(Path(scratch))
        node_count(Path(scratch))
