"""The terminal, JUnit, Markdown and HTML, each read back by a real parser."""

import shutil
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from opblame.ci.gate import STATUS, Outcome
from opblame.verifier.schema.report import Element, Measure, OutputResult, Sample, TargetResult
from opblame.views import terminal
from opblame.views.html import render_html
from opblame.views.junit import render_junit
from opblame.views.markdown import render_markdown
from tests.ci.reports import finding, report, row, summary

ODD = "::stop::ODD <img src=x> \"'&amp; ]]> `` a|b \\| [l](x) @name #1 *b* $x$ ##[error] {{ 1 }}\n# h\x1b[2J\0\ufffe é`"


def odd_summary():
    """Every text that a user or a runtime supplies is ODD."""

    def odd_finding(stage):
        texts = dict.fromkeys(["target", "message", "sample", "module", "source", "remedy", "reproducer"], ODD)
        worst = Element(tensor=ODD, index=[0], expected=1.5, actual="nan", allowed=0.1, wrong=1, size=2)
        return finding(ODD, layers=[ODD], onnx_nodes=[ODD], worst=worst, stage=stage, **texts)

    odd = report(
        odd_finding("execute"),
        name=ODD,
        ops=[row(ODD, target=ODD, signature=ODD, reason=ODD, noise_db=3, error="inf", allowed=0)],
        targets=[TargetResult(name=ODD, verdict="fail", not_checked=[ODD], notes=[ODD])],
        outputs=[OutputResult(target=ODD, name=ODD, agrees=False)],
        samples=[Sample(name=ODD, origin="given", tensors={ODD: ODD}, rejected=ODD)],
        notes=[ODD],
        environment={ODD: ODD},
    )
    waivers = [{"nodes": ODD, "reason": ODD}, {"ops": "Det", "reason": ODD}]
    done = summary(odd, waivers=waivers, baseline=report(odd_finding("convert")), url=ODD)
    done.models.append(Outcome(name=ODD, result="error", error=ODD))
    return done


def mixed():
    findings = [finding("Softmax_1"), finding("MatMul_1"), finding("Softmax_2"), finding(severity="warning")]
    baseline = report(finding("Softmax_1"), finding("MatMul_2"))
    return summary(report(*findings), waivers=[{"ops": "MatMul"}], baseline=baseline, fail_on="new")


def test_the_terminal_puts_what_fails_first_and_keeps_the_rest_visible():
    lines = [line.split("  [")[0] for line in terminal.render(mixed().models[0]).splitlines()]
    assert lines[0] == "FAIL  net.onnx: 3 errors (1 known, 1 waived, 1 new), 1 warning (1 new), 1 fixed (0.0 s)"
    assert [line for line in lines if line.startswith("ERROR")] == [
        "ERROR (new)  Softmax at Softmax_2",
        "ERROR (waived)  MatMul at MatMul_1",
        "ERROR (known)  Softmax at Softmax_1",
    ]
    assert {"  waived: Reported", "  fixed: MatMul at MatMul_2"} <= set(lines)


@pytest.mark.parametrize(
    ("atol", "rtol", "advice"),
    [
        (0.0021, 160.0, "it would pass with --atol 0.0021 or --rtol 160"),
        (1e-7, "inf", "it would pass with --atol 1e-07"),
        ("inf", "inf", "no tolerance would pass a NaN or an infinity"),
        (None, None, "no tolerance applies to a wrong shape, type or integer"),
    ],
)
def test_a_wrong_output_shows_the_tolerance_that_would_pass(atol, rtol, advice):
    outputs = [
        OutputResult(target="onnxruntime", name=name, agrees=name == "z", atol_needed=atol, rtol_needed=rtol)
        for name in "yz"
    ]
    lines = terminal.render(summary(report(finding(), outputs=outputs)).models[0]).splitlines()
    assert [line for line in lines if "output" in line] == [f"  output y differs: {advice}"]


def test_odd_text_commands_neither_a_terminal_nor_a_runner(capsys):
    done = odd_summary()
    terminal.show(done.models[0])
    terminal.show_summary(done)
    terminal.complain(ODD)
    lines = "".join(capsys.readouterr()).splitlines()
    assert sum("ODD" in line for line in lines) > 15
    assert [line for line in lines if not line.isprintable() or line.lstrip().startswith("::") or "##[" in line] == []


def test_junit():
    root = ElementTree.fromstring(render_junit(mixed()).encode())
    assert root.attrib == {"name": "opblame", "tests": "5", "failures": "1", "errors": "0", "skipped": "3"}
    assert root.find(".//failure").get("message") == "error (new): Softmax at Softmax_2: It is wrong"
    assert len({case.get("name") for case in root.iter("testcase")}) == 5


@pytest.mark.parametrize("waivers", [[], [{"ops": "Softmax"}]])
@pytest.mark.parametrize("gaps", [[], ["no GPU"], ["y: its input is NaN or infinite after an earlier fault"]])
@pytest.mark.parametrize("severities", [[], ["warning"], ["error"]])
def test_junit_is_red_exactly_when_the_command_is(waivers, gaps, severities):
    findings = [finding("Softmax_1", severity=severity) for severity in severities]
    done = summary(report(*findings, not_checked=gaps), waivers=waivers)
    root = ElementTree.fromstring(render_junit(done).encode())
    assert (root.get("failures") == root.get("errors") == "0") == (STATUS[done.result] == 0)


def test_odd_text_stays_text_in_junit():
    root = ElementTree.fromstring(render_junit(odd_summary()).encode())
    assert root[0].get("name") == ODD.replace("\n# h\x1b[2J\0\ufffe", r"\n# h\x1b[2J\x00\ufffe")
    assert (len(root), root.get("tests")) == (3, "4")


def test_odd_text_stays_in_code_spans_in_markdown():
    blocks = MarkdownIt("commonmark").enable("table").parse(render_markdown(odd_summary()))
    spans = [span for block in blocks for span in block.children or []]
    assert {span.type for span in spans} == {"text", "code_inline", "strong_open", "strong_close"}
    assert not any(set("@<|#`$") & set(span.content) for span in spans if span.type == "text")
    assert sum("ODD" in span.content and "é`" in span.content for span in spans) > 20
    assert sum(block.type == "td_open" for block in blocks) == 9


def test_markdown_says_what_was_covered_and_gives_a_remedy_once_and_whole():
    remedy = "--keep-fp32 " + ",".join(f"node_{number}" for number in range(200))
    samples = [
        Sample(name=str(size), origin=origin, tensors={"x": f"float32[{size},4]"}, rejected=rejected)
        for size, origin, rejected in [(1, "given", ""), (8, "generated", ""), (9, "generated", "too large")]
    ]
    findings = [finding(name, remedy=remedy) for name in ("Softmax_1", "Softmax_2")]
    done = report(*findings, samples=samples, environment={"onnxruntime": "1.2.3"})
    text = render_markdown(summary(done, waivers=[{"ops": "Softmax"}]))
    assert "on 2 samples (1 given): `x: float32[1,4], float32[8,4]`\n- **Versions:** `onnxruntime 1.2.3`" in text
    assert (text.count(f"`{remedy}`"), text.count("--keep-fp32")) == (1, 1)
    assert "| `onnxruntime` | accepted |" in text
    assert "| `onnxruntime` | fail |" in render_markdown(summary(done, waivers=[{"nodes": "Softmax_1"}]))


def test_the_page_has_a_row_for_each_metric():
    own = {
        "metric": "snr_db",
        "mean": 0.9,
        "worst": 0.5,
        "rows": 9,
        "samples": 9,
        "quartiles": [0.5, 0.8, 0.9, 0.95, 1],
    }
    measure = Measure(target="onnxruntime", output="<y>", worst_sample="7.npz", **own)
    page = render_html(summary(report(metrics=[measure])))
    assert all(text in page for text in ("<code>&lt;y&gt;</code></td><td>snr_db", '<svg class="box"', "7.npz"))


def test_markdown_fits_a_comment_and_cuts_passing_models_first():
    def long(severity):
        return report(*(finding("Softmax_1", severity=severity, message=severity * 5000) for _ in range(100)))

    text = render_markdown(summary(*(long("warning") for _ in range(5)), long("error")))
    assert len(text) < 65_536
    assert text.count("**Error:**") == 25
    assert "75 more findings" in text
    assert text.endswith("full report (`--html` or `--json`).*\n")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium: apt-get install chromium")
def test_the_page_stands_alone_in_light_and_dark_and_odd_text_stays_text(tmp_path):
    (path := tmp_path / "report.html").write_text(render_html(odd_summary()), encoding="utf-8")
    requests, messages, backgrounds = [], [], set()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 390, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: messages.append(message.text))
        page.goto(path.as_uri())
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        assert page.locator("img, script, link, a:not([href^='#'])").count() == 0
        assert "<img src=x> \"'&amp;" in page.locator(".finding h3").inner_text()
        assert page.locator(".finding .badge").all_inner_texts() == ["error", "waived"]
        assert page.evaluate("document.documentElement.scrollWidth") == 390
    assert (requests, messages, len(backgrounds)) == ([path.as_uri()], [], 2)
