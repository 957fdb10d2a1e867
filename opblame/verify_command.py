"""`opblame verify`: checks models on this machine."""

from argparse import Namespace

from opblame.baselines import read_baselines
from opblame.batch import check_destinations, run_plan
from opblame.gate import Verified
from opblame.plan import Check, make_plan
from opblame.terminal import Progress
from opblame.verifier.errors import InputError


def verify(args: Namespace) -> int:
    if args.fail_on == "new" and not args.baseline:
        raise InputError("--fail-on new needs --baseline FILE: the --json of a run on the default branch.")
    plan = make_plan(args)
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
