"""The largest model that is accepted. What a file declares is checked before anything is allocated."""

import math
import os
from collections.abc import Iterable, Sequence

from opblame.verifier.graph.structure import Node
from opblame.verifier.schema.errors import InputError

DEFAULTS = {"OPBLAME_MAX_NODES": 500_000, "OPBLAME_MAX_TENSOR_BYTES": 16 * 2**30, "OPBLAME_MAX_LOOP_SECONDS": 20}
LOOPS_SHOWN = 3
WORKING_BYTES = 2**30
"""What a runtime may need for itself in one call."""
COPIES = 4
"""Of its weights and inputs, which it may convert and repack."""


class LimitError(InputError):
    """The model, or what it does on some inputs, is past a limit."""


def check_nodes(file: str, count: int) -> None:
    _check("OPBLAME_MAX_NODES", count, f"{file} has {count:,} nodes")


def check_tensor(what: str, dims: Iterable[int], item_bytes: int) -> None:
    size = math.prod(dims) * item_bytes
    _check("OPBLAME_MAX_TENSOR_BYTES", size, f"{what} would take {size:,} bytes")


def memory_for(given_bytes: int) -> int:
    """How much a reference's process may grow in a call on so many bytes of weights and inputs."""
    return _limit("OPBLAME_MAX_TENSOR_BYTES") + WORKING_BYTES + COPIES * given_bytes


def outgrown(what: str) -> LimitError:
    """For what has outgrown `memory_for`."""
    return LimitError(
        f"On these inputs, {what} needs more memory than a tensor may take; the limit is "
        f"{_limit('OPBLAME_MAX_TENSOR_BYTES'):,} bytes. Give other inputs, or set OPBLAME_MAX_TENSOR_BYTES to raise it."
    )


def loop_seconds() -> int:
    """What a loop may take in a reference, beyond the time that the model's size explains."""
    return _limit("OPBLAME_MAX_LOOP_SECONDS")


def endless(loops: Sequence[Node]) -> LimitError:
    loop = " or ".join(f"{loop.op} at {loop.path}" for loop in loops[:LOOPS_SHOWN]) or "a loop of the model"
    return LimitError(
        f"On these inputs, {loop} did not end within the limit of {loop_seconds()} s, and may never end. "
        "Give inputs on which it does, or set OPBLAME_MAX_LOOP_SECONDS to wait longer."
    )


def _check(setting: str, amount: int, problem: str) -> None:
    if amount > (limit := _limit(setting)):
        raise LimitError(f"{problem}; the limit is {limit:,}. Set {setting} to raise it.")


def _limit(setting: str) -> int:
    text = os.environ.get(setting) or str(DEFAULTS[setting])
    if not text.isdecimal():
        raise InputError(f"{setting} must be a whole number, not {text!r}.")
    return int(text)
