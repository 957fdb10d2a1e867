"""What the routes of models and waivers take and give. Keys are only ever added."""

from datetime import date, datetime
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from opblame.service.schemas.runs import Page, View
from opblame.store.runs.results import Result
from opblame.verifier.schema.options import Precision


class Point(View):
    run: str
    commit: str | None
    at: datetime


class ModelState(View):
    target: str
    precision: Precision
    result: Result
    errors: int
    waived: int
    latest: Point
    since: Point
    """The first of the unbroken row of runs with this verdict."""
    unverified: Point | None
    """A later run that ended with no report, so that `result` can't be better than `incomplete`."""
    behind: bool
    """Whether the model has changed since `latest`, in runs on other targets or at other precisions."""


class Model(View):
    id: str
    project: str
    repository: str | None
    name: str
    retired: bool
    result: Result | None
    """The worst of its states. Null if it is retired, or has no report from the default branch or from no branch."""
    states: list[ModelState]


class ModelChange(BaseModel):
    model_config = ConfigDict(extra="forbid")

    retired: bool


class ModelFilter(Page):
    project: str | None = None
    name: str | None = Field(None, description="A part of the name, in any case.")
    result: Result | None = None


class WaiverRequest(View):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    run: str
    """One that has the finding. The waiver holds for all runs of its model."""
    fingerprint: str
    reason: Annotated[str, StringConstraints(min_length=1, max_length=1000)]
    author: Annotated[str, StringConstraints(min_length=1, max_length=200)]
    expires: date
    """The last day on which it holds, in UTC."""


class Waiver(View):
    id: str
    model_id: str
    fingerprint: str
    subject: str
    reason: str
    author: str
    expires: date
    created_at: datetime


class WaiverFilter(Page):
    project: str | None = None
    model: str | None = Field(None, description="A model's id.")
