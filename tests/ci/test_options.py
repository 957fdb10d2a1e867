"""An option is declared once, and every way of giving one follows."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import opblame
from opblame.cli import make_parser
from opblame.cli.plan import make_plan
from opblame.verifier.schema import options

ROOT = Path(__file__).parents[2]
FIRST_OPTION = "    targets: Annotated["
NEW_OPTIONS = '''\
    patience: int = Field(default=3, ge=1)
    """How often to try, 100% of the time."""
    fuse: bool = True
    """Let the target fuse."""
    skipped: Annotated[list[str], Spelling("skip")] = []
    """Nodes to leave out."""
'''
GIVEN = {"patience": 7, "fuse": False, "skipped": ["a", "b"]}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """What each interface does, once `options.py` alone has been edited."""
    folder = tmp_path_factory.mktemp("options")
    source = Path(options.__file__).read_text()
    (folder / "edited.py").write_text(source.replace(FIRST_OPTION, NEW_OPTIONS + FIRST_OPTION))
    command = [sys.executable, "-m", "tests.ci.with_new_options", str(folder)]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("way", ["flags", "toml", "python", "form", "submit"])
def test_a_new_option_can_be_given_in_every_way(seen, way):
    assert {name: seen[way][name] for name in GIVEN} == GIVEN


def test_a_new_option_is_described_everywhere(seen):
    assert "--patience PATIENCE how often to try, 100% of the time (default: 3)" in " ".join(seen["help"].split())
    assert "patience: How often to try" in seen["docstring"]
    assert 'patience: int | None\n    """How often to try' in seen["types"]
    assert seen["openapi"]["patience"]["description"].startswith("How often to try")
    for control in (
        '<input name="patience" placeholder="3" type="number"',
        '<select name="fuse"',
        '<textarea name="skip"',
    ):
        assert control in seen["page"]


def test_a_new_options_limits_hold_everywhere(seen):
    assert len(seen["refusals"]) == 4
    assert all("patience" in text and "greater than or equal to 1" in text for text in seen["refusals"])


def test_the_types_for_editors_are_current():
    written = subprocess.run([sys.executable, ROOT / ".ci/option_arguments.py"], capture_output=True, check=True)
    assert written.stdout == (ROOT / "opblame/option_arguments.py").read_bytes(), "Run `make options`."


def test_python_refuses_a_misspelt_option():
    with pytest.raises(TypeError, match="unexpected keyword argument 'sead'"):
        opblame.verify("model.onnx", sead=1)


def test_a_flag_that_is_left_out_does_not_override_the_file():
    Path("opblame.toml").write_text('edges = true\nseed = 4\nshapes = "x=1"\n[[models]]\npath = "a.onnx"')
    [check] = make_plan(make_parser().parse_args(["verify", "--atol=0"])).checks
    assert check.options == options.Options(edges=True, seed=4, shapes={"x": [[1]]}, atol=0)
