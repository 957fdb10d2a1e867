"""Sets `fix` beside its peers: `python -m benchmarks.precision FOLDER PYTHON [MODEL:PRECISION...]`.

FOLDER is that of `zoo.quantised`. PYTHON is of a venv with nvidia-modelopt, onnxconverter-common and nncf.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.precision_peers import snr_db
from benchmarks.processes import Command, start
from opblame.verifier.execution.runner import Runner, outputs_of
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.fixing.precision.scaling import SCALED
from opblame.verifier.fixing.precision.sizes import Sizes
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.onnx_graph import load_graph
from opblame.verifier.graph.structure import Graph, Node
from opblame.verifier.judging.references import REFERENCES

BOUNDS = {"flan-t5:fp16": 57, "minilm:fp16": 57, "resnet:fp16": 57, "minilm:int8": 18, "resnet:int8": 31}
"""The mean `snr_db` that each tool is asked for."""
PEERS = {"fp16": ("autocast", "onnxconverter_common"), "int8": ("nncf",)}
TUNING = {"fp16": 2, "int8": 8}
UNSEEN = range(70, 100)
MOST_SECONDS = 300


def is_low(graph: Graph, node: Node) -> bool:
    makers = (getattr(graph.producer.get(name), "op", "") for name in node.inputs[:2])
    return floats.is_half(graph.dtype(node.outputs[0])) or all(op == "DequantizeLinear" for op in makers)


def judge(source: Path, result: Path, tuning: list[Path], unseen: list[Path]) -> str:
    """Each op is rounded, as on a GPU. The products of the result are known by their names."""
    with Workspace({}) as space:
        space.reuse_builds = True
        graphs = [load_graph(file, space.folder) for file in (source, result)]
        feeds = [space.store(dict(np.load(file))) for file in (*tuning, *unseen)]
        runners = [Runner(space, space.runtime(REFERENCES[0]), graph, wide=True, dynamic=True) for graph in graphs]
        outputs = [
            [outputs_of(each.run_untouched(fed))[each.graph.outputs[0]].array() for each in runners] for fed in feeds
        ]
        low = {
            node.name.removesuffix(SCALED)
            for node in graphs[1].nodes
            if node.op in ops.MATRIX and is_low(graphs[1], node)
        }
        share = Sizes.of(space, graphs[0], feeds[:1]).share_outside([n for n in graphs[0].nodes if n.name not in low])
        ratios = [snr_db(*pair) for pair in outputs]
        seen, rest = np.mean(ratios[: len(tuning)]), np.mean(ratios[len(tuning) :])
        return f"{seen:.1f} dB when tuning, {rest:.1f} dB unseen, {share:.1%} of the multiply-adds low"


def compare(folder: Path, python: Path, job: str, scratch: Path) -> None:
    (name, precision), bound = job.split(":"), BOUNDS[job]
    source, tuning = folder / f"{name}.onnx", [folder / name / f"{n}.npz" for n in range(TUNING[precision])]
    ours: Command = [
        "opblame",
        "fix",
        source,
        f"--precision={precision}",
        f"--require=snr_db>={bound}",
        "-o",
        "fix.onnx",
    ]
    commands = {"fix": [*ours, "--target=onnxruntime", *(f"--inputs={each}" for each in tuning)]}
    script = Path(__file__).with_name("precision_peers.py").absolute()
    commands |= {peer: [python, script, peer, source, f"{peer}.onnx", str(bound), *tuning] for peer in PEERS[precision]}
    for tool, command in commands.items():
        started, process = time.monotonic(), start(command, scratch)
        try:
            status = process.wait(MOST_SECONDS)
        except psutil.TimeoutExpired:
            process.kill()
            print(f"{job} at {bound} dB, {tool}: stopped after {MOST_SECONDS} s", flush=True)
            continue
        took, unseen = time.monotonic() - started, [folder / name / f"{n}.npz" for n in UNSEEN]
        outcome = f"exit status {status}" if status else judge(source, scratch / f"{tool}.onnx", tuning, unseen)
        print(f"{job} at {bound} dB, {tool}: {outcome}, in {took:.0f} s", flush=True)


if __name__ == "__main__":
    for each in sys.argv[3:] or BOUNDS:
        with tempfile.TemporaryDirectory() as temporary:
            compare(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute(), each, Path(temporary))
