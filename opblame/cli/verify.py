"""`opblame verify`: checks models on this machine."""

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from opblame.cli.arguments import Commands, add_verification_arguments
from opblame.verifier.schema.errors import InputError

if TYPE_CHECKING:
    from opblame.cli.plan import Plan


def add_command(commands: Commands) -> None:
    parser = commands.add_parser("verify", help="verify models on this machine")
    parser.add_arguments = _add_arguments
    parser.set_defaults(run=_verify)


def _add_arguments(parser: ArgumentParser) -> None:
    add_verification_arguments(parser)
    parser.add_argument("-v", "--verbose", action="store_true", help="show the libraries' own logs")


def _verify(args: Namespace) -> int:
    from opblame.ci.gate import STATUS
    from opblame.cli.batch import given_baselines, run_plan
    from opblame.cli.destinations import prepare
    from opblame.cli.fix import suggest
    from opblame.cli.local_runs import LocalRuns
    from opblame.cli.signals import Signals

    plan = prepare(args)
    if args.fail_on == "new" and not args.baseline:
        raise InputError("--fail-on new needs --baseline FILE: the --json of a run on the default branch.")
    if plan.config and not args.target:
        _check_targets(plan)
    baselines = given_baselines(plan, args)

    with Signals() as signals, LocalRuns(plan.checks, signals.stop, args.verbose) as runs:
        status = run_plan(plan, args, runs.verify, baselines, runs.start)
    if signals.status:
        return signals.status
    if status == STATUS["fail"] and not plan.checks[0].engine:
        suggest(args, plan)
    return status


def _check_targets(plan: "Plan") -> None:
    """A misspelt target stops the command at once. One that is only not installed fails the models that ask for it."""
    from opblame.verifier.execution import targets
    from opblame.verifier.schema.options import TARGETS

    try:
        targets.check({name for check in plan.checks for name in check.options.targets} - set(TARGETS))
    except InputError as error:
        raise InputError(f"{plan.config}: {error}") from None
