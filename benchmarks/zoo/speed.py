"""Times the zoo on ONNX Runtime against the floor: `python -m benchmarks.zoo.speed FOLDER [NAME...]`."""

import statistics
import tempfile
from pathlib import Path

from benchmarks.processes import Command, Steps, compile_source, side_by_side
from benchmarks.zoo.build import build, parser
from benchmarks.zoo.catalogue import MODELS, ZOO, Entry

FLOOR = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
for file in sys.argv[2:]:
    session.run(None, dict(numpy.load(file)))
"""
PASS_OR_INCOMPLETE = (0, 3)
"""Generated inputs may leave a branch untaken."""


def measure(folder: Path, entry: Entry, scratch: Path, runs: int, generates: bool) -> tuple[float, float | None]:
    """With given inputs over the floor, and with generated ones over that."""
    model, inputs = entry.file(folder), entry.inputs(folder)
    model.read_bytes()  # Neither side is to wait for the disk.
    verify: Command = ["opblame", "verify", model, "--target=onnxruntime"]
    sides: list[Steps] = [
        [(["python", "-c", FLOOR, model, *inputs], 0)],
        [([*verify, *(f"--inputs={file}" for file in inputs)], 0)],
        [(verify, PASS_OR_INCOMPLETE)],
    ]
    floor, given, *rest = side_by_side(scratch, *sides[: 3 if generates else 2], runs=runs)
    line = f"{entry.name:16} floor {floor:5.2f} s   given {given:6.2f} s, {given / floor:4.1f} times"
    generated = rest[0] if rest else None
    print(
        line + (f"   generated {generated:6.2f} s, {generated / given:4.1f} times that" if generated else ""),
        flush=True,
    )
    return given / floor, generated and generated / given


def main() -> None:
    arguments = parser(__doc__)
    arguments.set_defaults(entries=[ZOO[name] for name in MODELS])
    arguments.add_argument("--runs", type=int, default=3, help="of each command, of which the median counts")
    arguments.add_argument("--given-only", action="store_true", help="leave out the runs with generated inputs")
    args = arguments.parse_args()
    compile_source()
    ratios = []
    with tempfile.TemporaryDirectory() as scratch:
        for entry in args.entries:
            build(args.folder, entry)
            ratios.append(measure(args.folder.absolute(), entry, Path(scratch), args.runs, not args.given_only))
    for title, column in zip(
        ("Given inputs, over the floor", "Generated, over given"), zip(*ratios, strict=True), strict=True
    ):
        if all(column):
            print(f"{title}: geometric mean {statistics.geometric_mean(column):.2f}, at most {max(column):.1f}")


if __name__ == "__main__":
    main()
