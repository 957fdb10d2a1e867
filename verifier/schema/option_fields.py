"""The fields of `Options` as users write them. Flags, TOML keys, the form and the upload page are made of these."""

from collections.abc import Callable
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, Field, create_model
from pydantic.fields import FieldInfo

from opblame.verifier.schema.options import Options, Spelling

Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class OptionField:
    name: str
    """The key in `opblame.toml`, and the argument in Python."""
    declared: FieldInfo
    spelling: Spelling

    @property
    def field(self) -> str:
        """The field of the form."""
        return self.spelling.singular or self.name

    @property
    def flag(self) -> str:
        return f"--{self.field.replace('_', '-')}"

    @property
    def label(self) -> str:
        return self.spelling.label or self.name.replace("_", " ").capitalize()

    @property
    def help(self) -> str:
        return " ".join((self.declared.description or "").split())

    @property
    def default(self) -> Any:
        return self.declared.get_default(call_default_factory=True)

    @property
    def repeats(self) -> bool:
        return get_origin(self._type) is list

    @property
    def choices(self) -> tuple[Any, ...]:
        return get_args(self._item_type) if get_origin(self._item_type) is Literal else ()

    @property
    def kind(self) -> type:
        """Of the value or, where the option repeats, of each item: bool, int, float or str."""
        kind: type = type(self.choices[0]) if self.choices else self._item_type
        return kind

    @property
    def annotation(self) -> Any:
        """For pydantic to validate what is written."""
        limits = [] if self.spelling.parse else [each for each in self.declared.metadata if each is not self.spelling]
        return Annotated[self._type, *limits] if limits else self._type

    def read(self, written: Any) -> Any:
        """The value for `Options`. Raises InputError."""
        if self.spelling.parse:
            return self.spelling.parse(written)
        return list(dict.fromkeys(written)) if self.repeats else written

    def texts(self, value: Any) -> list[str]:
        """What to send in the form's field."""
        if self.spelling.write:
            return self.spelling.write(value)
        return [str(item) for item in (value if self.repeats else [value])]

    @property
    def _type(self) -> Any:
        """Without None, which is written by leaving the option out."""
        declared = list[str] if self.spelling.parse else self.declared.annotation
        if get_origin(declared) in (Union, UnionType):
            [declared] = [member for member in get_args(declared) if member is not NoneType]
        return declared

    @property
    def _item_type(self) -> Any:
        item = get_args(self._type)[0] if self.repeats else self._type
        return get_args(item)[0] if get_origin(item) is Annotated else item


OPTION_FIELDS = {
    name: OptionField(name, field, next((each for each in field.metadata if isinstance(each, Spelling)), Spelling()))
    for name, field in Options.model_fields.items()
}


def read_options(written: Callable[[OptionField], Any]) -> dict[str, Any]:
    """Values for `make_options`. `written` gives what the user wrote for an option, or None."""
    given = [(option, written(option)) for option in OPTION_FIELDS.values()]
    return {option.name: option.read(value) for option, value in given if value is not None}


def with_option_fields(
    name: Callable[[OptionField], str], annotation: Callable[[OptionField], Any]
) -> Callable[[type[Model]], type[Model]]:
    """A class decorator that adds a field for each option, which is None unless it is given."""

    def decorate(model: type[Model]) -> type[Model]:
        fields: dict[str, Any] = {
            name(option): (annotation(option) | None, Field(None, description=option.help))
            for option in OPTION_FIELDS.values()
        }
        return create_model(
            model.__name__, __base__=model, __doc__=model.__doc__, __module__=model.__module__, **fields
        )

    return decorate
