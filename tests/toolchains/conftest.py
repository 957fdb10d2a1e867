from pathlib import Path

import pytest

HOME = Path(__file__).parents[2] / ".toolchains"


@pytest.fixture(scope="package", autouse=True)
def toolchains():
    """The folder of the toolchains that `make toolchains` installs."""
    if not HOME.exists():
        pytest.skip("needs the heavy toolchains: make toolchains")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPBLAME_TOOLCHAINS", str(HOME))
        yield HOME
