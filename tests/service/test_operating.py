"""Settings, migrations, readiness and metrics."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from prometheus_client.parser import text_string_to_metric_families
from sqlalchemy import text

from opblame.store.tables import Base
from opblame.verifier.schema.errors import InputError
from tests.service.backing import Postgres, free_ports
from tests.service.deployment import bearer
from tests.service.in_process import report_of

ROOT = "http://testserver"


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_the_migrations_match_the_tables(request, open_service, database):
    backing = request.getfixturevalue("postgres").new_database() if database == "postgres" else {}
    with open_service(backing) as service, service.store.database.engine.connect() as connection:
        # On SQLite, DBOS keeps its tables beside ours.
        def is_ours(name, kind, _):
            return database == "postgres" or kind != "table" or name in Base.metadata.tables

        context = MigrationContext.configure(connection, opts={"include_name": is_ours, "compare_server_default": True})
        assert compare_metadata(context, Base.metadata) == []


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_the_documented_backup_restores(request, open_service, tmp_path, database):
    postgres = database == "postgres" and request.getfixturevalue("postgres")
    old, new = (postgres.new_database() if postgres else {} for _ in range(2))
    (tmp_path / "new").mkdir()
    with open_service(old, tmp_path / "old") as service:
        token = service.token("default")["token"]
        done, waiting = service.finish(service.start(), report_of(), engine=b"plan"), service.start(b"other")
        if postgres:
            dump, [source], [target] = tmp_path / "dump", old.values(), new.values()
            subprocess.run([postgres.programs / "pg_dump", "--format=custom", f"--file={dump}", source], check=True)
            subprocess.run([postgres.programs / "pg_restore", f"--dbname={target}", dump], check=True)
        else:
            with closing(sqlite3.connect(tmp_path / "old" / "opblame.db")) as connection:
                connection.execute("VACUUM INTO ?", [str(tmp_path / "new" / "opblame.db")])
        shutil.copytree(tmp_path / "old" / "files", tmp_path / "new" / "files")
    with open_service(new, tmp_path / "new") as service:
        assert service.client(token).get(f"/runs/{done['id']}/engine").content == b"plan"
        assert (service.get(done)["verdict"], service.get(waiting)["status"]) == ("pass", "queued")


def test_a_database_from_a_newer_release_is_refused(open_service, new_backing, tmp_path):
    backing = new_backing()
    with open_service(backing, tmp_path) as service, service.store.database.write() as session:
        session.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(InputError, match="newer opblame"), open_service(backing, tmp_path):
        pass


@pytest.mark.parametrize(
    ("name", "value"),
    [("DATABASE_URL", "mysql://x"), ("FILES_URL", "ftp://x"), ("RUN_SECONDS", "soon"), ("MAX_UPLOAD_BYTES", "-1")],
)
def test_a_bad_setting_is_named(open_service, name, value):
    with pytest.raises(InputError, match=f"OPBLAME_{name}"), open_service({f"OPBLAME_{name}": value}):
        pass


def test_settings_from_a_file_with_windows_line_ends_are_read(open_service):
    with open_service({"OPBLAME_TOKEN": "secret\r", "OPBLAME_RUN_DISK_BYTES": "2 GiB\r"}) as service:
        settings = service.store.settings
    assert (settings.token.get_secret_value(), settings.run_disk_bytes) == ("secret", 2**31)


def test_a_database_that_is_down_is_named_without_its_password(open_service):
    url = f"postgresql://opblame:hunter2@127.0.0.1:{free_ports(1)[0]}/opblame"
    with (
        pytest.raises(InputError, match="Can't open the database") as caught,
        open_service({"OPBLAME_DATABASE_URL": url}),
    ):
        pass
    assert "hunter2" not in str(caught.value)


@pytest.mark.slow
def test_readiness_follows_the_database(open_service):
    with Postgres() as postgres, open_service(postgres.new_database()) as service:
        postgres.crash()
        down = [service.api.get(f"{ROOT}/{path}").status_code for path in ("healthz", "readyz", "api/v1/runs")]
        postgres.start()
        assert down == [200, 503, 503]
        assert service.api.get(f"{ROOT}/readyz").status_code == 200


def test_metrics_count_runs_and_workers(service, configure):
    configure(metrics_token="for-prometheus")
    service.announce()
    service.finish(service.start(), report_of())
    service.start(b"other", target="tensorrt")
    assert service.member("vision").get(f"{ROOT}/metrics").status_code == 401
    assert service.api.get("/runs", headers=bearer("for-prometheus")).status_code == 401
    page = service.api.get(f"{ROOT}/metrics", headers=bearer("for-prometheus")).text
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert values["opblame_runs", "done"] == values["opblame_runs", "queued"] == 1
    assert values["opblame_runs_without_worker",] == values["opblame_workers",] == 1
    assert values["opblame_stored_bytes",] == len(b"weights" + b"other")
    assert values["opblame_http_request_seconds_count", "POST", "/api/v1/runs", "202"] >= 2


def test_neither_the_api_nor_the_worker_imports_what_opens_models():
    code = "import sys, opblame.service.serve, opblame.workers.worker; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"onnx", "onnxruntime", "torch", "numpy"}.isdisjoint(loaded)
