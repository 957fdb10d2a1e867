"""`opblame doctor`: which targets this machine can run, and why not the others. `--full` puts its GPU to the test."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from opblame.cli.arguments import Commands
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.escaping import for_terminal

if TYPE_CHECKING:
    from opblame.verifier.execution.targets import TargetState

FILE = "opblame-doctor.json"
STATUS = {"pass": 0, "fail": 1, "skipped": 3}


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("doctor", help="list the targets that this machine can run")
    parser.add_argument(
        "--full",
        type=Path,
        nargs="?",
        const=Path(FILE),
        metavar="FILE",
        help=f"run the GPU suite, in under ten minutes, and write its results to FILE (default: {FILE})",
    )
    parser.set_defaults(run=_doctor)


def _doctor(args: Namespace) -> int:
    from opblame.verifier.execution.targets import survey

    if args.full:
        return _full(args.full)
    _show(survey(fresh=True))
    return 0


def _full(file: Path) -> int:
    from opblame.verifier.gpu_suite import run_suite
    from opblame.views.terminal import Progress
    from opblame.workers.sandbox.local import confiner

    if file.is_dir() or not file.absolute().parent.is_dir():
        raise InputError(f"Can't write {file}. Name a file in a folder that exists.")
    with Progress() as progress:
        report = run_suite(progress, confiner)
    file.write_text(report.model_dump_json(indent=1), encoding="utf-8")
    _show(report.targets)
    lines = [""]
    for check in report.checks:
        lines.append(f"{check.result:7}  {': '.join(filter(None, (check.target, check.name, check.detail)))}")
    if worst := max(report.margins, key=lambda each: each.share, default=None):
        lines.append(
            f"Nearest to its tolerance: {worst.op} on {worst.target} in {worst.precision}, at {worst.share:g} of it."
        )
    for each in report.evaluator:
        agreeing = each.compared - len(each.differences)
        lines.append(
            f"The evaluator agrees with {each.target} on {agreeing} of {each.compared} cases of the node suite."
        )
    print("\n".join(map(for_terminal, [*lines, f"Wrote {file}. It holds no model or data of yours."])))
    return STATUS[report.result]


def _show(states: "Sequence[TargetState]") -> None:
    width = max((len(state.name) for state in states), default=0)
    for state in states:
        versions = ", ".join(f"{name} {version}" for name, version in state.versions.items())
        print(f"{state.name:{width}}  {'no ' if state.problem else 'yes'}  {state.problem or versions}")
