"""schemathesis, against the service's own OpenAPI document."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests import models
from tests.service.deployment import TOKEN
from tests.service.waiting import HUNG_SECONDS

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,ignored_auth"


@pytest.mark.slow
def test_no_request_gets_a_5xx_or_an_undocumented_answer(deployment, tmp_path):
    server = deployment.serve()
    model, converted = models.faulty_pair(tmp_path)
    assert deployment.command("submit", model, "--converted", converted, "--target=onnxruntime").returncode == 1
    server.terminate()
    assert server.wait(HUNG_SECONDS) == 0
    deployment.serve("--no-worker")  # The finished run gives the routes something to show.

    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{deployment.url}/openapi.json"]
    flags = [f"--header=Authorization: Bearer {TOKEN}", f"--checks={CHECKS}", "--max-examples=30", "--seed=1"]
    done = subprocess.run([*command, *flags], cwd=tmp_path, capture_output=True, text=True, check=False)
    print(done.stdout)
    assert done.returncode == 0
