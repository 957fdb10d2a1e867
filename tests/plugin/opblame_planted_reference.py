"""The same faults with no `BUILT_ON`, for a test that puts them in the place of an independent reference."""

from opblame_planted import build, describe

__all__ = ["build", "describe"]
