"""What the API takes and gives, apart from the report. Keys are only ever added."""

from datetime import datetime
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, StringConstraints

from opblame.service.schemas.problems import PROJECT_NAME
from opblame.store.runs.results import Result
from opblame.store.stats.queries import MOST_DAYS
from opblame.store.tables import Role, RunStatus, Scope
from opblame.verifier.schema.options import Options, Precision
from opblame.verifier.schema.report import Finding, Kind, Severity, Stage, Status, Verdict

ProjectName = Annotated[str, StringConstraints(pattern=PROJECT_NAME)]
TokenName = Annotated[str, StringConstraints(min_length=1, max_length=200)]
Days = Annotated[int, Field(ge=1, le=MOST_DAYS, description="Today in UTC, and the days before it.")]


class View(BaseModel):
    model_config = ConfigDict(from_attributes=True, use_attribute_docstrings=True)


class RunFile(View):
    role: Role
    name: str
    sha256: str
    size: int


class Run(View):
    id: str
    project: str
    model: str
    """The file's name."""
    name: str
    """The model's name across runs."""
    model_id: str
    repository: str | None
    commit: str | None
    branch: str | None
    default_branch: str | None
    pull_request: int | None
    from_fork: bool
    baseline: str | None
    """The last earlier run with a report of this name, project, repository and precision on the default branch."""
    status: RunStatus
    verdict: Verdict | None
    """Set once the status is `done`."""
    result: Result | None = None
    """The verdict in the light of today's waivers: `accepted` where every error is waived."""
    waived: int = 0
    """How many of its errors are."""
    progress: str
    """What the run is doing, or what it waits for."""
    share: float | None
    """An estimate of how much of its work is done, from 0 to 1, while it runs."""
    stopped: bool
    """Whether a limit cut it short, so that its report leaves things unchecked."""
    error: str | None
    """Why there is no report, when the status is `error`."""
    crashed: bool
    """Whether that `error` is a failure of opblame or its workers, and not of what was sent."""
    errors: int
    warnings: int
    options: Options
    files: list[RunFile]
    reused_from: str | None
    """The earlier run whose report this one has."""
    rerun_of: str | None
    fix: str | None
    """For a run that repairs its model, the name of the file to make. Its verdict and report are of that file."""
    fix_of: str | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


class RunFinding(Finding):
    run: str
    project: str
    model: str
    name: str
    branch: str | None
    created_at: datetime


class FailingOp(View):
    op: str
    target: str
    precision: Precision
    failing_now: int
    """In how many models' present state it fails, with no waiver. `days` has no say in this."""
    waived_now: int
    """In how many more it fails, and is waived."""
    op_failing_now: int
    """As `failing_now`, for the op on all targets and at all precisions together. This sets the order."""
    op_models: int
    """Likewise for `models`."""
    models: int
    """How many models it failed in. Runs with the same project, repository and name are of one model."""
    models_checked: int
    """How many models it was checked in, on this target at this precision."""
    failure_rate: float
    """`models` over `models_checked`."""
    runs: int
    findings: int
    trend: list[int]
    """The runs in which it failed on each of the last `days`, or 30, days in UTC. Today comes last."""
    first_seen: datetime
    """Ever, whatever `days` is."""
    last_seen: datetime


class Comparison(View):
    baseline: str | None
    """The run compared with. Where there is none, every finding is new."""
    new: list[Finding]
    known: list[Finding]
    fixed: list[Finding]
    """The baseline's findings that are gone, from a target that was fully checked."""
    not_checked: list[Finding]
    """The baseline's findings that are absent, but that this run can't show to be gone."""
    caution: str = ""
    """Why a finding that is absent may not have been fixed, such as other inputs."""


class Worker(View):
    id: str
    host: str
    pid: int | None
    abilities: list[str]
    """The targets that it can complete, and `pt2` if it has PyTorch."""
    problems: dict[str, str]
    """Why it lacks each other ability."""
    versions: dict[str, str]
    gpu: str | None
    sandbox: str
    draining: bool
    started_at: datetime


class TokenRequest(View):
    model_config = ConfigDict(extra="forbid")

    project: ProjectName
    """Made if it is new."""
    name: TokenName
    scope: Scope


class Token(View):
    id: str
    project: str
    name: str
    scope: Scope
    created_at: datetime
    revoked_at: datetime | None


class NewToken(Token):
    token: str
    """Shown only now."""


class Page(BaseModel):
    """A misspelt filter is an error, or the answer would look like that of the filter."""

    model_config = ConfigDict(extra="forbid")

    limit: int = Field(100, ge=1, le=1000)
    offset: int = Field(0, ge=0, le=2**31 - 1)


class RunFilter(Page):
    project: str | None = None
    name: str | None = None
    model_id: str | None = None
    branch: str | None = None
    status: RunStatus | None = None
    verdict: Verdict | None = None


class ComparisonFilter(View):
    model_config = ConfigDict(extra="forbid")

    baseline: str | None = None
    """A run to compare with, in place of the run's own baseline."""


class OpResultFilter(Page):
    target: str | None = None
    op: str | None = None
    status: Status | None = None


class FailingOpFilter(Page):
    project: str | None = None
    target: str | None = None
    precision: Precision | None = None
    stage: Stage | None = None
    severity: Severity = "error"
    branch: str | None = None
    days: Days | None = None


class FindingFilter(Page):
    project: str | None = None
    op: str | None = None
    target: str | None = None
    precision: Precision | None = None
    stage: Stage | None = None
    kind: Kind | None = None
    severity: Severity | None = None
    branch: str | None = None
    days: Days | None = None
