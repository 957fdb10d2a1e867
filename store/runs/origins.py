"""Where a run comes from, and the earlier run that it is therefore compared with."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StringConstraints
from sqlalchemy import select
from sqlalchemy.orm import Session

from opblame.store.runs.tables import ASIDE, DEFAULT_BRANCH, NO_BRANCH, Model, Run

USUAL_DEFAULTS = ("main", "master")
"""Taken for the default branch of a run that names none."""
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


def tier(run: Run) -> int:
    if run.pull_request or run.fix or run.from_fork:
        return ASIDE
    if run.on_default_branch or (not run.default_branch and run.branch in USUAL_DEFAULTS):
        return DEFAULT_BRANCH
    return ASIDE if run.branch else NO_BRANCH


def place(session: Session, run: Run) -> None:
    """A repeat stands where its run stood, and so does a commit that comes again, as when an old CI job is retried."""
    run.tier, first = tier(run), None
    if run.rerun_of:
        first = session.scalar(select(Run.as_of).filter_by(id=run.rerun_of))
    elif run.commit and run.tier != ASIDE:
        same = select(Run.as_of).filter_by(commit=run.commit, model_id=run.model_id, tier=run.tier)
        if retired_at := session.get_one(Model, run.model_id).retired_at:
            same = same.where(Run.as_of > retired_at)
        first = session.scalar(same.limit(1))
    run.as_of = first or run.created_at


def baseline(session: Session, run: Run) -> str | None:
    """The model's last run on the default branch that was started before this one and has a whole report."""
    same = select(Run.id).filter_by(model_id=run.model_id, tier=DEFAULT_BRANCH, precision=run.precision)
    earlier = same.filter_by(on_default_branch=True, status="done", stopped=False, rerun_of=None)
    earlier = earlier.where(Run.created_at < run.created_at)
    if run.on_default_branch:  # Or a second try would make the commit's new errors known.
        earlier = earlier.where(Run.as_of < run.as_of)
    return session.scalar(earlier.order_by(Run.as_of.desc(), Run.created_at.desc()).limit(1))
