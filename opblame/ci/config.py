"""Reads `opblame.toml`. Any mistake stops the command, since a misspelt key would leave something unchecked."""

import difflib
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, Strict, ValidationError, field_validator

from opblame.ci.waivers import ONE_OR_SEVERAL, Several, Waiver
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.option_fields import OptionField, read_options, with_option_fields

MAX_BYTES = 1024**2


def _key_type(option: OptionField) -> Any:
    def is_readable(written: object) -> object:
        try:
            option.read(written)
        except InputError:
            form, examples = option.spelling.metavar, ", ".join(f'"{each}"' for each in option.spelling.examples)
            raise ValueError(f"write each {option.field} as {form}, such as {examples}") from None
        return written

    if option.spelling.parse:
        return Annotated[option.annotation, ONE_OR_SEVERAL, AfterValidator(is_readable)]
    if option.repeats:  # An empty list would read as "none", and mean "the default".
        return Annotated[option.annotation, Field(min_length=1), ONE_OR_SEVERAL]
    if option.kind is float:  # Or `atol = true` would be a tolerance of 1.
        return Annotated[option.annotation, Strict()]
    return option.annotation


@with_option_fields(lambda option: option.name, _key_type)
class Settings(BaseModel):
    """The keys that may stand at the top of the file, for all models, or under one."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, str_strip_whitespace=True)

    def options(self) -> dict[str, Any]:
        return read_options(lambda option: getattr(self, option.name))


class Entry(Settings):
    path: str = Field(min_length=1)
    name: str = ""
    inputs: Several[str] = []
    converted: str = ""
    engine: str = ""

    @field_validator("path", "inputs", "converted", "engine")
    @classmethod
    def _with_slashes(cls, value: str | list[str]) -> str | list[str]:
        """One file serves a team's Windows and Linux machines."""
        paths = [path.replace("\\", "/") for path in ([value] if isinstance(value, str) else value)]
        if any(character < " " for path in paths for character in path):
            raise ValueError("a backslash starts an escape in TOML; write paths with /")
        return paths[0] if isinstance(value, str) else paths

    @property
    def title(self) -> str:
        return self.name or Path(self.path).name


class Config(Settings):
    models: list[Entry] = []
    waivers: list[Waiver] = []


def read_config(path: Path) -> Config:
    if not path.exists():
        raise InputError(f"{path} does not exist. Name a MODEL, or list the models in an opblame.toml.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES // 1024**2} MiB, so it is hardly an opblame.toml.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        config = Config.model_validate(tomllib.loads(text))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8, which TOML requires. Save it again as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.{_show_line(text, str(error))}") from None
    except ValidationError as error:
        raise InputError(f"{path}: {_explain(_first(error))}") from None

    titles = [entry.title for entry in config.models]
    if repeated := next((title for title in titles if titles.count(title) > 1), None):
        raise InputError(f"{path}: two [[models]] are called {repeated!r}. Give each its own `name`.")
    for number, waiver in enumerate(config.waivers, 1):
        if titles and waiver.model not in (None, *titles):
            known = _suggest(waiver.model or "", titles)
            raise InputError(f"{path}: [[waivers]] number {number}: no model is called {waiver.model!r}. {known}")
    return config


def read_waivers(given: Iterable[object]) -> list[Waiver]:
    """From mappings with the keys of `[[waivers]]`."""
    waivers = list(given)
    if wrong := [each for each in waivers if not isinstance(each, Mapping)]:
        raise InputError(f"A waiver is a mapping such as {{'fingerprint': ..., 'reason': ...}}, not {wrong[0]!r}.")
    try:
        return Config.model_validate({"waivers": waivers}).waivers
    except ValidationError as error:
        raise InputError(_explain(_first(error))) from None


def _first(error: ValidationError) -> Mapping[str, Any]:
    """A misspelt key also shows as a missing one."""
    return min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")


def _show_line(text: str, message: str) -> str:
    """With escapes, so that a curly quote or a no-break space shows."""
    if not (place := re.search(r"at line (\d+)", message)):
        return ""
    line = text.split("\n")[int(place[1]) - 1][:120]
    return f" The line is {line!a}." + (" Write paths with /." if "\\" in line else "")


def _explain(error: Mapping[str, Any]) -> str:
    location = list(error["loc"])
    table: type[BaseModel] = Config
    where = ""
    if location[0] in ("models", "waivers"):
        if len(location) == 1 or error["type"] == "model_type":
            return f"start each of the {location[0]} with the line [[{location[0]}]], in double brackets."
        table = Entry if location[0] == "models" else Waiver
        where, location = f"[[{location[0]}]] number {location[1] + 1}: ", location[2:]
    reason = error["msg"].removeprefix("Value error, ")
    if not location:
        return f"{where}{reason}."
    key = location[0]
    if error["type"] == "missing":
        return f"{where}`{key}` is missing."
    if error["type"] != "extra_forbidden":
        return f"{where}{key} = {str(error['input'])[:80]!r}: {reason}."
    if key in Config.model_fields and key != "targets":
        return f"{where}`{key}` does not belong here. Move it above the first [[...]] line, or under a model."
    return f"{where}there is no key `{key}`. {_suggest(key, list(table.model_fields))}"


def _suggest(word: str, choices: list[str]) -> str:
    close = difflib.get_close_matches(word.lower(), choices, n=1, cutoff=0.7)
    return f"Did you mean `{close[0]}`?" if close else f"Choose from: {', '.join(choices)}."
