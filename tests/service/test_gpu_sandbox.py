"""A GPU worker's sandbox, at both of its levels."""

import os
import subprocess
import sys

import pytest

from opblame.store.settings import Settings
from opblame.workers.machine import why_unusable
from opblame.workers.sandbox.confinement import make_sandbox
from tests.gpu import require_gpu


@pytest.fixture(params=["bubblewrap", "landlock"])
def sandbox(request, tmp_path):
    if problem := why_unusable(make_sandbox(request.param), Settings(), tmp_path):
        pytest.skip(f"needs {request.param}: {problem}")
    return make_sandbox(request.param, gpu="0")


def run_nested(sandbox, folder, code):
    """`code` runs as a model's own does. The folder `results` is the outer level's alone."""
    own, results = folder / "own", folder / "results"
    own.mkdir()
    results.mkdir()
    inner = sandbox.wrap([sys.executable, "-c", code], [], [own], nested=True)
    command = sandbox.wrap(inner, [], [own, results])
    done = subprocess.run(command, env=sandbox.environment(own), cwd=own, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_thread_can_name_itself_as_cuda_does(sandbox, tmp_path):
    code = "import threading; open(f'/proc/self/task/{threading.get_native_id()}/comm', 'w').write('cuda')"
    if sandbox.kind == "landlock" and not os.geteuid() and not os.statvfs("/proc/sys").f_flag & os.ST_RDONLY:
        code = f"import pytest\nwith pytest.raises(PermissionError): {code}"  # Root would get all of /proc with it.
    run_nested(sandbox, tmp_path, code)


def test_the_outer_level_stays_closed(sandbox, tmp_path):
    code = f"""
from contextlib import suppress
from pathlib import Path
report = "{tmp_path}/results/report.json"
for path in (report, f"/proc/1/root{{report}}") if {sandbox.kind == "bubblewrap"} else (report,):
    with suppress(OSError):
        Path(path).write_text("forged")
"""
    run_nested(sandbox, tmp_path, code)
    assert not list((tmp_path / "results").iterdir())


@pytest.mark.parametrize("sandbox", ["bubblewrap"], indirect=True)
def test_the_kernels_settings_are_mounted_read_only(sandbox, tmp_path):
    code = "import os; print([bool(os.statvfs(f'/proc/{name}').f_flag & os.ST_RDONLY) for name in ('sys', 'driver')])"
    assert run_nested(sandbox, tmp_path, code) == "[True, True]"


@pytest.mark.gpu
def test_cuda_starts(sandbox, tmp_path):
    require_gpu()
    assert run_nested(sandbox, tmp_path, "import ctypes; print(ctypes.CDLL('libcuda.so.1').cuInit(0))") == "0"
