"""`opblame submit --fix -o FILE`: what `opblame fix` does, done by a server."""

from argparse import Namespace
from typing import TYPE_CHECKING

from opblame.ci.gate import STATUS
from opblame.cli.plan import Check, Plan
from opblame.verifier.fixing.files import check_destinations, destinations
from opblame.verifier.schema.errors import InputError
from opblame.views.fix import render

if TYPE_CHECKING:
    from opblame.cli.remote_runs import Runs

ONLY_FOR_VERIFYING = ("junit", "markdown", "html", "repro", "baseline", "engine", "save_engine")


def check_usage(plan: Plan, args: Namespace) -> Check:
    if not (args.fix and args.output):
        raise InputError("--fix and -o FILE go together.")
    check, *others = plan.checks
    if others:
        raise InputError(f"--fix writes one file, but {plan.config} gives {len(plan.checks)} models. Name one.")
    if flag := next((flag for flag in ONLY_FOR_VERIFYING if getattr(args, flag)), ""):
        raise InputError(f"--{flag.replace('_', '-')} does not go with --fix.")
    written = destinations(args.output)
    if args.json and args.json.resolve() in (path.resolve() for path in written):
        raise InputError(f"--json {args.json} would overwrite another file of this command. Choose another name.")
    check_destinations(written, [check.model, check.converted], [*check.inputs, plan.config])
    return check


def fix_remotely(runs: "Runs", check: Check, args: Namespace) -> int:
    runs.start(check, [], fix=args.output.name)
    allowed = {path.name: path for path in destinations(args.output)}
    with runs.progress:
        run = runs.wait(check)
        fix = runs.client.fix(run["id"])
        made = [file for file in run["files"] if file["role"].startswith("fixed")]
        if not all(file["name"] in allowed for file in made):
            raise InputError(f"{runs.client.server} made other files than {args.output.name}.")
        for file in reversed(made):  # The model last, so that it never lacks its weights.
            runs.client.save(run["id"], file, allowed[file["name"]])
    fix.files = [str(allowed[file["name"]]) for file in made]
    runs.announce(run)
    print(render(fix))
    if args.json:
        args.json.write_text(fix.model_dump_json(indent=1), encoding="utf-8")
    return STATUS[fix.verdict]
