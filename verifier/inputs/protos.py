"""Reads the `.pb` files of ONNX's test data."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from onnx import MapProto, OptionalProto, SequenceProto, TensorProto, helper, numpy_helper

from opblame.converters.backend import Array
from opblame.verifier.graph import limits
from opblame.verifier.graph.value_types import Wrapper
from opblame.verifier.schema.errors import InputError

MESSAGES: dict[str, Any] = {"sequence": SequenceProto, "optional": OptionalProto, "map": MapProto}
DAMAGE = (DecodeError, ArithmeticError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class Serialised:
    """The file does not say which message it holds. That is known only from the input that it is for."""

    path: Path
    label: str
    advice: str
    """For a file that is none of them."""

    def tensor(self) -> tuple[str, Array]:
        """With the name that it has in the file."""
        try:
            tensor = TensorProto.FromString(self.path.read_bytes())
            return tensor.name, self._array(tensor)
        except DAMAGE:
            raise InputError(f"{self.label} is truncated, or not a file of tensors. {self.advice}") from None

    def read(self, wrappers: Sequence[Wrapper]) -> object:
        if not wrappers:
            return self.tensor()[1]
        try:
            return self._value(MESSAGES[wrappers[0]].FromString(self.path.read_bytes()))
        except DAMAGE:
            raise InputError(f"{self.label} is truncated, or does not hold an ONNX {wrappers[0]}.") from None

    def _value(self, message: Any) -> Any:
        if isinstance(message, TensorProto):
            return self._array(message)
        if isinstance(message, MapProto):
            keys = [key.decode() for key in message.string_keys] or message.keys
            return dict(zip(keys, self._value(message.values), strict=True))
        held = [value for field, value in message.ListFields() if field.message_type]
        if isinstance(message, OptionalProto):
            return self._value(held[0]) if held else None
        if not (held or message.HasField("elem_type")):
            raise ValueError("no sequence")
        return [self._value(item) for items in held for item in items]

    def _array(self, tensor: TensorProto) -> Array:
        limits.check_tensor(self.label, tensor.dims, helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)
        if tensor.data_location == TensorProto.EXTERNAL:
            raise InputError(f"{self.label} keeps its values in another file. Save it with the values inside.")
        return numpy_helper.to_array(tensor)
