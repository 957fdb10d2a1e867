"""The form that starts a run."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Annotated, Any, get_origin

from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, ConfigDict, Field, ValidationError, WithJsonSchema

from opblame.ci.config import read_waivers
from opblame.ci.waivers import MAX_WAIVERS, Waiver
from opblame.service.api.auth import project_for
from opblame.service.api.bodies import Multipart, Part
from opblame.service.schemas.problems import explain
from opblame.service.schemas.runs import ProjectName
from opblame.store.access import Caller
from opblame.store.core import Store
from opblame.store.files import Upload
from opblame.store.runs.origins import Origin
from opblame.store.runs.steps import File, Submission
from opblame.store.tables import Role
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.option_fields import OPTION_FIELDS, read_options, with_option_fields
from opblame.verifier.schema.options import make_options
from opblame.workers.sandbox.file_names import ENGINE_SUFFIXES, MAX_FILES, check_distinct, relative_name

MAX_FIELD_BYTES = 4096
MAX_PARTS = MAX_FILES + 1000
ROLES: dict[str, Role] = {role: role for role in ("model", "model_data", "converted", "converted_data", "inputs")}
ROLES["engine"] = "given_engine"
FIXED = "fixed.onnx"
STORED = re.compile(r"sha256:([0-9a-f]{64})/(.+)", re.DOTALL)

FilePart = Annotated[File, WithJsonSchema({"type": "string", "format": "binary"})]


@with_option_fields(lambda option: option.field, lambda option: option.annotation)
class RunForm(Origin, BaseModel):
    """In place of any file, send the text `sha256:HASH/NAME` to use one that the project holds."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True, protected_namespaces=())

    model: FilePart
    """An ONNX, .pt2, TorchScript or Paddle model, or a zip or tar that holds one with its weights and inputs."""
    model_data: list[FilePart] = []
    """The model's external data, or Paddle's weights. Each file's name is its path from the model."""
    converted: FilePart | None = None
    """An ONNX file made from the model, to check against it."""
    converted_data: list[FilePart] = []
    inputs: list[FilePart] = []
    """Files whose names share a folder, such as `test_data_set_0/input_0.pb`, are read as that folder."""
    engine: FilePart | None = None
    """A TensorRT engine that was built from the model, to check against it."""
    project: ProjectName | None = None
    save_engine: bool = False
    waiver: list[str] = Field(default=[], max_length=MAX_WAIVERS)
    """A JSON object with the keys of a waiver in `opblame.toml`."""
    fix: str | None = None
    """`true`, or the name of the file to make, repairs the model as `opblame fix` does."""


def request_body() -> dict[str, Any]:
    """The form for the OpenAPI document, which FastAPI can't see since the route reads it itself."""
    schema = RunForm.model_json_schema()
    for part in schema["properties"].values():  # A form has no null: a field is there or not.
        part.update(part.pop("anyOf", [{}])[0])
        part.pop("default", None)
    return {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": schema}}}}


@dataclass
class FormReader:
    """Streams a form's files into the store. Whatever happens, `uploads` lists what the caller must discard."""

    store: Store
    uploads: list[Upload] = field(default_factory=list)

    async def read(self, body: Multipart, caller: Caller, idempotency_key: str | None) -> Submission:
        values: dict[str, list[File | str]] = defaultdict(list)
        parts = 0
        async for part in body:
            if (parts := parts + 1) > MAX_PARTS:
                raise InputError(f"The form has more than {MAX_PARTS} parts.")
            # A field that is dropped in silence, such as `targets`, would let a run pass without what it asked for.
            if part.name not in RunForm.model_fields:
                raise InputError(f"There is no field {part.name!r}. There are {', '.join(RunForm.model_fields)}.")
            if values[part.name] and not _repeats(part.name):
                raise InputError(f"The field {part.name} may be sent only once.")
            if value := await self._value(part, body):
                values[part.name].append(value)
        form = _validated(values)
        return _submission(
            form, await run_in_threadpool(project_for, self.store, caller, form.project), idempotency_key
        )

    async def _value(self, part: Part, body: Multipart) -> File | str:
        role = ROLES.get(part.name)
        if role and part.filename:
            name = _file_name(role, part.filename)
            self.uploads.append(upload := await self.store.files.put(body.content()))
            return File(role, name, upload.sha256)
        data = b""
        async for chunk in body.content():
            if len(data := data + chunk) > MAX_FIELD_BYTES:
                raise InputError(f"The field {part.name} has no file name, and is over {MAX_FIELD_BYTES} bytes.")
        text = data.decode(errors="replace")
        if not role or not text:
            return text
        if not (stored := STORED.fullmatch(text)):
            raise InputError(f"The field {part.name} must be a file. With curl, write -F {part.name}=@FILE.")
        return File(role, _file_name(role, stored[2]), stored[1])


def _repeats(name: str) -> bool:
    is_list = get_origin(RunForm.model_fields[name].annotation) is list
    return is_list or any(option.repeats for option in OPTION_FIELDS.values() if option.field == name)


def _file_name(role: Role, sent: str) -> str:
    """Some clients send a whole path. Only for a model does that say nothing."""
    return str(relative_name(PurePosixPath(sent).name if role in ("model", "converted", "given_engine") else sent))


def _validated(values: dict[str, list[File | str]]) -> RunForm:
    if not values["model"]:
        raise InputError("The field model is missing. With curl, write -F model=@FILE.")
    try:
        return RunForm.model_validate({key: got if _repeats(key) else got[0] for key, got in values.items() if got})
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{first['loc'][0]} {first['input']!r}: {explain(first)}.") from None


def _submission(form: RunForm, project: str, idempotency_key: str | None) -> Submission:
    if form.converted_data and not form.converted:
        raise InputError("The field converted_data needs the field converted.")
    source = [form.model, *form.model_data]
    converted = [form.converted, *form.converted_data] if form.converted else []
    for folder in (source, converted, [file for file in form.inputs if "/" in file.name]):
        check_distinct(file.name for file in folder)
    options = make_options(**read_options(lambda option: getattr(form, option.field)))
    for file in (*source, *converted, *form.inputs):
        if file.name.lower().endswith(ENGINE_SUFFIXES):
            raise InputError(f"{file.name} is an engine. Send it as engine, beside the model that it was built from.")
    fix = None if form.fix in (None, "false") else FIXED if form.fix == "true" else _file_name("model", form.fix or "")
    if fix and (form.engine or form.save_engine):
        raise InputError("fix repairs a model, and neither takes nor saves an engine. Leave that out.")
    files = [source[0], *converted[:1], *filter(None, [form.engine]), *source[1:], *converted[1:], *form.inputs]
    waivers = _waivers(form.waiver, form.name or form.model.name)
    return Submission(project, files, options, form.save_engine, idempotency_key, origin=form, waivers=waivers, fix=fix)


def _waivers(texts: list[str], model: str) -> list[Waiver]:
    try:
        waivers = read_waivers(map(json.loads, texts))
    except (ValueError, RecursionError):
        raise InputError(
            'Write each waiver as JSON, such as {"fingerprint": "c18f27682812", "reason": "Reported"}.'
        ) from None
    return [waiver for waiver in waivers if waiver.model in (None, model)]
