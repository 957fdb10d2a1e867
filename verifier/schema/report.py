"""The report: one versioned document, of which every other output is a view. Cheap to import.

Stored reports must open in every later release, so keys are only ever added, and with a default.
"""

from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from opblame.verifier.schema.fingerprints import fingerprints
from opblame.verifier.schema.metrics import Metric
from opblame.verifier.schema.options import Precision
from opblame.verifier.schema.reasons import Caveat, Reason, Remedy

Verdict = Literal["pass", "fail", "incomplete"]
Severity = Literal["error", "warning"]
Stage = Literal["export", "precision", "convert", "optimize", "execute"]
Kind = Literal["values", "nan", "shape", "dtype", "unsupported", "crash"]
Status = Literal["agrees", "guilty", "disputed", "downstream", "not_checked"]
Activity = Literal[
    "load", "inputs", "data_set", "reference", "outputs", "conversion", "ops", "groups", "generation", "probes",
    "sizes", "ranges", "report", "reproducers",
]  # fmt: skip

Number = float | int | Literal["nan", "inf", "-inf"]
"""JSON has no non-finite numbers, so they are spelled out."""

ONNX = "onnx"
"""The `target` of what happens before any runtime: the export, `--converted` and `--precision`."""


class Element(BaseModel):
    """The element of a tensor that is furthest beyond its allowed error."""

    tensor: str
    index: list[int]
    expected: Number
    actual: Number
    allowed: float
    wrong: int
    """How many of the tensor's `size` elements are beyond their allowed error."""
    size: int


class Holder(BaseModel):
    """An If, a Loop, a Scan or the call of a local function."""

    path: str
    op: str


class Finding(BaseModel):
    severity: Severity
    caveat: Caveat | None = None
    """Why it is only a warning."""
    target: str
    stage: Stage
    kind: Kind
    nodes: list[str]
    """In the names of the model as the user gave it. Empty where no node could be singled out."""
    ops: list[str]
    """The op of each of `nodes`."""
    paths: list[str] = []
    """The `path` of each of `nodes`."""
    holders: list[list[Holder]] = []
    """For each of `nodes`, those that it is inside of, outermost first."""
    message: str
    cause: str = ""
    """Why it is refused, in plain words. Views show the findings with one cause as one."""
    advice: str = ""
    """What to do about it. Unlike `remedy`, it was not tried."""
    waiver: str = ""
    """Lines for `opblame.toml`, where the refusal may not hold for the user's own build of the target."""
    requirement: str = ""
    """`OUTPUT:METRIC`, where it is the mean of that which misses its bound."""
    sample: str = ""
    """The name of the inputs that showed it; see `Report.samples`."""
    worst: Element | None = None
    onnx_nodes: list[str] = []
    """The nodes of the exported or converted file, where that is not the user's model."""
    layers: list[str] = []
    module: str = ""
    source: str = ""
    """File, line and code, for a PyTorch program that was saved with stack traces."""
    remedy: str = ""
    """A change that was tried and cured the fault."""
    rewrite: Remedy | None = None
    """The same, for a program to read."""
    reproducer: str = ""
    """The name of its folder, where reproducers were written."""
    shareable: bool = False
    """Whether its reproducer holds random values in place of the model's weights and inputs."""
    fingerprint: str = Field(default="", pattern=r"^[0-9a-f]{0,64}$")
    """The same for the same fault after retraining and re-export, and unique in a report. The report fills it in."""
    change: Literal["", "new", "known"] = ""
    """Against `Report.baseline`, where there is one."""
    waived: str = ""
    """The reason of the waiver that keeps it from failing the command. The verdict takes no notice of waivers."""

    @model_validator(mode="after")
    def _fill_paths(self) -> Self:
        self.paths = self.paths or list(self.nodes)
        self.holders = self.holders or [[] for _ in self.nodes]
        return self


class OpResult(BaseModel):
    """One node on one target, at its worst over all samples."""

    target: str
    node: str
    path: str = ""
    """Unique in the model: the name, after those of the nodes and branches that it is inside of."""
    holder: str = ""
    """The path of the node that it is inside of, if any."""
    op: str
    status: Status
    error: Number | None = None
    allowed: float | None = None
    accumulated: Number | None = None
    """The largest error in its results when errors are left to spread. Known for `onnx`, and where an op is wrong."""
    noise_db: float | None = None
    """Signal to quantisation noise that this op adds, for a quantised `converted` file. Lower is worse."""
    headroom: float | None = None
    """How many times larger its results could be before they overflow, where a conversion gives them in float16."""
    reason: str = ""
    reason_code: Reason | None = None
    signature: str = ""
    """Input types and shapes, and attributes."""
    arguments: str = ""
    """Those of a PyTorch op that are no tensors, as `dim=1 keepdim=False`."""
    inputs: list[str] = []
    """The paths of the nodes that feed it, in its own graph or body."""

    @model_validator(mode="after")
    def _fill_path(self) -> Self:
        self.path = self.path or self.node
        return self


class OutputResult(BaseModel):
    """One output of the untouched model on one target, at its worst over the samples that are not probes."""

    target: str
    name: str
    agrees: bool
    atol_needed: Number | None = None
    """The least `--atol` that passes on its own; None where shape or dtype differ."""
    rtol_needed: Number | None = None
    zeros_pass: list[Literal["atol", "rtol"]] = []
    """Those of the two under which an output of all zeros would pass as well."""


class Measure(BaseModel):
    """One metric of one output on one target, against the source model."""

    target: str
    output: str
    metric: Metric
    mean: Number
    """Over all `rows` of all `samples`."""
    rows: int
    samples: int
    worst: Number
    """The mean over the rows of `worst_sample`."""
    worst_sample: str
    quartiles: list[Number]
    """Of the samples' means, from the least to the greatest."""


class NotChecked(BaseModel):
    """Obligations that are open for one reason. With neither nodes nor outputs, it is about the whole target."""

    reason: Reason
    message: str
    nodes: list[str] = []
    outputs: list[str] = []


class Build(BaseModel):
    """How the untouched model was built for a range of shapes, or what a profile of the user's engine is."""

    min_shapes: dict[str, list[int]]
    opt_shapes: dict[str, list[int]]
    max_shapes: dict[str, list[int]]
    declared: bool
    """Whether the user gave all of the range, as options, in a program or in an engine."""
    run_at: list[Literal["min", "opt", "max"]] = []
    flags: list[str] = []
    """trtexec's."""
    command: str = ""
    """Builds the same engine with trtexec."""


class TargetResult(BaseModel):
    name: str
    verdict: Verdict
    version: str = ""
    """Of the runtime or converter itself, where it could be started."""
    builds: int = 0
    not_checked: list[str] = []
    """What was asked for and could not be checked. Anything here rules out `pass`."""
    gaps: list[NotChecked] = []
    """The same, for a program to read."""
    notes: list[str] = []
    profiles: list[Build] = []


class Sample(BaseModel):
    """One set of inputs."""

    name: str
    origin: Literal["given", "generated", "probe"]
    tensors: dict[str, str]
    """Input name to type and shape, such as `int64[2,32]`."""
    rejected: str = ""
    """Why the reference could not run it, if so."""


class Divergence(BaseModel):
    """Where a target first gives another token than the reference."""

    step: int
    """From 1."""
    row: int
    """Of the batch."""
    expected: int
    actual: int
    margin: Number
    """How far the reference's best logit is above its second best there."""


class Generation(BaseModel):
    """Greedy generation on one target, with its own cache and tokens fed back. It has no part in the verdict."""

    target: str
    sample: str
    """The name of the first step's inputs."""
    steps: int = 0
    """How many tokens of each row were compared."""
    divergence: Divergence | None = None
    stopped: str = ""
    """Why the target could not go on, if so."""


class ModelInfo(BaseModel):
    name: str
    format: str
    nodes: int
    converted: str = ""
    known_as: str = ""
    """The name that waivers and baselines know it by, where the command was given one."""


class Baseline(BaseModel):
    """The earlier run that a report was compared with, and those of its findings that the report lacks."""

    name: str
    """A file's name or a run's address."""
    fixed: list[Finding] = []
    not_checked: list[Finding] = []
    """The report can't show that these are gone."""


class Upgrade(BaseModel):
    """Two versions of one target, the older first. The lists hold fingerprints; a fault that both have is in none."""

    before: str
    after: str
    broke: list[str] = []
    mended: list[str] = []
    not_compared: list[str] = []
    """Found on one version, where the other was not checked far enough to tell."""


class Timing(BaseModel):
    """How long the run spent on one of its stages, or waited for it."""

    stage: Activity
    target: str = ""
    seconds: float


class Report(BaseModel):
    format: Literal[1] = 1
    verdict: Verdict
    findings: list[Finding]
    model: ModelInfo
    precision: Precision = "fp32"
    caution: str = ""
    """What the verdict does not mean, though one would think so. Every view shows it first."""
    stopped: str = ""
    """Why the run ended before all was checked, as a sentence."""
    targets: list[TargetResult] = []
    ops: list[OpResult] = []
    outputs: list[OutputResult] = []
    metrics: list[Measure] = []
    samples: list[Sample] = []
    generations: list[Generation] = []
    seed: int = 0
    notes: list[str] = []
    environment: dict[str, str] = {}
    """Versions and hardware."""
    seconds: float = 0
    timings: list[Timing] = []
    baseline: Baseline | None = None
    upgrades: list[Upgrade] = []

    @model_validator(mode="after")
    def _fill_fingerprints(self) -> Self:
        if not all(finding.fingerprint for finding in self.findings):
            for finding, fingerprint in zip(self.findings, fingerprints(self), strict=True):
                finding.fingerprint = fingerprint
        return self
