"""How a call to another server fails. Messages are shown to users, so they hold no secret and no URL's path."""


class RemoteError(Exception):
    """Trying again will not help, until someone changes something."""


class TransientError(RemoteError):
    def __init__(self, message: str, wait: float = 0) -> None:
        super().__init__(message)
        self.wait = wait
        """The least number of seconds before the next try, where the server named one."""


class RefusedError(RemoteError):
    def __init__(self, message: str, status: int, said: str) -> None:
        super().__init__(message)
        self.status = status
        self.said = said
        """The other server's own words, for what its API has no code for."""


class ArtifactError(RemoteError):
    """This artifact can't be had, though others may."""
