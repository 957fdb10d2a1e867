"""Time and memory of a data set: `python -m benchmarks.data_sets FOLDER [NAME...]`, on `zoo.quantised`'s folder."""

import sys
import tempfile
from itertools import cycle, islice
from pathlib import Path

from benchmarks.processes import Command, peak_bytes, seconds
from benchmarks.zoo.catalogue import INT8

COUNTS = (1, 100, 1000)
PLAIN = """
import pathlib, sys, numpy, onnxruntime
sessions = [onnxruntime.InferenceSession(file) for file in sys.argv[2:]]
for session in sessions:
    for file in pathlib.Path(sys.argv[1]).iterdir():
        session.run(None, dict(numpy.load(file)))
"""


def measure(folder: Path, name: str, scratch: Path) -> None:
    source, converted = folder / f"{INT8[name]}.onnx", folder / f"{name}.onnx"
    for count in COUNTS:
        (scratch / str(count)).mkdir()
        for number, file in enumerate(islice(cycle(sorted((folder / INT8[name]).iterdir())), count)):
            (scratch / str(count) / f"{number}.npz").symlink_to(file)

    def verify(count: int) -> Command:
        return ["opblame", "verify", source, "--converted", converted, "--inputs", str(count), "--target=onnxruntime"]

    one, all_of_them = (seconds(scratch, (verify(count), 0), runs=1) for count in (1, 1000))
    plain = seconds(scratch, (["python", "-c", PLAIN, "1000", source, converted], 0), runs=1)
    ratio = (all_of_them - one) / plain
    print(f"{name}: 1,000 samples {all_of_them:.1f} s, one {one:.1f} s, plain runs {plain:.1f} s: {ratio:.2f} times")
    few, many = (peak_bytes(scratch, verify(count)) / 2**20 for count in (100, 1000))
    print(f"{name}: {many:.0f} MB for 1,000 samples, {few:.0f} MB for 100: {many / few:.2f} times", flush=True)


if __name__ == "__main__":
    for each in sys.argv[2:] or INT8:
        with tempfile.TemporaryDirectory() as temporary:
            measure(Path(sys.argv[1]).absolute(), each, Path(temporary))
