"""The manual's links resolve, and it names everything that a user can set or read."""

import re
import subprocess
from pathlib import Path
from typing import get_args

import pytest
from markdown_it import MarkdownIt
from pydantic import BaseModel

from opblame.cli import main
from opblame.converters.specs import BUILT_IN
from opblame.store.settings import Settings
from opblame.verifier.graph.limits import DEFAULTS
from opblame.verifier.schema import report
from opblame.verifier.schema.option_fields import OPTION_FIELDS
from opblame.verifier.schema.reasons import Caveat, Effect, Gap, Reason, Remedy

ROOT = Path(__file__).resolve().parents[1]
README, DOCS = ROOT / "README.md", ROOT / "docs"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
MARKDOWN = MarkdownIt().enable("table")


def text_of(page):
    return (DOCS / f"{page}.md").read_text()


def links(page):
    """The relative ones, each as a path and an anchor."""
    inline = [child for token in MARKDOWN.parse(page.read_text()) for child in token.children or ()]
    addresses = [address for token in inline if (address := token.attrGet("href") or token.attrGet("src"))]
    parts = [address.partition("#") for address in addresses if "://" not in address]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def anchors(page):
    tokens = MARKDOWN.parse(page.read_text())
    headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def unnamed(names, text):
    """Those that no code span begins with."""
    return [name for name in names if not re.search(rf"`{re.escape(name)}[` ]", text)]


def test_every_link_resolves():
    broken = [
        f"{page.name}: {path}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_lists_every_page():
    assert not set(PAGES) - {README, *(path for path, _ in links(README))}


def test_the_pages_that_the_code_names_exist():
    found = subprocess.run(["git", "grep", "-hoE", r"docs/[a-z/-]+\.md"], cwd=ROOT, capture_output=True, text=True)
    assert not [name for name in found.stdout.split() if not (ROOT / name).exists()]


def test_every_key_and_code_of_the_report_is_explained():
    models = [each for each in vars(report).values() if isinstance(each, type) and issubclass(each, BaseModel)]
    keys = [key for model in models for key in model.model_fields]
    kinds = (report.Verdict, report.Stage, report.Kind, report.Status, Remedy.model_fields["action"].annotation)
    codes = [*Reason, *Caveat, *(code for kind in kinds for code in get_args(kind))]
    assert not unnamed([*keys, *codes], text_of("reference/report"))


def test_each_reason_stands_under_its_effect():
    sections = text_of("reference/report").partition("\n## Reasons")[2].split("\n### ")[1:]
    for effect, section in zip((Effect.OPEN, Effect.BLOCKED, Effect.SETTLED), sections, strict=True):
        reasons = [reason for reason in Reason if Gap(reason).effect == effect]
        assert not unnamed(reasons, section)
        assert effect == Effect.SETTLED or not unnamed(reasons, text_of("how-to/it-is-incomplete"))


def test_the_example_is_a_report():
    (example,) = re.findall(r"```json\n(.*?)```", text_of("reference/report"), re.DOTALL)
    assert report.Report.model_validate_json(example).verdict == "fail"


@pytest.mark.parametrize(("command", "page"), [("verify", "command"), ("sweep", "sweep")])
def test_every_flag_is_explained(command, page, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = set(re.findall(r"(?<![\w-])--[a-zA-Z0-9-]+", capsys.readouterr().out)) - {"--help"}
    assert "--target" in flags
    assert not unnamed(flags, text_of(f"reference/{page}"))


def test_every_option_is_explained_wherever_it_can_be_given():
    assert not unnamed(OPTION_FIELDS, text_of("reference/config"))
    assert not unnamed(OPTION_FIELDS, text_of("reference/python"))
    assert not unnamed([option.field for option in OPTION_FIELDS.values()], text_of("reference/api"))


def test_every_setting_and_target_is_explained():
    settings = [*DEFAULTS, *(f"OPBLAME_{name.upper()}" for name in Settings.model_fields)]
    assert not unnamed(settings, text_of("reference/settings"))
    assert not unnamed(BUILT_IN, text_of("reference/targets"))
