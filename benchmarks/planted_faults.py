"""How many planted faults are named, and how many innocent nodes: `python -m benchmarks.planted_faults FOLDER`."""

import argparse
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import opblame
from benchmarks.planting import Planter, scramble_names
from benchmarks.real_models import fetch, inputs_for

MODELS = ("minilm.onnx", "resnet.onnx", "minilm_t.onnx", "gpt2.onnx")


def is_proven_upstream(finding: opblame.Finding, folder: Path) -> bool:
    """A planted change can expose a fault in ONNX Runtime. Its reproducer must fail, and pass with no optimiser."""
    if finding.target != "onnxruntime":
        return False
    script = folder / finding.reproducer / "repro.py"
    plain = script.with_name("plain.py")
    plain.write_text(script.read_text().replace("ORT_ENABLE_ALL", "ORT_DISABLE_ALL"))
    return [subprocess.run([sys.executable, each], capture_output=True).returncode for each in (script, plain)] == [
        1,
        0,
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the real models are kept")
    parser.add_argument("--copies", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first copy's seed")
    args = parser.parse_args()
    planted: Counter[str] = Counter()
    found: Counter[str] = Counter()
    named = innocent = upstream = 0
    for seed in range(args.first, args.first + args.copies):
        random = np.random.default_rng(seed)
        source = fetch(args.folder, MODELS[seed % len(MODELS)])
        model = onnx.load(source)
        faults = Planter(model, random).plant(int(random.integers(1, 4)))
        if renamed := seed // len(MODELS) % 2:
            scramble_names(model)
        with tempfile.TemporaryDirectory() as scratch:
            onnx.save(model, copy := Path(scratch, "copy.onnx"))
            report = opblame.verify(source, inputs_for(source), ["onnxruntime"], converted=copy, repro=scratch)
            errors = [finding for finding in report.findings if finding.severity == "error"]
            real = [finding for finding in errors if is_proven_upstream(finding, Path(scratch))]
        upstream += len(real)
        blamed = {node for finding in errors if finding not in real for node in finding.nodes}
        planted.update(faults.values())
        found.update(kind for node, kind in faults.items() if node in blamed)
        named += len(blamed)
        innocent += len(blamed - faults.keys())
        missed = {node: kind for node, kind in faults.items() if node not in blamed}
        label = f"{seed} {source.name}{' renamed' * renamed} {report.seconds} s"
        print(
            f"{label}: missed {missed}, innocent {sorted(blamed - faults.keys())}",
            flush=True,
        )
    for kind, count in planted.most_common():
        print(f"{kind:30} {found[kind]} of {count}")
    print(f"Named {found.total()} of {planted.total()} faults. Of the {named} nodes named, {innocent} were innocent.")
    print(f"Besides, {upstream} findings were faults of ONNX Runtime's optimiser on a copy, each proven.")
    return 0 if found.total() >= 0.98 * planted.total() and innocent <= 0.02 * named else 1


if __name__ == "__main__":
    sys.exit(main())
