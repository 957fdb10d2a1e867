"""`opblame fix`: hands back a model that works."""

import shlex
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from opblame.cli.arguments import Commands
from opblame.verifier.schema.errors import InputError

if TYPE_CHECKING:
    from opblame.cli.plan import Plan

EPILOG = (
    "Exit status: 0 the file was written and passes, 1 a fault remains, 2 bad usage or an unreadable file, "
    "3 something could not be checked."
)


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("fix", help="rewrite what is wrong, and write a model that passes", epilog=EPILOG)
    parser.add_arguments = _add_arguments
    parser.set_defaults(run=_fix, name=None, repro=None, save_engine=None, engine=None)


def _add_arguments(parser: ArgumentParser) -> None:
    from opblame.cli.option_flags import add_option_flags

    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX, .pt2, TorchScript or Paddle model")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the ONNX file to write, if it passes")
    add("--converted", type=Path, metavar="FILE", help="an ONNX file that you made from MODEL, to repair")
    add("--inputs", action="append", default=[], type=Path, metavar="FILE", help="as for verify; may be repeated")
    add("--config", type=Path, metavar="FILE", help="an opblame.toml from which to take the settings for MODEL")
    add_option_flags(parser)
    add("--json", type=Path, metavar="FILE", help="the changes, what was tried, and the reports before and after")
    add("-v", "--verbose", action="store_true", help="show the libraries' own logs")


def _fix(args: Namespace) -> int:
    from opblame.ci.gate import STATUS
    from opblame.cli.destinations import discard
    from opblame.cli.plan import make_plan
    from opblame.cli.signals import Signals
    from opblame.verifier.fixing.files import check_destinations, destinations
    from opblame.verifier.fixing.loop import fix_files
    from opblame.verifier.sources.formats import external_files
    from opblame.views.fix import render
    from opblame.views.terminal import Progress, write
    from opblame.workers.sandbox.local import confiner

    check, *others = make_plan(args).checks
    if others:
        raise InputError(
            f"{args.config} lists {args.model} more than once, and fix writes one file. Use flags instead."
        )
    if args.config:
        check_destinations(destinations(args.output), [], [args.config])
    if args.json:
        if args.json.resolve() in (path.resolve() for path in destinations(args.output)):
            raise InputError(f"--json {args.json} would overwrite another file of this command. Choose another name.")
        check_destinations([args.json], [check.model, check.converted], [*check.inputs, args.config])
        args.json.parent.mkdir(parents=True, exist_ok=True)
        discard(args.json)
    with Signals() as signals, Progress() as progress:
        fix = fix_files(
            check.model,
            check.options,
            args.output,
            inputs=check.inputs,
            converted=check.converted,
            progress=progress,
            verbose=args.verbose,
            confine=confiner([check.model, check.converted], external_files),
            stop=signals.stop,
        )
    write(sys.stdout, f"{render(fix)}\n")
    if args.json:
        args.json.write_text(fix.model_dump_json(indent=1), encoding="utf-8")
    return signals.status or STATUS[fix.verdict]


def suggest(args: Namespace, plan: "Plan") -> None:
    """Ends a failing `verify` of one model with the command to try."""
    from opblame.converters.specs import declared
    from opblame.verifier.schema.escaping import for_terminal
    from opblame.verifier.schema.option_fields import OPTION_FIELDS

    check, *others = plan.checks
    if others or any(declared(name).takes != "onnx" for name in check.options.targets):
        return
    words = ["opblame", "fix", args.model or check.model]
    words += ["--config", plan.config] if plan.config else []
    words += ["--converted", args.converted] if args.converted else []
    words += [word for path in args.inputs for word in ("--inputs", path)]
    for option in OPTION_FIELDS.values():
        if isinstance(value := getattr(args, option.field), bool):
            words += [option.flag if value else option.flag.replace("--", "--no-", 1)]
        elif value is not None:
            words += [word for each in (value if option.repeats else [value]) for word in (option.flag, each)]
    command = shlex.join(map(str, [*words, "-o", f"{(check.converted or check.model).stem}.fixed.onnx"]))
    print(f"\nTo try a repair: {for_terminal(command)}")
