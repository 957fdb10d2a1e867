"""The arguments that commands share. Imports nothing heavy, so that `--help` is quick."""

from argparse import ArgumentParser, Namespace, _SubParsersAction
from pathlib import Path
from typing import TypeAlias

Commands: TypeAlias = "_SubParsersAction[ArgumentParser]"

CONFIG_NAME = "opblame.toml"
DEFAULT_PORT = 8000


def add_data_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, metavar="DIR", help="default: OPBLAME_DATA, or ./opblame-data")


def add_verification_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "model",
        type=Path,
        nargs="?",
        metavar="MODEL",
        help=f"an ONNX, .pt2, TorchScript or Paddle model (default: all in {CONFIG_NAME})",
    )
    add("--config", type=Path, metavar="FILE", help=f"models, settings and waivers (with no MODEL: ./{CONFIG_NAME})")
    add(
        "--target",
        action="append",
        metavar="T",
        help="onnxruntime, openvino, tensorrt, tensorrt-network, onnxruntime-cuda, torch-cuda, torch-tensorrt, "
        "torch-tensorrt-network or a plugin's; T@NAME runs it in a toolchain; may be repeated "
        "(default: onnxruntime, and the TensorRT target that the machine can complete)",
    )
    add("--source-toolchain", metavar="NAME", help="the toolchain in which MODEL's framework and exporter run")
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

    add = parser.add_argument_group("gate").add_argument
    add(
        "--fail-on",
        choices=["error", "new"],
        default="error",
        help="any error, or only one that the baseline lacks (default: error)",
    )
    add("--name", help="what waivers and baselines know MODEL by (default: its file's name)")

    add = parser.add_argument_group("files to write").add_argument
    add("--json", type=Path, metavar="FILE", help="the whole report")
    add("--junit", type=Path, metavar="FILE", help="JUnit XML, for a CI server's list of tests")
    add("--markdown", type=Path, metavar="FILE", help="a summary that fits a pull request's comment")
    add("--html", type=Path, metavar="FILE", help="a page that needs no other file")
    add("--repro", type=Path, metavar="DIR", help="a reproducer for each finding")
    add("--save-engine", type=Path, metavar="FILE", help="the engine, if the tensorrt target passes")


def option_flags(args: Namespace) -> dict[str, object]:
    """The verification's options that were given as flags."""
    from opblame.verifier.schema.options import parse_shapes

    plain = ("precision", "seed", "atol", "rtol", "search_seconds", "source_toolchain")
    values = {name: getattr(args, name) for name in plain}
    values |= {"targets": args.target, "shapes": parse_shapes(args.shape) or None, "edges": args.edges or None}
    return {name: value for name, value in values.items() if value is not None}
