"""Ops on strings, as text pipelines and lookup tables become."""

import re
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from ..backend import Array
from .corrections import MICROSOFT, ML, Call, choose, corrects

START, END = "\x02", "\x03"


@corrects("StringNormalizer")
def string_normalizer(
    call: Call,
    x: Array,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Array:
    """A stop word is a whole element. Accents stay."""
    if x.shape[:-1] not in ((), (1,)):
        raise ValueError("the input must be a vector, or a matrix of one row")
    cases: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": _lower, "UPPER": _upper}
    fold = cases["NONE" if is_case_sensitive else "LOWER"]
    change, stops = choose(cases, case_change_action), set(map(fold, stopwords))
    kept = [change(text) for text in x.flat if fold(text) not in stops]
    return np.array(kept or [""], object).reshape(*x.shape[:-1], -1)


def _lower(text: str) -> str:
    """One letter for one, as C's locales do it."""
    return "".join(letter.lower()[0] for letter in text)


def _upper(text: str) -> str:
    return "".join(upper if len(upper := letter.upper()) == 1 else letter for letter in text)


@corrects("Tokenizer", domain=MICROSOFT)
def tokenizer(
    call: Call,
    x: Array,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Array:
    def tokens(text: str) -> list[str]:
        if tokenexp or list(separators) == [""]:
            found = [match[0] for match in _pattern(tokenexp or "(?s).").finditer(text)]
        else:
            found = [text]
            for separator in map(_pattern, separators):
                found = [part for whole in found for part in separator.split(whole)[:: separator.groups + 1]]
        return [token for token in found if len(token) >= mincharnum]

    rows = [tokens(text) for text in x.flat]
    rows = [[START, *row, END] for row in rows] if mark else rows
    width = max(map(len, rows), default=0)
    return np.array([row + [pad_value] * (width - len(row)) for row in rows], object).reshape(*x.shape, width)


def _pattern(expression: str) -> re.Pattern[str]:
    """The op takes RE2's syntax, whose classes hold only ASCII. Python warns of a POSIX class, which it misreads."""
    try:
        with warnings.catch_warnings(action="error"):
            return re.compile(expression, re.ASCII)
    except (re.error, FutureWarning):
        raise NotImplementedError(f"the expression {expression}") from None


@corrects("CategoryMapper", domain=ML)
def category_mapper(
    call: Call,
    x: Array,
    *,
    cats_strings: Sequence[str],
    cats_int64s: Sequence[int],
    default_string: str = "_Unused",
    default_int64: int = -1,
) -> Array:
    if x.dtype.kind in "OU":
        numbers = dict(zip(cats_strings, cats_int64s, strict=True))
        return np.array([numbers.get(text, default_int64) for text in x.flat], np.int64).reshape(x.shape)
    texts = dict(zip(cats_int64s, cats_strings, strict=True))
    return np.array([texts.get(number, default_string) for number in x.flat], object).reshape(x.shape)
