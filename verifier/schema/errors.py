"""The one exception that users are meant to see."""


class InputError(Exception):
    """Bad usage, or a file that can't be read. The message names the cause and the fix."""
