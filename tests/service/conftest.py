import os
import signal
from contextlib import closing, contextmanager

import pytest

from opblame.store.core import Store
from opblame.store.settings import read_settings
from tests.service.backing import S3, Postgres
from tests.service.deployment import Deployment
from tests.service.in_process import InProcessService

# A shell ignores SIGINT in a background job, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(scope="session")
def s3():
    with S3() as server:
        yield server


@pytest.fixture(scope="session")
def new_backing(request):
    """Gives the environment for an empty database and file store."""
    if not request.config.getoption("--fleet"):
        return dict
    postgres, s3 = request.getfixturevalue("postgres"), request.getfixturevalue("s3")
    return lambda: postgres.new_database() | s3.new_prefix()


@pytest.fixture(scope="session")
def open_service(tmp_path_factory):
    @contextmanager
    def opened(backing, data=None):
        with pytest.MonkeyPatch.context() as patch:
            for name in [name for name in os.environ if name.startswith(("OPBLAME_", "AWS_"))]:
                patch.delenv(name)
            for name, value in backing.items():
                patch.setenv(name, value)
            service = InProcessService(Store(read_settings(data or tmp_path_factory.mktemp("data"))))
        with closing(service.store):
            yield service

    return opened


@pytest.fixture(scope="session")
def shared_service(open_service, new_backing):
    with open_service(new_backing()) as service:
        yield service


@pytest.fixture
def service(shared_service):
    yield shared_service
    shared_service.clear()


@pytest.fixture
def configure(service, monkeypatch):
    return lambda **changes: monkeypatch.setattr(
        service.store, "settings", service.store.settings.model_validate(service.store.settings.model_dump() | changes)
    )


@pytest.fixture
def deployment(tmp_path, new_backing):
    with Deployment(tmp_path, new_backing()) as deployment:
        yield deployment
