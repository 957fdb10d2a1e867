"""A waiver keeps a finding from failing the command, for a stated reason and perhaps until a date."""

from datetime import date
from typing import Annotated, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from opblame.verifier.schema.fingerprints import DIGITS
from opblame.verifier.schema.options import Target
from opblame.verifier.schema.report import Finding, Kind, Stage

T = TypeVar("T")
MAX_WAIVERS = 500
"""That a server takes with one run."""
ONE_OR_SEVERAL = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Several = Annotated[list[T], ONE_OR_SEVERAL]
"""A list, or one text on its own."""


class Waiver(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    reason: str = Field(min_length=1)
    expires: date | None = None
    """The last day on which it holds."""
    fingerprint: str | None = None
    ops: Several[str] | None = Field(default=None, min_length=1)
    nodes: Several[str] | None = Field(default=None, min_length=1)
    model: str | None = None
    target: Target | None = None
    """Exactly as the finding has it, so that a waiver for one version does not excuse the next."""
    stage: Stage | None = None
    kind: Kind | None = None

    @field_validator("expires", mode="before")
    @classmethod
    def _is_a_day(cls, value: object) -> date | None:
        if value is None:
            return None
        try:
            return date.fromisoformat(str(value).strip())
        except ValueError:
            raise ValueError("write a day as YYYY-MM-DD, such as 2031-01-31") from None

    @field_validator("fingerprint")
    @classmethod
    def _is_a_fingerprint(cls, text: str | None) -> str | None:
        if text is None:
            return None
        if len(text) != DIGITS or text.lower().strip("0123456789abcdef"):
            raise ValueError(f"a fingerprint has {DIGITS} hex digits; copy it from the finding")
        return text.lower()

    @model_validator(mode="after")
    def _is_not_blanket(self) -> Self:
        if not (self.fingerprint or self.ops or self.nodes):
            raise ValueError("say which findings it is for, with `fingerprint`, `ops` or `nodes`")
        return self

    def has_expired(self, today: date) -> bool:
        return self.expires is not None and self.expires < today

    def matches(self, model: str, finding: Finding) -> bool:
        """Every op or node of a finding must be listed, or a waiver for Add would hide any fusion that holds one.

        To list a node, or its op, is to list what is inside it.
        """
        single = [
            (self.model, model),
            (self.fingerprint, finding.fingerprint),
            (self.target, finding.target),
            (self.stage, finding.stage),
            (self.kind, finding.kind),
        ]
        nodes = list(zip(finding.ops, finding.paths, finding.holders, strict=False))
        several = [
            (self.ops, [{op, *(each.op for each in holders)} for op, _, holders in nodes]),
            (self.nodes, [{path, *(each.path for each in holders)} for _, path, holders in nodes]),
        ]
        return all(wanted in (None, actual) for wanted, actual in single) and all(
            wanted is None or (actual and all(names.intersection(wanted) for names in actual))
            for wanted, actual in several
        )

    @property
    def subject(self) -> str:
        words = [self.fingerprint, *(self.ops or []), *(self.nodes or [])]
        return ", ".join(filter(None, words)) + (f" in {self.model}" if self.model else "")

    @property
    def excuse(self) -> str:
        return self.reason + (f" (until {self.expires})" if self.expires else "")
