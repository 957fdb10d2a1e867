"""The arguments that `verify` and `submit` share. Imports nothing heavy, so that `--help` is quick."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opblame.verifier.options import Options
    from opblame.verifier.report import Report


def add_verification_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an .onnx or .pt2 file")
    add(
        "--target",
        action="append",
        metavar="T",
        help="onnxruntime, openvino, tensorrt, tensorrt-network, onnxruntime-cuda or torch-cuda; may be repeated "
        "(default: onnxruntime, and the TensorRT target that the machine can complete)",
    )
    add("--converted", type=Path, metavar="FILE", help="an ONNX file that you made from MODEL, to check against it")
    add(
        "--inputs",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help=".npz, .npy, .safetensors, .pt, Polygraphy .json or a test_data_set_N folder; may be repeated "
        "(default: generated)",
    )
    add("--shape", action="append", default=[], metavar="NAME=DIMS", help="a size for generated inputs: ids=2x32")
    add("--precision", choices=["fp32", "tf32", "fp16", "bf16"], help="convert to this precision (default: fp32)")
    add("--edges", action="store_true", help="probe edge values even though --inputs are given")
    add("--seed", type=int, help="seed of the generated inputs (default: 0)")
    add("--atol", type=float, help="judge the model's outputs by this absolute tolerance, not the derived one")
    add("--rtol", type=float, help="likewise, relative to each expected value")
    add("--search-seconds", type=float, metavar="S", help="time per target for narrowing fused faults (default: 120)")
    add("--json", type=Path, metavar="FILE", help="write the report here")
    add("--repro", type=Path, metavar="DIR", help="write a reproducer for each finding here")
    add("--save-engine", type=Path, metavar="FILE", help="keep the engine, if the tensorrt target passes")


def options_from(args: Namespace) -> "Options":
    from opblame.verifier.options import make_options, parse_shapes

    return make_options(
        targets=args.target,
        precision=args.precision,
        shapes=parse_shapes(args.shape),
        edges=args.edges,
        seed=args.seed,
        atol=args.atol,
        rtol=args.rtol,
        search_seconds=args.search_seconds,
    )


def conclude(report: "Report", args: Namespace) -> int:
    """Print the report, write the files asked for, and return the exit status."""
    from opblame import terminal
    from opblame.verifier.report import EXIT_STATUS

    terminal.show(report)
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(report.model_dump_json(indent=1), encoding="utf-8")
    return EXIT_STATUS[report.verdict]
