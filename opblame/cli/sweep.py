"""`opblame sweep`: runs test cases of single ops on a target."""

from argparse import Namespace
from pathlib import Path

from opblame.cli.arguments import Commands

STATUSES = {"pass": 0, "fail": 1, "incomplete": 3}


def add_command(commands: Commands) -> None:
    parser = commands.add_parser(
        "sweep",
        help="find the ops that a converter gets wrong, with no model of yours",
        description="Run ONNX's node suite and opblame's own probes on a target. "
        "A sweep that was interrupted goes on when the same command is run again.",
        epilog="Exit status: 0 pass, 1 a case is wrong or crashes, 2 bad usage, 3 something could not be checked. "
        "A refusal is a warning.",
    )
    add = parser.add_argument
    add("--target", action="append", required=True, metavar="T", help="as for verify; may be repeated")
    add(
        "--suite",
        action="append",
        default=[],
        choices=["node", "onnx", "aten"],
        help="ONNX's node suite, our ONNX probes or our aten probes; may be repeated (default: all)",
    )
    add("--op", action="append", default=[], metavar="OP", help="only this op: Gather, aten.gather; may be repeated")
    add("--json", type=Path, metavar="FILE", help="write the findings, and the outcome of every case")
    add("--repro", type=Path, metavar="DIR", help="write a reproducer for each finding")
    add("--server", metavar="URL", help="spread the sweep over the workers of this service")
    add("--project", metavar="NAME", help="with --server: the project to keep the sweep under")
    add("-v", "--verbose", action="store_true", help="show the libraries' own logs")
    parser.set_defaults(run=_sweep)


def _sweep(args: Namespace) -> int:
    from opblame.cli.destinations import discard
    from opblame.verifier.schema.errors import InputError
    from opblame.verifier.schema.options import make_options
    from opblame.verifier.schema.sweep import SweepOptions
    from opblame.views.sweep import show
    from opblame.views.terminal import Progress, complain

    if args.json:
        discard(args.json)
    if args.project and not args.server:
        raise InputError("--project needs --server URL.")
    if args.json and args.json.is_dir():
        raise InputError(f"--json {args.json} is a folder. Give the name of a file.")
    for folder in filter(None, (args.json and args.json.parent, args.repro)):
        folder.mkdir(parents=True, exist_ok=True)
    targets = list(dict.fromkeys(make_options(targets=args.target).targets))
    options = SweepOptions(targets=targets, suites=args.suite, ops=args.op)
    with Progress() as progress:
        if args.server:
            from opblame.cli.remote_sweep import run_remote

            report = run_remote(options, args, progress)
        else:
            from opblame.verifier.sweep.running import run_sweep

            try:
                report = run_sweep(options, repro=args.repro, progress=progress, verbose=args.verbose)
            except KeyboardInterrupt:
                complain("Interrupted. The same command goes on from the parts that are finished.")
                raise
    show(report)
    if args.json:
        args.json.write_text(report.model_dump_json(indent=1) + "\n", encoding="utf-8")
    return STATUSES[report.verdict]
