"""What the routes of sweeps take and give, apart from the report. Keys are only ever added."""

from datetime import datetime
from typing import Annotated

from pydantic import ConfigDict, Field, StringConstraints

from opblame.service.schemas.problems import OP_NAME
from opblame.service.schemas.runs import Page, ProjectName, View
from opblame.store.sweeps.tables import SweepStatus
from opblame.verifier.schema.report import Verdict
from opblame.verifier.schema.sweep import Outcome, SweepOptions

OpName = Annotated[str, StringConstraints(strip_whitespace=True, pattern=OP_NAME)]


class SweepRequest(SweepOptions):
    model_config = ConfigDict(json_schema_extra={"examples": [{"targets": ["onnxruntime"], "ops": ["Gather"]}]})

    ops: list[OpName] = Field(default=[], max_length=1000)
    project: ProjectName | None = None

    @property
    def options(self) -> SweepOptions:
        return SweepOptions(**self.model_dump(exclude={"project"}))


class SweepResult(View):
    """One version of a target. The target `onnx` is PyTorch's exporter."""

    target: str
    version: str
    cases: dict[Outcome, int]
    verdict: Verdict | None = None
    """Set once the sweep has ended."""
    not_checked: list[str] = Field(default=[])


class Sweep(View):
    id: str
    project: str
    options: SweepOptions
    status: SweepStatus
    verdict: Verdict | None
    """Set once the sweep has ended."""
    progress: str = ""
    """How far the sweep is, and what it waits for."""
    parts: int = 0
    """Its jobs, on all targets together."""
    parts_done: int = 0
    parts_failed: int = 0
    """Those that were given up. Their cases are not checked."""
    results: list[SweepResult]
    """So far."""
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None


class SweepFilter(Page):
    project: str | None = None
    status: SweepStatus | None = None
