"""Inside a child: how a host answers when it can't open a user's model."""

import traceback
from collections.abc import Callable
from typing import Any


class UnfitError(Exception):
    """The model is not one that can be checked. The text goes on from its file's name."""


def explained(work: Callable[[], dict[str, Any]], reason: Callable[[Exception], str]) -> dict[str, Any]:
    """The work's reply, our own `refusal`, or the framework's `failure` as `reason` words it."""
    try:
        return work()
    except MemoryError:
        raise
    except UnfitError as error:
        return {"refusal": str(error)}
    except Exception as error:
        traceback.print_exc()
        return {"failure": reason(error)}
