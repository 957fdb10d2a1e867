"""Respells the names in an ONNX model: of its nodes, tensors, ops, attributes, axes and functions."""

from collections.abc import Callable
from typing import Any

import onnx

Spelling = Callable[[str | bytes], str]
"""Protobuf gives bytes for a name that is not UTF-8."""

NOT_NAMES = ("doc_string", "metadata_props")
TENSOR_NAME = onnx.TensorProto.DESCRIPTOR.fields_by_name["name"]


def as_text(name: str | bytes) -> str:
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def respell(message: Any, spell: Spelling) -> bool:
    """In place and at any depth. True if a name changed."""
    changed = False
    # Listing a tensor's fields would copy its data.
    for field, value in [(TENSOR_NAME, message.name)] if type(message) is onnx.TensorProto else message.ListFields():
        if field.type == field.TYPE_MESSAGE and field.name not in NOT_NAMES:
            for part in [value] if hasattr(value, "ListFields") else value:
                changed |= respell(part, spell)
        elif field.type != field.TYPE_STRING or field.name in NOT_NAMES:
            continue
        elif isinstance(value, str | bytes):
            if (name := spell(value)) != value:
                setattr(message, field.name, name)
                changed = True
        elif (names := list(map(spell, value))) != list(value):
            value[:] = names
            changed = True
    return changed
