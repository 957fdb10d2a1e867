"""The largest model that is accepted. Checked before anything is allocated."""

import math
import os
from collections.abc import Iterable

from opblame.verifier.schema.errors import InputError

DEFAULTS = {"OPBLAME_MAX_NODES": 500_000, "OPBLAME_MAX_TENSOR_BYTES": 16 * 2**30}


def check_nodes(file: str, count: int) -> None:
    _check("OPBLAME_MAX_NODES", count, f"{file} has {count:,} nodes")


def check_tensor(what: str, dims: Iterable[int], item_bytes: int) -> None:
    size = math.prod(dims) * item_bytes
    _check("OPBLAME_MAX_TENSOR_BYTES", size, f"{what} would take {size:,} bytes")


def _check(setting: str, amount: int, problem: str) -> None:
    text = os.environ.get(setting) or str(DEFAULTS[setting])
    if not text.isdecimal():
        raise InputError(f"{setting} must be a whole number, not {text!r}.")
    if amount > int(text):
        raise InputError(f"{problem}; the limit is {int(text):,}. Set {setting} to raise it.")
