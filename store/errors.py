"""Why the store refuses a request. Each message is meant for the user."""


class NotFoundError(Exception):
    """There is no such thing, or it belongs to another project."""


class ConflictError(Exception):
    """The request does not fit the state that things are in."""


class QueueFullError(Exception):
    """Too many runs or sweeps are waiting."""


class StorageError(Exception):
    """The file store failed."""


class StorageFullError(StorageError):
    """The file store has no room."""


class DamagedError(StorageError):
    """An object is missing from the file store, or is not what was uploaded."""


class WrongKeyError(Exception):
    """A stored secret was encrypted under a key that this process does not have."""
