"""A base for objects whose cached properties several threads fill."""

from typing import Self


class Shared:
    """Has its `__dict__` from the start.

    CPython 3.11 makes that on first use. If the collector lets another thread in at that moment, both make one, and the
    process later crashes on the values that the two had in common.
    """

    def __new__(cls, *_: object, **__: object) -> Self:
        vars(self := super().__new__(cls))
        return self
