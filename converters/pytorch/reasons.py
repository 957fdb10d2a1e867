"""PyTorch's exceptions, which run to pages, as a line."""

import re
import textwrap

LENGTH = 400


def reason(error: BaseException) -> str:
    """The first paragraph of the innermost cause."""
    while error.__cause__:
        error = error.__cause__
    text = re.sub(r"\x1b\[[\d;]*m", "", str(error)).strip().split("\n\n")[0]
    return textwrap.shorten(f"{type(error).__name__}: {text}" if text else type(error).__name__, LENGTH)
