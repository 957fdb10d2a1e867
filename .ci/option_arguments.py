"""Prints `opblame/option_arguments.py`. Editors and type checkers run no code, so they need the options written out."""

import inspect
import textwrap
from typing import Literal

from opblame.api import verify
from opblame.verifier.schema.option_fields import OPTION_FIELDS, OptionField

HEAD = '''"""The options of `opblame.verify`, for editors. `make options` writes this file: edit `Options` instead."""

from typing import Literal, TypedDict


class OptionArguments(TypedDict, total=False):'''


def written_type(option: OptionField) -> str:
    if option.spelling.parse:
        return f"{option.declared.annotation} | list[str] | str | None"
    item = repr(Literal[option.choices]).removeprefix("typing.") if option.choices else option.kind.__name__
    return f"{f'list[{item}]' if option.repeats else item} | None".replace("'", '"')


if __name__ == "__main__":
    print(HEAD)
    for name, option in OPTION_FIELDS.items():
        if name not in inspect.signature(verify).parameters:
            print(f"    {name}: {written_type(option)}")
            print(textwrap.fill(f'"""{option.help}"""', 120, initial_indent="    ", subsequent_indent="    "))
