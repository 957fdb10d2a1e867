"""Options and helpers for all tests."""

import gc
import os
import signal
import sys
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPBLAME_TOOLCHAINS"] = f"{os.devnull}/none"  # A developer's own must not change a result.
os.environ["AWS_METADATA_ENDPOINT"] = "http://127.0.0.1:9"  # An S3 client with no keys asks the cloud's own for some.

gc.set_threshold(50_000, 20, 100)  # The default scans all of PyTorch again and again.

# A background job or nohup ignores these, and so would every command that a test tries to stop.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

# Installs the target `planted`, for this process and for all that it starts.
PLUGIN = str(Path(__file__).with_name("plugin"))
sys.path.append(PLUGIN)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), PLUGIN]))


@pytest.fixture(scope="session", autouse=True)
def warm_children():
    from tests.spares import Lender

    gc.freeze()  # What the collection has imported lasts.
    with Lender() as lender, pytest.MonkeyPatch.context() as patch:
        for module in ("verifier.execution.workspace", "cli.local_runs"):
            patch.setattr(f"opblame.{module}.Spares", lender.lend)
        yield


def pytest_addoption(parser):
    parser.addoption(
        "--fleet", action="store_true", help="run the service on PostgreSQL and S3, not SQLite and a folder"
    )
    parser.addoption("--only-gpu-skips", action="store_true", help="fail a test that skips for lack of anything else")


def pytest_collection_modifyitems(config, items):
    """onnx-mlir has no package, so its tests run only where `-m` names them. They never skip."""
    if "onnx_mlir" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("onnx_mlir")])
        items[:] = [item for item in items if not item.get_closest_marker("onnx_mlir")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _refuse_skip((yield), item)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _refuse_skip((yield), collector)


def _refuse_skip(report, node):
    if report.skipped and not hasattr(report, "wasxfail") and node.config.getoption("--only-gpu-skips"):
        reason = report.longrepr[2]
        if not node.get_closest_marker("gpu") and "needs a GPU" not in reason:
            report.outcome, report.longrepr = "failed", f"Only GPU tests may skip. {reason}"
    return report
