"""The command line. Each command imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import io
import os
import sys

from opblame import __version__
from opblame.cli import doctor, fix, serve, submit, sweep, toolchain, verify, worker
from opblame.cli.arguments import Parser
from opblame.cli.crashes import CRASHED, report_crash
from opblame.converters.toolchains import ToolchainError
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.escaping import for_terminal

GC_THRESHOLDS = 250_000, 20, 100
"""Imports and graphs are many lasting objects, which Python's default would scan again and again."""


def make_parser() -> Parser:
    parser = Parser(
        prog="opblame",
        description="Convert a model, run it beside a reference and name the operators that make it wrong.",
        epilog="Exit status: 0 pass, 1 fail, 2 bad usage or an unreadable file, 3 something could not be checked, "
        "or opblame itself failed.",
    )
    parser.add_argument("--version", action="version", version=f"opblame {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (verify, fix, doctor, sweep, toolchain, submit, serve, worker):
        command.add_command(commands)
    return parser


def main(argv: list[str] | None = None) -> int:
    gc.set_threshold(*GC_THRESHOLDS)
    atexit.register(gc.freeze)  # Or they are scanned several times more, on the way out.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # Or numpy's idle threads spin while the children start.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A log's encoding may lack a letter of a node's name.
    try:
        args = make_parser().parse_args(argv)
        status: int = args.run(args)
    except (InputError, ToolchainError, OSError) as error:
        print(for_terminal(f"opblame: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        report_crash(error)
        return CRASHED
    return status
