"""Inside a child: how a host answers when it can't open a user's model."""

import traceback
from collections.abc import Callable
from typing import TypeVar

from opblame.converters.process.messages import Failed, Refused

Reply = TypeVar("Reply")


class UnfitError(Exception):
    """The model is not one that can be checked. The text goes on from its file's name."""


def explained(work: Callable[[], Reply], reason: Callable[[Exception], str]) -> Reply | Refused | Failed:
    """The work's reply, our own `refusal`, or the framework's `failure` as `reason` words it."""
    try:
        return work()
    except MemoryError:
        raise
    except UnfitError as error:
        return Refused(refusal=str(error))
    except Exception as error:
        traceback.print_exc()
        return Failed(failure=reason(error))
