"""`make demo`, and its link in a real browser."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.service.deployment import is_gone, kill_tree
from tests.service.waiting import HUNG_SECONDS


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium: apt-get install chromium")
def test_the_demo_prints_verdicts_and_a_link_that_leads_to_the_guilty_op(tmp_path, request):
    shutil.copytree(Path(__file__).parents[2] / "examples", tmp_path / "examples")
    command = [sys.executable, "-m", "examples.demo"]
    demo = psutil.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, start_new_session=True)
    request.addfinalizer(lambda: kill_tree(demo))
    lines = []
    for line in demo.stdout:
        lines.append(line.split())
        if line.startswith("Dashboard: "):
            break
    verdicts = [words[0] for words in lines if len(words) == 2 and words[1].endswith((".onnx", ".pt2"))]
    assert verdicts[0] == "pass"
    assert verdicts.count("fail") == len(verdicts) - 1 >= 2

    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto(lines[-1][1])
        page.get_by_role("link", name="Trilu").first.click()
        page.get_by_role("link", name="attention.onnx").first.click()
        expect(page.get_by_role("heading", name="Trilu at")).to_be_visible()
        assert errors == []

    children = demo.children(recursive=True)
    os.killpg(demo.pid, signal.SIGINT)  # As a terminal does on Ctrl-C.
    assert demo.wait(HUNG_SECONDS) == 0
    assert all(map(is_gone, children))
