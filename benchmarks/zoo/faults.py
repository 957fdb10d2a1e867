"""Plants five faults in each model of the zoo: `python -m benchmarks.zoo.faults FOLDER [NAME...]`.

For a copy, they are planted in its original, which then goes through the optimiser.
"""

import sys
import tempfile
import zlib
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import opblame
from benchmarks.planted_faults import is_proven_upstream
from benchmarks.planting import Planter, graphs
from benchmarks.zoo.build import build, optimise, parser
from benchmarks.zoo.catalogue import ZOO, Entry

FAULTS = 5


def check(folder: Path, entry: Entry, seed: int) -> Counter[str]:
    source = ZOO[entry.original or entry.name].file(folder)
    model = onnx.load(source)
    faults = Planter(model, np.random.default_rng([seed, zlib.crc32(entry.name.encode())])).plant(FAULTS)
    with tempfile.TemporaryDirectory() as scratch:
        copy = _ship(folder, entry, model, Path(scratch))
        report = opblame.verify(source, entry.inputs(folder), ["onnxruntime"], converted=copy, repro=scratch)
        errors = [f for f in report.findings if f.severity == "error" and not is_proven_upstream(f, Path(scratch))]
    blamed = {path for finding in errors for path in finding.paths}
    idle = [path for path in faults if path not in blamed and _has_no_effect(folder, entry, model, path)]
    missed = {path: kind for path, kind in faults.items() if path not in blamed and path not in idle}
    innocent = sorted(blamed - faults.keys())
    print(f"{entry.name} in {report.seconds:.0f} s: missed {missed}, innocent {innocent}, no effect {idle}", flush=True)
    return Counter(
        planted=len(faults) - len(idle), idle=len(idle), missed=len(missed), named=len(blamed), innocent=len(innocent)
    )


def _ship(folder: Path, entry: Entry, model: onnx.ModelProto, scratch: Path) -> Path:
    onnx.save(model, planted := scratch / "planted.onnx")
    if not entry.tool:
        return planted
    optimise(folder, entry.tool, planted, scratch / "optimised.onnx")
    return scratch / "optimised.onnx"


def _has_no_effect(folder: Path, entry: Entry, faulty: onnx.ModelProto, path: str) -> bool:
    """Whether that fault alone changes no bit of any output. An optimiser's fusion may ignore a wrong attribute."""
    model = onnx.load(ZOO[entry.original or entry.name].file(folder))
    right, wrong = (
        next(node for prefix, graph in graphs(each.graph) for node in graph.node if prefix + node.name == path)
        for each in (model, faulty)
    )
    right.CopyFrom(wrong)
    added = faulty.graph.initializer[len(model.graph.initializer) :]
    model.graph.initializer.extend(weight for weight in added if weight.name in wrong.input)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with tempfile.TemporaryDirectory() as scratch:
        files = entry.file(folder), _ship(folder, entry, model, Path(scratch))
        sessions = [onnxruntime.InferenceSession(file, options) for file in files]
    runs = [[session.run(None, dict(np.load(file))) for session in sessions] for file in entry.inputs(folder)]
    return all(np.array_equal(want, got) for run in runs for want, got in zip(*run, strict=True))


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--seed", type=int, default=0)
    args = arguments.parse_args()
    total: Counter[str] = Counter()
    for entry in args.entries:
        build(args.folder, entry)
        total += check(args.folder, entry, args.seed)
    print(f"Named {total['planted'] - total['missed']} of {total['planted']} faults.", end=" ")
    print(f"Of the {total['named']} nodes named, {total['innocent']} were innocent.")
    print(f"Besides, {total['idle']} planted changes had no effect.")
    return 0 if total["missed"] <= 0.05 * total["planted"] and total["innocent"] <= 0.05 * total["named"] else 1


if __name__ == "__main__":
    sys.exit(main())
