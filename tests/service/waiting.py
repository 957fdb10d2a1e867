import time

import pytest

HUNG_SECONDS = 180


def wait_for(condition, what, seconds=HUNG_SECONDS, pause=0.05):
    """Return the condition's first true value. The limit only ends a test that has hung."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"Waited {seconds} s for {what}.")
        time.sleep(pause)
    return value
