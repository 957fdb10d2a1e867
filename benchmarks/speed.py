"""opblame beside its peers, as whole processes: `python -m benchmarks.speed FOLDER [PART...]`.

The parts are faults, export and tensorrt, and with peers that take minutes, reduce and verify_onnx_program.
`--peer PYTHON` names an environment with this project's torch, onnx-diagnostic, transformers, pandas and
ONNX Runtime 1.24, for `export`.
"""

import json
import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np
import onnx
from polygraphy.json import save_json

from benchmarks.planting import three_faults
from benchmarks.processes import Command, Steps, compile_source, seconds, side_by_side
from benchmarks.real_models import fetch, inputs_for

RUN_ONNX = """
import sys, numpy, onnxruntime
for path in sys.argv[1:]:
    onnxruntime.InferenceSession(path).run(None, dict(numpy.load("inputs.npz")))
"""
LOAD_PROGRAM = """
import sys, numpy, torch
program = torch.export.load(sys.argv[1])
inputs = tuple(map(torch.from_numpy, numpy.load("inputs.npz").values()))
exported = torch.onnx.export(program, verbose=False)
"""
RUN_EXPORT = LOAD_PROGRAM + "program.module()(*inputs), exported(*inputs)"
PEER_EXPORT = f"""{LOAD_PROGRAM}
from torch.onnx.verification import verify_onnx_program
verify_onnx_program(exported, inputs, compare_intermediates=True)
"""
RUN_ALIGNED = f"""{LOAD_PROGRAM}
from onnx_diagnostic.reference import OnnxruntimeEvaluator
from onnx_diagnostic.torch_onnx.sbs import run_aligned
rows = run_aligned(program, exported.model_proto, OnnxruntimeEvaluator, inputs, use_tensor=True, exc=False)
assert sum(row.err_abs is not None for row in rows) > 100
"""
BUILD = """
import sys, tensorrt_rtx as trt
logger = trt.Logger()
builder = trt.Builder(logger)
network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
parser = trt.OnnxParser(network, logger)
assert parser.parse_from_file(sys.argv[1])
config, profile = builder.create_builder_config(), builder.create_optimization_profile()
for index in range(network.num_inputs):
    profile.set_shape(network.get_input(index).name, (2, 32), (2, 32), (2, 32))
config.add_optimization_profile(profile)
assert builder.build_serialized_network(network, config)
"""
VERIFY: Command = ["opblame", "verify", "--inputs=inputs.npz", "--json=report.json"]


def faults(args: Namespace, folder: Path) -> None:
    source = fetch(args.folder, "minilm.onnx")
    model = onnx.load(source)
    planted = three_faults(model)
    onnx.save(model, folder / "faulty.onnx")
    np.savez(folder / "inputs.npz", **inputs_for(source))  # type: ignore[arg-type]
    save_json([inputs_for(source)], str(folder / "inputs.json"))
    verify: Steps = [([*VERIFY, source, "--converted=faulty.onnx", "--target=onnxruntime"], 1)]

    run: Command = ["polygraphy", "run", "--onnxrt", "--atol=1e-4"]
    everything: Command = [*run, "--load-inputs=inputs.json", "--onnx-outputs", "*"]
    save: Command = [*everything, "--save-outputs=golden.json", source]
    compare: Command = [*everything, "--load-outputs", "golden.json", "--model-type=onnx", "faulty.onnx"]
    shapes = [f"{name}:[2,32]" for name in inputs_for(source)]
    sanitize: Command = ["polygraphy", "surgeon", "sanitize", "faulty.onnx", "-o", "folded.onnx", "--fold-constants"]
    check: Command = [
        "polygraphy",
        "run",
        "polygraphy_debug.onnx",
        *run[2:],
        "--load-inputs=all.json",
        "--load-outputs=golden.json",
    ]
    reduce: Command = ["polygraphy", "debug", "reduce", "folded.onnx", "-o", "reduced.onnx", "--mode=bisect"]
    steps: Steps = [
        (save, 0),
        ([*sanitize, "--override-input-shapes", *shapes], 0),
        (["polygraphy", "data", "merge", "inputs.json", "golden.json", "-o", "all.json"], 0),
        ([*reduce, "--load-inputs=all.json", "--check", *check], 0),
    ]
    floor: Steps = [(["python", "-c", RUN_ONNX, source, "faulty.onnx"], 0)]
    ours, *theirs = side_by_side(folder, verify, [(save, 0), (compare, 1)], floor)
    findings = json.loads((folder / "report.json").read_text())["findings"]
    if [finding["nodes"] for finding in findings] != [[name] for name in planted]:
        raise SystemExit(f"opblame did not name exactly the three faults: {findings}")
    peers = dict(zip(("Polygraphy, all outputs", "floor: load and run both models"), theirs, strict=True))
    if "reduce" in args.parts:
        peers["Polygraphy, debug reduce"] = seconds(folder, *steps, runs=1)
    _show("Three faults in MiniLM", ours, peers)


def export(args: Namespace, folder: Path) -> None:
    """Each side loads the program, exports it and compares."""
    program = fetch(args.folder, "minilm_t.pt2")
    np.savez(folder / "inputs.npz", **inputs_for(program))  # type: ignore[arg-type]
    sides: dict[str, Steps] = {"floor: load, export and run both": [(["python", "-c", RUN_EXPORT, program], 0)]}
    if args.peer:
        sides["run_aligned"] = [([args.peer.absolute(), "-c", RUN_ALIGNED, program], 0)]
    ours, *theirs = side_by_side(folder, [([*VERIFY, program, "--target=onnxruntime"], 0)], *sides.values())
    peers = dict(zip(sides, theirs, strict=True))
    if "verify_onnx_program" in args.parts:
        peers["verify_onnx_program"] = seconds(folder, (["python", "-c", PEER_EXPORT, program], 0), runs=1)
    _show("MiniLM's export", ours, peers)


def tensorrt(args: Namespace, folder: Path) -> None:
    source = fetch(args.folder, "minilm.onnx")
    np.savez(folder / "inputs.npz", **inputs_for(source))  # type: ignore[arg-type]
    ours, theirs = side_by_side(
        folder, [([*VERIFY, source, "--target=tensorrt-network"], 0)], [(["python", "-c", BUILD, source], 0)]
    )
    _show("MiniLM on tensorrt-network", ours, {"NVIDIA's parse and build": theirs})


def _show(title: str, ours: float, peers: dict[str, float]) -> None:
    print(f"{title}: opblame takes {ours:.1f} s", flush=True)
    for name, theirs in peers.items():
        print(f"  {name:36} {theirs:6.1f} s   ratio {ours / theirs:.2f}", flush=True)


def main() -> None:
    parts = {faults: {"faults", "reduce"}, export: {"export", "verify_onnx_program"}, tensorrt: {"tensorrt"}}
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda name: Path(name).absolute(), help="where the models are kept")
    parser.add_argument("parts", metavar="PART", nargs="*", default=[part for each in parts.values() for part in each])
    parser.add_argument("--peer", type=Path, metavar="PYTHON")
    args = parser.parse_args()
    compile_source()
    with tempfile.TemporaryDirectory() as scratch:
        print(f"opblame --help: {seconds(Path(scratch), (['opblame', '--help'], 0), runs=9):.2f} s")
        for benchmark, names in parts.items():
            if not names.isdisjoint(args.parts):
                benchmark(args, Path(scratch))


if __name__ == "__main__":
    main()
