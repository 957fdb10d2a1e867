"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import io
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from opblame import __version__
from opblame.arguments import add_verification_arguments
from opblame.converters.toolchains import ToolchainError
from opblame.service_commands import add_service_commands
from opblame.sweep_command import add_sweep_command
from opblame.toolchain_commands import add_toolchain_commands
from opblame.verifier.schema.errors import InputError


def make_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="opblame",
        description="Convert a model, run it beside a reference and name the operators that make it wrong.",
        epilog="Exit status: 0 pass, 1 fail, 2 bad usage or an unreadable file, 3 something could not be checked.",
    )
    parser.add_argument("--version", action="version", version=f"opblame {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    verify = commands.add_parser("verify", help="verify models on this machine")
    add_verification_arguments(verify)
    verify.add_argument("--baseline", type=Path, metavar="FILE", help="the --json of an earlier run, to compare with")
    verify.add_argument("-v", "--verbose", action="store_true", help="show the libraries' own logs")
    verify.set_defaults(run=_verify)

    commands.add_parser("doctor", help="list the targets that this machine can run").set_defaults(run=_doctor)
    add_sweep_command(commands)
    add_toolchain_commands(commands)
    add_service_commands(commands)
    return parser


def main(argv: list[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A log's encoding may lack a letter of a node's name.
    try:
        status: int = args.run(args)
    except (InputError, ToolchainError, OSError) as error:
        from opblame.terminal import complain

        complain(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
    return status


def _verify(args: Namespace) -> int:
    from opblame.verify_command import verify

    return verify(args)


def _doctor(_: Namespace) -> int:
    from opblame.verifier.execution.targets import survey

    states = survey()
    width = max(len(state.name) for state in states)
    for state in states:
        versions = ", ".join(f"{name} {version}" for name, version in state.versions.items())
        print(f"{state.name:{width}}  {'no ' if state.problem else 'yes'}  {state.problem or versions}")
    return 0
