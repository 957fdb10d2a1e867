"""A flag for each option of a verification."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from typing import Any

from opblame.verifier.schema.option_fields import OPTION_FIELDS, OptionField, read_options


def add_option_flags(parser: ArgumentParser) -> None:
    """Each is None unless it is given, so that `opblame.toml` can set what the flags do not."""
    for option in OPTION_FIELDS.values():
        parser.add_argument(
            option.flag, *option.spelling.aliases, dest=option.field, default=None, help=_help(option), **_value(option)
        )


def option_flags(args: Namespace) -> dict[str, Any]:
    """The options that were given as flags."""
    return read_options(lambda option: getattr(args, option.field))


def _value(option: OptionField) -> dict[str, Any]:
    if option.kind is bool:
        return {"action": BooleanOptionalAction if option.default else "store_true"}
    return {
        "action": "append" if option.repeats else "store",
        "type": option.kind,
        "choices": option.choices or None,
        "metavar": option.spelling.metavar or None,
    }


def _help(option: OptionField) -> str:
    """In argparse's style: lower case, with no full stop."""
    remarks = []
    if option.spelling.examples:
        remarks.append(f"such as {', '.join(option.spelling.examples)}")
    if option.repeats:
        remarks.append("may be repeated")
    elif option.kind is not bool and option.default not in (None, ""):
        remarks.append(f"default: {option.default}")
    text = option.help[:1].lower() + option.help[1:].removesuffix(".")
    return (f"{text} ({'; '.join(remarks)})" if remarks else text).replace("%", "%%")
