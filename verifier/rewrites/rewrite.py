"""The one interface of all rewrites."""

from typing import Protocol

from opblame.verifier.execution.deployment import Deployment
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.schema.reasons import Remedy


class Rewrite(Protocol):
    @property
    def remedy(self) -> Remedy:
        """How a user makes the same change."""

    def apply(self, space: Workspace, deployment: Deployment) -> Deployment:
        """A new deployment, whose `source` is the given one."""
