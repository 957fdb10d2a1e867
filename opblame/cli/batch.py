"""What `verify` and `submit` share: check each model, judge it, show it, and write the files asked for."""

import os
from argparse import Namespace
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from opblame.ci.gate import STATUS, Outcome, Summary, Verified, judge, summarise
from opblame.cli.plan import Check, Plan
from opblame.verifier.schema.errors import InputError
from opblame.views import terminal
from opblame.views.html import render_html
from opblame.views.junit import render_junit
from opblame.views.markdown import render_markdown

VIEWS: dict[str, Callable[[Summary], str]] = {"junit": render_junit, "markdown": render_markdown, "html": render_html}


def check_destinations(plan: Plan, args: Namespace) -> None:
    """Refuse, before any work, an output that can't be written or would destroy something."""
    read = [plan.config, *(path for check in plan.checks for path in (check.model, check.converted, *check.inputs))]
    taken = {path.resolve() for path in read if path}
    for flag in ("json", *VIEWS):
        if path := getattr(args, flag):
            if path.is_dir():
                raise InputError(f"--{flag} {path} is a folder. Name a file.")
            if path.resolve() in taken:
                raise InputError(f"--{flag} {path} would overwrite another file of this command. Choose another name.")
            taken.add(path.resolve())
            path.parent.mkdir(parents=True, exist_ok=True)


def run_plan(plan: Plan, args: Namespace, verify: Callable[[Check], Verified]) -> int:
    """Returns the exit status. A model that can't be read does not stop the others."""
    today = datetime.now(UTC).date()
    outcomes = []
    for check in plan.checks:
        try:
            verified = verify(check)
        except (InputError, OSError) as error:
            outcomes.append(Outcome(name=check.name, result="error", error=str(error)))
            terminal.complain(f"{check.name}: {error}" if len(plan.checks) > 1 else str(error))
            continue
        for finding in verified.report.findings:
            if finding.reproducer and check.repro != args.repro and check.repro:
                finding.reproducer = f"{check.repro.name}/{finding.reproducer}"
        outcomes.append(judge(check.name, verified, plan.waivers, args.fail_on, today))
        terminal.show(outcomes[-1], spaced=len(plan.checks) > 1)
    summary = summarise(outcomes, plan.waivers, plan.is_whole, today)
    terminal.show_summary(summary)

    if args.json and (document := summary if plan.config else outcomes[0].report):
        args.json.write_text(document.model_dump_json(indent=1), encoding="utf-8")
    for flag, render in VIEWS.items():
        if path := getattr(args, flag):
            path.write_text(render(summary), encoding="utf-8")
    _add_to_step_summary(summary)
    return STATUS[summary.result]


def _add_to_step_summary(summary: Summary) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(path).open("a", encoding="utf-8") as file:
                file.write(f"\n{render_markdown(summary)}")
        except OSError as error:  # A container may get the variable without the file. Nobody asked for this output.
            terminal.complain(f"GitHub's step summary was not written: {error}")
