"""Convert a model, run it beside a reference and name the operators that make it wrong.

The names in `__all__` are the whole public surface. They load on first use, so that the command line starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opblame.api import Fix, fix, verify
    from opblame.report import Report
    from opblame.verifier.schema.errors import InputError
    from opblame.verifier.schema.report import Finding

__version__ = "0.1.0"
__all__ = ["Finding", "Fix", "InputError", "Report", "fix", "verify"]

_HOMES = {
    "Finding": "verifier.schema.report",
    "Fix": "api",
    "InputError": "verifier.schema.errors",
    "Report": "report",
    "fix": "api",
    "verify": "api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'opblame' has no attribute {name!r}")
    return getattr(import_module(f"opblame.{_HOMES[name]}"), name)
