"""`opblame verify`: checks models on this machine."""

from argparse import Namespace

from opblame.baselines import read_baselines
from opblame.batch import check_destinations, run_plan
from opblame.gate import Verified
from opblame.plan import Check, Plan, make_plan
from opblame.terminal import Progress
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.options import TARGETS


def verify(args: Namespace) -> int:
    if args.fail_on == "new" and not args.baseline:
        raise InputError("--fail-on new needs --baseline FILE: the --json of a run on the default branch.")
    plan = make_plan(args)
    if plan.config and not args.target:
        _check_targets(plan)
    check_destinations(plan, args)
    baselines = read_baselines(args.baseline, plan) if args.baseline else {}

    def run(check: Check) -> Verified:
        from opblame.verifier.pipeline import verify_files

        with Progress() as progress:
            report = verify_files(
                check.model,
                check.options,
                inputs=check.inputs,
                converted=check.converted,
                repro=check.repro,
                engine=check.engine,
                progress=progress,
                verbose=args.verbose,
            )
        return Verified(report, baseline=baselines.get(check.name), baseline_name=str(args.baseline))

    return run_plan(plan, args, run)


def _check_targets(plan: Plan) -> None:
    """A misspelt target stops the command at once. One that is only not installed fails the models that ask for it."""
    from opblame.verifier.execution import targets

    try:
        targets.check({name for check in plan.checks for name in check.options.targets} - set(TARGETS))
    except InputError as error:
        raise InputError(f"{plan.config}: {error}") from None
