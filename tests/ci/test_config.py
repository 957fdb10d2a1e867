"""`opblame.toml`, as users write and save it."""

from pathlib import Path

import pytest

from opblame.cli import main, make_parser
from opblame.cli.plan import make_plan

CONFIG = """targets = ["onnxruntime"]
seed = 1

[[models]]
path = "out/a.onnx"
inputs = ["data/a.npz"]
converted = "out/a16.onnx"

[[models]]
path = "out/b.onnx"
name = "../bé"
targets = ["openvino"]
shapes = ["ids=2x32"]
edges = true
atol = 1

[[waivers]]
ops = ["Trilu"]
reason = "Reported"
expires = 2031-01-31
"""


def plan(*arguments, content=CONFIG, name="opblame.toml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return make_plan(make_parser().parse_args(["verify", *arguments]))


def test_steps_and_feeds():
    (check,) = plan(content='[[models]]\npath = "a.onnx"\nsteps = 4\nfeed = ["h_out=h", "c_out=c"]').checks
    assert (check.options.steps, check.options.feed) == (4, {"h_out": "h", "c_out": "c"})


def test_paths_start_at_the_file_and_the_nearest_setting_wins():
    a, b = plan("--config=ml/ci.toml", "--seed=0", "--repro=r", name="ml/ci.toml").checks
    assert (a.name, a.model, a.inputs) == ("a.onnx", Path("ml/out/a.onnx"), [Path("ml/data/a.npz")])
    assert (a.converted, a.options.targets, a.options.seed) == (Path("ml/out/a16.onnx"), ["onnxruntime"], 0)
    assert (b.options.targets, b.options.shapes, b.options.edges) == (["openvino"], {"ids": [[2, 32]]}, True)
    assert (a.repro, b.repro) == (Path("r/1-a.onnx"), Path("r/2-.._b_"))


def test_a_named_model_takes_the_file_only_when_asked():
    assert plan("out/a.onnx").waivers == []
    listed, other = (plan(model, "--config=opblame.toml") for model in ("./out/a.onnx", "c.onnx"))
    assert [check.inputs for check in listed.checks] == [[Path("data/a.npz")]]
    assert [(check.name, check.options.seed) for check in other.checks] == [("c.onnx", 1)]
    assert len(other.waivers) == 1
    assert not listed.is_whole


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.encode("utf-8-sig"),
        CONFIG.replace("\n", "\r\n"),
        CONFIG.replace("\n", "\r"),
        CONFIG.replace('"out/a.onnx"', r"'out\a.onnx'"),
        CONFIG.replace('["Trilu"]', '"Trilu "').replace('["openvino"]', '"openvino"'),
        CONFIG.replace("2031-01-31", '"2031-01-31"'),
    ],
    ids=["bom", "crlf", "cr", "backslash", "no list", "quoted date"],
)
def test_another_spelling_gives_the_same_plan(content):
    assert plan(content=content) == plan()


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("[[models]]", "[[model]]", "no key `model`. Did you mean `models`?"),
        ("[[waivers]]", "[waivers]", "[[waivers]], in double brackets"),
        ("inputs", "input", "[[models]] number 1: there is no key `input`. Did you mean `inputs`?"),
        ('path = "out/b', 'Path = "out/b', "number 2: there is no key `Path`. Did you mean `path`?"),
        ('"openvino"', '"tensort"', "no such target. Did you mean tensorrt?"),
        ('["openvino"]', "[]", "at least 1 item"),
        ("atol = 1", "atol = true", "atol = 'True'"),
        ("atol = 1", "atol = 0,001", "line 15"),
        ("seed = 1", "seed =\xa01", r"The line is 'seed =\xa01'"),
        ("ids=2x32", "2x32", "NAME=DIMS"),
        ("out/b.onnx", r"out\b.onnx", "write paths with /"),
        ("out/a.onnx", r"out\model.onnx", "Write paths with /"),
        ("../bé", "a.onnx", "two [[models]] are called 'a.onnx'"),
        ('reason = "Reported"', "", "[[waivers]] number 1: `reason` is missing"),
        ('"Reported"', '" "', "at least 1 character"),
        ('ops = ["Trilu"]', 'target = "onnx"', "say which findings"),
        ('ops = ["Trilu"]', 'fingerprint = "c18f"', "12 hex digits"),
        ("expires = 2031-01-31", 'model = "a.onx"', "no model is called 'a.onx'. Did you mean `a.onnx`?"),
        ("expires = 2031-01-31", 'precision = "fp16"', "`precision` does not belong here"),
        ("2031-01-31", '"01/02/2031"', "YYYY-MM-DD"),
        (CONFIG, "", "lists no models"),
        (CONFIG, "#" * 2**21, "over 1 MiB"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_gets_one_message(right, wrong, cause, capsys):
    Path("opblame.toml").write_text(CONFIG.replace(right, wrong), encoding="utf-8")
    assert main(["verify"]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("opblame: opblame.toml")
    assert cause in message


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named_as_the_cause(encoding, capsys):
    Path("opblame.toml").write_text(CONFIG, encoding=encoding)
    assert main(["verify"]) == 2
    assert "Save it again as UTF-8" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--config=none.toml"], "none.toml does not exist"),
        (["--inputs=a.npz"], "for one MODEL"),
        (["--save-engine=a.engine"], "for one model"),
        (["--html=out/a.onnx"], "would overwrite"),
        (["--json=opblame.toml"], "would overwrite"),
        (["--junit=x", "--json=x"], "would overwrite"),
        (["--junit=."], "is a folder"),
        (["--fail-on=new"], "needs --baseline"),
        (["--baseline=none.json"], "none.json does not exist"),
        (["--baseline=opblame.toml"], "is not a report"),
    ],
)
def test_bad_usage_is_refused_before_any_work(arguments, cause, capsys):
    plan()
    assert main(["verify", *arguments]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
