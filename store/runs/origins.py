"""Where a run comes from, and the earlier run that it is therefore compared with."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StringConstraints
from sqlalchemy import select
from sqlalchemy.orm import Session

from opblame.store.runs.tables import Run

LABEL_CHARACTERS = 255
"""PostgreSQL limits the size of an index entry."""
Label = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=LABEL_CHARACTERS)]


class Origin(BaseModel):
    model_config = ConfigDict(from_attributes=True, use_attribute_docstrings=True)

    name: Label | None = None
    """The model's name across runs. By default, its file's name."""
    repository: Label | None = None
    commit: Label | None = None
    branch: Label | None = None
    default_branch: Label | None = None
    """A run whose `branch` is this one, outside a pull request, is the baseline of later runs."""
    pull_request: int | None = Field(default=None, ge=1, lt=2**31)
    from_fork: bool = False
    """A fork's own waivers do not count. It gets those of its baseline."""

    def columns(self, file_name: str) -> dict[str, object]:
        # A fork's pull request may come from a branch of the same name.
        on_default = (
            bool(self.branch) and self.branch == self.default_branch and not (self.pull_request or self.from_fork)
        )
        given = self.model_dump(include=set(Origin.model_fields))
        return given | {"name": self.name or file_name[:LABEL_CHARACTERS], "on_default_branch": on_default}


def baseline(session: Session, run: Run) -> str | None:
    """The last run of the same model on the default branch that was started before this one and has a report."""
    same = select(Run.id).filter_by(
        project=run.project, name=run.name, repository=run.repository, precision=run.precision
    )
    earlier = same.filter_by(on_default_branch=True, status="done", fix=None).where(Run.created_at < run.created_at)
    earlier = earlier.where(Run.rerun_of.is_(None))  # Running an old commit again must not bring its errors back.
    return session.scalar(earlier.order_by(Run.created_at.desc()).limit(1))
