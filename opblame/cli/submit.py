"""`opblame submit`: what `opblame verify` does, done by a server."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from opblame.cli.arguments import DEFAULT_PORT, Commands, add_verification_arguments


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("submit", help="verify models on a server, with the token in OPBLAME_TOKEN")
    parser.add_arguments = _add_arguments
    parser.set_defaults(run=_submit)


def _add_arguments(parser: ArgumentParser) -> None:
    add_verification_arguments(parser)
    parser.add_argument(
        "--server",
        metavar="URL",
        default=os.environ.get("OPBLAME_SERVER") or f"http://127.0.0.1:{DEFAULT_PORT}",
        help="default: OPBLAME_SERVER, or that of `opblame serve` on this machine",
    )
    parser.add_argument("--fix", action="store_true", help="repair the model as `opblame fix` does")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="with --fix, the ONNX file to write")
    parser.add_argument("--project", metavar="NAME", help="for the admin token; any other has its own")
    parser.add_argument("-v", "--verbose", action="store_true", help="show each request")
    origin = parser.add_argument_group("origin", "Each defaults to what GitHub Actions or GitLab CI says.")
    origin.add_argument("--repository", metavar="OWNER/NAME")
    origin.add_argument("--commit", metavar="SHA")
    origin.add_argument("--branch", metavar="NAME")
    origin.add_argument("--pull-request", type=int, metavar="NUMBER")
    origin.add_argument("--from-fork", action="store_const", const=True, help="its own waivers do not count")
    origin.add_argument("--default-branch", metavar="NAME", help="the model's last run there is the baseline")


def _submit(args: Namespace) -> int:
    from opblame.cli.remote_runs import run_remote

    return run_remote(args)
