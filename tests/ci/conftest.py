import os

import pytest


@pytest.fixture(autouse=True)
def outside_any_pipeline(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("GITHUB_", "GITLAB_", "CI_", "OPBLAME_")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
