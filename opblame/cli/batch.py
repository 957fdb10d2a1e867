"""What `verify` and `submit` share: check each model, judge it, show it, and write the files asked for."""

import os
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from opblame.ci.baselines import read_baselines
from opblame.ci.gate import STATUS, Outcome, Summary, Verified, judge, summarise
from opblame.cli.crashes import report_crash
from opblame.cli.plan import Check, Plan
from opblame.converters.toolchains import ToolchainError
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.report import Report
from opblame.views import terminal, wording
from opblame.views.html import render_html
from opblame.views.junit import render_junit
from opblame.views.markdown import render_markdown

Work = Callable[[], Verified]
VIEWS: dict[str, Callable[[Summary], str]] = {"junit": render_junit, "markdown": render_markdown, "html": render_html}


def given_baselines(plan: Plan, args: Namespace) -> dict[str, Report]:
    if not args.baseline:
        return {}
    return read_baselines(args.baseline, [check.name for check in plan.checks], _is_baseline(args), terminal.complain)


def _is_baseline(args: Namespace) -> bool:
    """Whether --json is to replace it."""
    return bool(args.json and args.baseline and args.json.resolve() == args.baseline.resolve())


def run_plan(
    plan: Plan,
    args: Namespace,
    verify: Callable[[Check], Verified],
    baselines: dict[str, Report],
    start: Callable[[Check, Work], Work] = lambda _, work: work,
) -> int:
    """Returns the exit status. A model that can't be read, or on which opblame crashes, does not stop the others.

    `start` may begin a model's work ahead of its turn, and returns what waits for it.
    """
    today, has_several = datetime.now(UTC).date(), len(plan.checks) > 1
    work = partial(_with_shareable_only, verify=verify) if args.shareable_only else verify
    outcomes = []
    for check, result in [(check, start(check, partial(work, check))) for check in plan.checks]:
        try:
            verified = result()
            if args.baseline:
                verified = replace(verified, baseline=baselines.get(check.name), baseline_name=str(args.baseline))
            verified.report.model.known_as = "" if check.name == verified.report.model.name else check.name
            _name_reproducers_from(args.repro, check, verified.report)
            outcome = judge(check.name, verified, plan.waivers, args.fail_on, today)
            terminal.show(outcome, spaced=has_several)
        except (InputError, ToolchainError, OSError) as error:
            outcome = Outcome(name=check.name, result="error", error=str(error))
            terminal.complain(f"{check.name}: {error}" if has_several else str(error))
        except Exception as error:
            message = report_crash(error, check.name if has_several else "")
            outcome = Outcome(name=check.name, result="incomplete", error=message)
        outcomes.append(outcome)
    summary = summarise(outcomes, plan.waivers, plan.is_whole, today)
    terminal.show_summary(summary)

    # All are rendered before any is written, so that a crash here leaves no file that speaks of a pass.
    texts = {path: render(summary) for flag, render in VIEWS.items() if (path := getattr(args, flag))}
    if _is_baseline(args) and any(outcome.report and outcome.report.stopped for outcome in outcomes):
        terminal.complain(f"{args.json} is also the baseline, so a run that was stopped does not replace it.")
    elif args.json and (document := summary if plan.config else outcomes[0].report):
        texts[args.json] = document.model_dump_json(indent=1)
    _add_to_step_summary(summary)
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")
    return STATUS[summary.result]


def _with_shareable_only(check: Check, verify: Callable[[Check], Verified]) -> Verified:
    """The others never reach the folder, which may be published however the command ends."""
    if not check.repro:
        return verify(check)
    with tempfile.TemporaryDirectory(prefix="opblame-") as drafts:
        verified = verify(replace(check, repro=Path(drafts)))
        written, held_back = {path.name: path for path in Path(drafts).iterdir()}, 0
        for finding in verified.report.findings:
            if finding.shareable and finding.reproducer in written:
                shutil.rmtree(check.repro / finding.reproducer, ignore_errors=True)
                shutil.copytree(written[finding.reproducer], check.repro / finding.reproducer)
            elif finding.reproducer:
                finding.reproducer, held_back = "", held_back + 1
    if held_back:
        verified.report.notes.append(
            f"Left out: {wording.count(held_back, 'reproducer')} with your weights or data (--shareable-only)."
        )
    return verified


def _name_reproducers_from(folder: Path | None, check: Check, report: Report) -> None:
    """Of several models, each has its own folder within that of `--repro`."""
    for finding in report.findings:
        if finding.reproducer and check.repro and check.repro != folder:
            finding.reproducer = f"{check.repro.name}/{finding.reproducer}"


def _add_to_step_summary(summary: Summary) -> None:
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with Path(path).open("a", encoding="utf-8") as file:
                file.write(f"\n{render_markdown(summary)}")
        except OSError as error:  # A container may get the variable without the file. Nobody asked for this output.
            terminal.complain(f"GitHub's step summary was not written: {error}")
