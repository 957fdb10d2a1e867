"""The exceptions that users are meant to see."""


class InputError(Exception):
    """Bad usage, or a file that can't be read. The message names the cause and the fix."""


class InternalError(Exception):
    """opblame itself failed in another process, whose log has the traceback. It says nothing of the model."""
