"""The arguments that commands share. Imports nothing heavy, so that `--help` is quick."""

import sys
from argparse import ArgumentParser, _SubParsersAction
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

CONFIG_NAME = "opblame.toml"
DEFAULT_PORT = 8000


class Parser(ArgumentParser):
    """A command's parser may put off adding its arguments until the command is chosen. Options take pydantic."""

    add_arguments: Callable[[ArgumentParser], None] | None = None

    def parse_known_args(self, *args: Any, **keywords: Any) -> Any:
        if add_arguments := self.add_arguments:
            self.add_arguments = None
            add_arguments(self)
        return super().parse_known_args(*args, **keywords)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        try:
            return super().parse_args(args, namespace)
        except SystemExit as ended:
            if ended.code:
                from opblame.cli.destinations import discard_named

                discard_named(sys.argv[1:] if args is None else list(args))
            raise


Commands: TypeAlias = "_SubParsersAction[Parser]"


def add_data_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, metavar="DIR", help="default: OPBLAME_DATA, or ./opblame-data")


def add_verification_arguments(parser: ArgumentParser) -> None:
    from opblame.cli.option_flags import add_option_flags

    add = parser.add_argument
    add(
        "model",
        type=Path,
        nargs="?",
        metavar="MODEL",
        help=f"an ONNX, .pt2, TorchScript or Paddle model (default: all in {CONFIG_NAME})",
    )
    add("--config", type=Path, metavar="FILE", help=f"models, settings and waivers (with no MODEL: ./{CONFIG_NAME})")
    add("--converted", type=Path, metavar="FILE", help="an ONNX file that you made from MODEL, to check against it")
    add("--engine", "--loadEngine", type=Path, metavar="FILE", help="a TensorRT engine that you built from MODEL")
    add(
        "--inputs",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help=".npz, .npy, .safetensors, .pt, .json, a test_data_set_N folder, or a folder or glob of these; "
        "may be repeated (default: generated)",
    )
    add_option_flags(parser)

    add = parser.add_argument_group("gate").add_argument
    add(
        "--fail-on",
        choices=["error", "new"],
        default="error",
        help="any error, or only one that the baseline lacks (default: error)",
    )
    add("--baseline", type=Path, metavar="FILE", help="the --json of an earlier run, to compare with")
    add("--name", help="what waivers and baselines know MODEL by (default: its file's name)")

    add = parser.add_argument_group("files to write").add_argument
    add("--json", type=Path, metavar="FILE", help="the whole report")
    add("--junit", type=Path, metavar="FILE", help="JUnit XML, for a CI server's list of tests")
    add("--markdown", type=Path, metavar="FILE", help="a summary that fits a pull request's comment")
    add("--html", type=Path, metavar="FILE", help="a page that needs no other file")
    add("--repro", type=Path, metavar="DIR", help="a reproducer for each finding")
    add("--shareable-only", action="store_true", help="of the reproducers, only those without your weights and data")
    add(
        "--save-engine",
        "--saveEngine",
        type=Path,
        metavar="FILE",
        help="the engine, if tensorrt and the stages before it pass",
    )
