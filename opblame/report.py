"""The report as a Python caller gets it: the schema's document, which can also show and judge itself."""

import os
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from pathlib import Path

from opblame.ci.config import read_config, read_waivers
from opblame.ci.gate import STATUS, Verified, judge, outcome_of, summarise
from opblame.ci.waivers import Waiver
from opblame.verifier.schema import report
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.escaping import for_terminal
from opblame.views import terminal

Waivers = str | os.PathLike[str] | Mapping[str, object] | Iterable[Mapping[str, object]]


class Report(report.Report):
    """What a verification found. `str(report)` is the text that `opblame verify` prints."""

    def __str__(self) -> str:
        return terminal.render(outcome_of(self.model.name, self))

    def assert_passed(self, waivers: Waivers | None = None, *, name: str | None = None) -> None:
        """Raise where `opblame verify` would not exit with 0. The report itself stays as it is.

        Args:
            waivers: The path of an `opblame.toml`, or mappings with the keys of its `[[waivers]]`.
            name: What waivers know the model by. By default its file's name.

        Raises:
            AssertionError: With the report's text, for an error that is not waived or something that was not checked.
            InputError: For a waiver that can't be read.
        """
        __tracebackhide__ = True  # pytest then shows the caller's line.
        known, today = [] if waivers is None else _read(waivers), datetime.now(UTC).date()
        marked = self.model_copy(update={"findings": [finding.model_copy() for finding in self.findings]})
        outcome = judge(name or self.model.name, Verified(marked), known, "error", today)
        if STATUS[outcome.result]:
            # A file may hold other models' waivers, which are not expected to match.
            notices = summarise([outcome], known, not isinstance(waivers, str | os.PathLike), today).notices
            raise AssertionError("\n".join([terminal.render(outcome), *map(for_terminal, notices)]))


def _read(waivers: Waivers) -> list[Waiver]:
    if not isinstance(waivers, str | os.PathLike):
        return read_waivers([waivers] if isinstance(waivers, Mapping) else waivers)
    if not Path(waivers).is_file():
        raise InputError(
            f"{waivers} is not a file. Give an opblame.toml, or waivers such as {{'fingerprint': ..., 'reason': ...}}."
        )
    return read_config(Path(waivers)).waivers
