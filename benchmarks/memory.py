"""Peak memory over all processes: `python -m benchmarks.memory FOLDER [activations] [language_model] [node_count]`."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.language_model import Config, write
from benchmarks.processes import Command, compile_source, peak_bytes, seconds
from benchmarks.real_models import fetch, inputs_for
from benchmarks.speed import RUN_ONNX

VERIFY: Command = ["opblame", "verify", "--inputs=inputs.npz", "--target=onnxruntime"]
MB = 2**20


def activations(models: Path, folder: Path) -> None:
    source = fetch(models, "minilm.onnx")
    for batch in (2, 20):
        inputs = {name: np.tile(array, (batch // 2, 8)) for name, array in inputs_for(source).items()}
        np.savez(folder / "inputs.npz", **inputs)  # type: ignore[arg-type]
        largest = 2 * batch * 12 * 256 * 256 * 4  # The attention scores, once as input and once as output.
        peak = peak_bytes(folder, [*VERIFY, source]) / MB
        alone = peak_bytes(folder, ["python", "-c", RUN_ONNX, source]) / MB
        print(f"MiniLM at {batch}x256: {peak:.0f} MB; largest op {largest / MB:.0f}; ONNX Runtime alone {alone:.0f}")


def language_model(_: Path, folder: Path) -> None:
    """A prompt, and then a token on the cache that the prompt leaves."""
    parameters = write(folder / "llama.onnx", Config())
    np.savez(folder / "inputs.npz", input_ids=np.random.default_rng(0).integers(0, Config.vocabulary, (1, 16)))
    size, started = (folder / "llama.data").stat().st_size, time.monotonic()
    peak = peak_bytes(folder, [*VERIFY, "llama.onnx", "--steps=2"])
    print(
        f"A Llama of {parameters / 1e9:.2f} billion parameters and {size / MB:.0f} MB, two steps: {peak / MB:.0f} MB,",
        f"{peak / size:.2f} times its size, in {time.monotonic() - started:.0f} s",
        flush=True,
    )


def node_count(_: Path, folder: Path) -> None:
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
    compile_source()
    for benchmark in (activations, language_model, node_count):
        if benchmark.__name__ in sys.argv[2:] or not sys.argv[2:]:
            with tempfile.TemporaryDirectory() as scratch:
                benchmark(Path(sys.argv[1]).absolute(), Path(scratch))
