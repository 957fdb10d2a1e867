"""What the sandbox says an artifact holds. A hostile file may have taken that job over, so names are checked again."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, StringConstraints

from opblame.ci.waivers import MAX_WAIVERS, Waiver
from opblame.workers.sandbox.file_names import MAX_FILES, relative_name

MAX_MODELS = 100
"""In one pipeline."""
MAX_REMARKS = 20
REMARK_CHARACTERS = 500

FileName = Annotated[str, AfterValidator(lambda name: str(relative_name(name)))]
Remark = Annotated[str, StringConstraints(max_length=REMARK_CHARACTERS)]


class Part(BaseModel):
    role: Literal["model", "model_data", "converted", "converted_data", "inputs"]
    name: FileName
    number: NonNegativeInt
    """The name of its file in the job's results."""


class Model(BaseModel):
    path: FileName
    parts: list[Part] = Field(min_length=1, max_length=MAX_FILES)
    """The model itself comes first."""
    waivers: list[Waiver] = Field(default=[], max_length=MAX_WAIVERS)


class Manifest(BaseModel):
    models: list[Model] = Field(default=[], max_length=MAX_MODELS)
    problems: list[Remark] = Field(default=[], max_length=MAX_REMARKS)
    notes: list[Remark] = Field(default=[], max_length=MAX_REMARKS)


def remarks(texts: list[str]) -> list[str]:
    return [text[:REMARK_CHARACTERS] for text in texts[:MAX_REMARKS]]
