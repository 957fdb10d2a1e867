"""What can be checked of the images and the compose file with no Docker engine."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from opblame.cli import make_parser
from opblame.store.settings import Settings

DOCKER = Path(__file__).parents[2] / "docker"


def test_the_compose_file_is_valid_and_nothing_in_it_runs_as_root():
    if not shutil.which("docker-compose"):
        pytest.skip("needs docker-compose")
    secrets = dict.fromkeys(["OPBLAME_TOKEN", "POSTGRES_PASSWORD", "S3_SECRET", "OPBLAME_SECRET_KEY"], "x")
    command = ["docker-compose", "--file", DOCKER / "compose.yaml", "--profile=gpu", "config"]
    services = yaml.safe_load(subprocess.check_output(command, env=os.environ | secrets))["services"]
    stages = dict(re.findall(r"^FROM base AS (\S+)\n((?:.+\n)+)", (DOCKER / "Dockerfile").read_text(), re.MULTILINE))
    assert set(services) == {"postgres", "s3", *stages}

    for name, service in services.items():
        user = service.get("user") or re.search(r"^USER (\S+)", stages[service["build"]["target"]], re.MULTILINE)[1]
        assert user.partition(":")[0] not in ("0", "root"), name
        ours = {key.removeprefix("OPBLAME_").lower() for key in service["environment"] if key.startswith("OPBLAME_")}
        assert ours <= set(Settings.model_fields)
        assert ("token" in ours) == (name == "api")
    for stage in stages.values():
        program, *arguments = yaml.safe_load(re.search(r"^CMD (.+)", stage, re.MULTILINE)[1])
        assert program == "opblame"
        assert make_parser().parse_args(arguments).run
