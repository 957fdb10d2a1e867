"""What a run tells of itself while it is under way. Cheap to import."""

from pydantic import BaseModel, Field

from opblame.verifier.schema.report import Activity, Finding

MOST_LIVE_FINDINGS = 100

TITLES: dict[Activity, str] = {
    "load": "Loading the model",
    "inputs": "Choosing the inputs",
    "data_set": "Running the data set whole",
    "reference": "Running the references",
    "outputs": "Running the whole model",
    "conversion": "Checking the conversion",
    "ops": "Checking each op",
    "groups": "Searching for groups of ops",
    "generation": "Generating freely",
    "probes": "Trying edge values",
    "sizes": "Checking other sizes",
    "ranges": "Checking the range of shapes",
    "report": "Making the report",
    "reproducers": "Writing the reproducers",
}


def title(activity: Activity, target: str) -> str:
    return f"{TITLES[activity]} on {target}" if target else TITLES[activity]


class Watcher:
    """This one takes no notice."""

    def step(self, text: str, share: float) -> None:
        """`share` is an estimate of how much of the run is done, from 0 to 1. It never falls."""

    def finding(self, finding: Finding) -> None:
        """As soon as it is found. It has no fingerprint yet, and the report has the last word."""


class Live(BaseModel):
    """What a job has told so far."""

    share: float = Field(default=0, ge=0, le=1)
    findings: list[Finding] = Field(default=[], max_length=MOST_LIVE_FINDINGS)
