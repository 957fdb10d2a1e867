"""Builds a model once for a range, however often its process is replaced or its engine has to make room.

What the builder gave and said is kept in the folder that the setting `kept` names.
"""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..backend import Feeds, Program, RefusedError, Result, Settings
from .building import ranges, write_atomically
from .parsing import Parsed

_FLAGS = ("tf32", "strict", "weakly_typed")


def build_once(parsed: Parsed, feeds: Feeds, settings: Settings, build: Callable[[], Any], with_plan: bool) -> Any:
    """The plan that `build` gives, or without `with_plan` perhaps None. Raises as `build` does."""
    if not settings.get("kept"):
        return build()
    what = [str(parsed.model), ranges(parsed, feeds, settings), [settings.get(flag) for flag in _FLAGS], with_plan]
    record = Path(settings["kept"], f"{hashlib.sha256(json.dumps(what).encode()).hexdigest()[:32]}.json")
    if record.exists():
        said = json.loads(record.read_bytes())
        if "refusal" in said:
            raise RefusedError(said["refusal"], said["nodes"])
        parsed.warnings, parsed.unfit = (list(map(tuple, said[key])) for key in ("warnings", "unfit"))
        return record.with_suffix(".plan").read_bytes() if with_plan else None
    try:
        plan = build()
    except RefusedError as error:
        write_atomically(record, json.dumps({"refusal": str(error), "nodes": error.nodes}).encode())
        raise
    if with_plan:
        write_atomically(record.with_suffix(".plan"), plan)
    write_atomically(record, json.dumps({"warnings": parsed.warnings, "unfit": parsed.unfit}).encode())
    return plan


class Ranged:
    """A program that knows which feeds it was built for."""

    def __init__(self, run: Program, parsed: Parsed, feeds: Feeds, settings: Settings) -> None:
        self._run, self._parsed, self._settings = run, parsed, settings
        self._ranges = ranges(parsed, feeds, settings)

    def accepts(self, feeds: Feeds) -> bool:
        """Whether a build for these would be the same."""
        try:
            return ranges(self._parsed, feeds, self._settings) == self._ranges
        except RefusedError:
            return False

    def __call__(self, feeds: Feeds) -> Result:
        return self._run(feeds)
