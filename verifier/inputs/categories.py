"""Draws generated values from the categories and words that the model knows. Others would all give the same result."""

from collections.abc import Iterator
from dataclasses import dataclass

from opblame.converters.backend import Array
from opblame.verifier.inputs.flow import Flow, Trail, Use
from opblame.verifier.inputs.values import Random

LISTS = (
    ("cats_strings", "keys_strings", "classes_strings", "pool_strings"),
    ("cats_int64s", "keys_int64s", "pool_int64s"),
)
"""The attributes that list them, for strings and for numbers."""
PASSING = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Imputer", "StringNormalizer"}
PICKING = {"ArrayFeatureExtractor", "Gather"}
SPLITTING = {"Tokenizer", "StringSplit"}
SENTENCE = 8


@dataclass(frozen=True)
class _Known:
    values: tuple[object, ...]
    columns: tuple[int, ...] | None
    """Of the input's last axis. None for all."""
    are_words: bool


def with_categories(array: Array, name: str, flow: Flow | None, random: Random) -> Array:
    is_text = array.dtype.kind in "OU"
    found = list(_lookups(flow, name, is_text)) if flow and array.size else []
    if not found:
        return array
    table = array.astype(object).reshape(-1, array.shape[-1] if array.ndim else 1)
    for column in range(table.shape[1]):
        lists = [each for each in found if each.columns is None or column in [c % table.shape[1] for c in each.columns]]
        # An imputer lists only what stands for a missing value, so the longest list is the one that matters.
        if known := max(lists, key=lambda each: len(each.values), default=None):
            for row in range(len(table)):
                picked = [known.values[at] for at in random.integers(len(known.values), size=SENTENCE)]
                table[row, column] = " ".join(map(str, picked)) if known.are_words else picked[0]
    return table.reshape(array.shape).astype(array.dtype)


def _lookups(flow: Flow, start: str, is_text: bool) -> Iterator[_Known]:
    pending: list[tuple[str, tuple[int, ...] | None, bool]] = [(start, None, False)]
    seen = set()
    while pending:
        name, columns, are_words = pending.pop()
        for node, position in flow.readers.get(name, ()) if name not in seen else ():
            use = Use(node, position, Trail())
            listed = next(filter(None, map(use.attribute, LISTS[not is_text])), ())
            if values := tuple(v.decode(errors="replace") if isinstance(v, bytes) else v for v in listed):
                yield _Known(values, columns, are_words)
            if use.op in PICKING and not position and columns is None:
                picked = flow.constant(use.operand(1))
                if picked is not None and (use.op != "Gather" or use.attribute("axis", 0)):
                    pending.append((node.output[0], tuple(map(int, picked)), are_words))
            elif use.op in PASSING | PICKING | SPLITTING and (not position or use.op == "Concat"):
                pending.append((node.output[0], columns, are_words or use.op in SPLITTING))
            elif is_text and use.op in ("Where", "Expand") and node.output:  # As an imputer of strings becomes.
                pending.append((node.output[0], columns, are_words))
        seen.add(name)
