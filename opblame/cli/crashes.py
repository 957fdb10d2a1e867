"""What a command does when opblame itself fails. Python's own exit status, 1, would say that the model is wrong."""

import sys
import traceback

from opblame.verifier.schema.errors import InternalError
from opblame.verifier.schema.escaping import for_terminal

CRASHED = 3
"""As for anything else that could not be checked."""


def report_crash(error: Exception, model: str = "") -> str:
    """Print the traceback and a message, and return the message."""
    if isinstance(error, InternalError):
        lines, cause = [], str(error)
    else:
        lines = "".join(traceback.format_exception(error)).splitlines()
        cause = f"{type(error).__name__}: {error}".rstrip(": .") + ". Please report it, with the traceback."
    message = f"opblame itself failed, which says nothing of any model. {cause}"
    for line in [*lines, f"opblame: {model}: {message}" if model else f"opblame: {message}"]:
        print(for_terminal(line), file=sys.stderr)
    return message
