"""What comes back from the sandbox is not trusted."""

import os

import pytest

from opblame.verifier.schema.errors import InternalError
from opblame.verifier.schema.options import Options
from opblame.workers.jobs import timing_cache
from opblame.workers.jobs.results import read_report
from opblame.workers.sandbox.job_folder import JobFolder
from tests.service.in_process import report_of


@pytest.fixture
def job_folder(tmp_path):
    return JobFolder(tmp_path / "job").make()


def test_a_sound_report_is_accepted(job_folder):
    job_folder.report.write_text(report_of().model_dump_json())
    assert read_report(job_folder, 0, Options()) == report_of()


@pytest.mark.parametrize(
    ("document", "targets", "words"),
    [
        ("", [], "not valid"),
        ('{"verdict": "pass"}', [], "not valid"),
        (report_of(("mask", "Trilu"), verdict="pass").model_dump_json(), [], "does not follow"),
        (report_of().model_dump_json(), ["onnxruntime", "tensorrt"], "without a pass on tensorrt"),
    ],
)
def test_a_malformed_or_contradictory_report_is_rejected(job_folder, document, targets, words):
    job_folder.report.write_text(document)
    with pytest.raises(InternalError, match=words):
        read_report(job_folder, 0, Options(targets=targets))


def test_links_and_pipes_are_not_read(job_folder, tmp_path):
    (tmp_path / "secret").write_text("the worker's password")
    job_folder.error.symlink_to(tmp_path / "secret")
    os.mkfifo(job_folder.report)
    with pytest.raises(InternalError, match="not valid"):
        read_report(job_folder, 0, Options())


def test_a_report_does_not_count_if_its_job_then_died(job_folder):
    job_folder.report.write_text(report_of().model_dump_json())
    with pytest.raises(InternalError, match="exit status 139"):
        read_report(job_folder, 139, Options())


def test_a_timing_cache_is_kept_for_its_project_alone(tmp_path):
    def lent(project, folder_name):
        job_folder = JobFolder(tmp_path / folder_name).make()
        with timing_cache.lend(tmp_path / "timing", project, job_folder):
            found = job_folder.timing_cache.exists() and job_folder.timing_cache.read_text()
            job_folder.timing_cache.write_text(project)
        return found

    assert [lent("vision", "a"), lent("speech", "b"), lent("vision", "c")] == [False, False, "vision"]
