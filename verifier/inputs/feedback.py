"""Makes a step's inputs of the last step's outputs: a decoder's cache and token, and what `--feed` names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opblame.converters.backend import Array
from opblame.converters.containers import with_layout
from opblame.converters.process.tensors import Tensor, type_name
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Input
from opblame.verifier.inputs.declared import MOST_LISTED, mismatch, shape_problem, show
from opblame.verifier.inputs.decoders import Arrays, Decoder, Names, by_position, find_decoder
from opblame.verifier.inputs.values import cast, is_integer
from opblame.verifier.schema.errors import InputError


class MisfitError(InputError):
    """The outputs make no inputs that the model takes."""


@dataclass(frozen=True)
class Feedback:
    inputs: Mapping[str, Input]
    feeds: Mapping[str, str]
    """Each input that an output is fed to, to that output."""
    decoder: Decoder | None

    @property
    def logits(self) -> str:
        """The output that picks the next token, if one does."""
        return self.decoder.logits if self.decoder and self.decoder.takes_tokens else ""

    def following(self, arrays: Arrays, outputs: Mapping[str, Tensor]) -> Arrays:
        """Raises MisfitError."""
        if missing := [name for name in (*self.feeds.values(), self.logits) if name and name not in outputs]:
            raise MisfitError(f"there is no value for the output {missing[0]}")
        fed = {name: self._fed(outputs[output], output, self.inputs[name]) for name, output in self.feeds.items()}
        following = self.decoder.following(arrays, fed, self.scores(outputs)) if self.decoder else arrays | fed
        for name, array in following.items():
            if not self.inputs[name].wrappers and (problem := shape_problem(self.inputs[name], array.shape)):
                raise MisfitError(f"{name} would get the shape {show(array.shape)}, but {problem}")
        return following

    def scores(self, outputs: Mapping[str, Tensor]) -> Array | None:
        """The logits. Raises MisfitError."""
        if not self.logits:
            return None
        tensor = outputs.get(self.logits)
        if not (tensor and tensor.size and tensor.shape and floats.is_float(tensor.dtype)) or tensor.layout:
            raise MisfitError(f"the output {self.logits} holds no logits")
        return tensor.array()

    def _fed(self, tensor: Tensor, output: str, declared: Input) -> Array:
        have, want = tensor.dtype, declared.dtype
        if floats.is_float(have) and is_integer(want) and tensor.shape and tensor.size and not tensor.layout:
            best = by_position(tensor.array())[:, -1].argmax(axis=-1)
            return cast(best if declared.dims else best[0], want)
        if _kind(have) != _kind(want) or bool(tensor.layout) > bool(declared.wrappers):
            raise MisfitError(f"the output {output} is {tensor.describe()}, and the input is {declared.describe()}")
        return with_layout(np.array(tensor.array(), want), tensor.layout)


def find_feedback(
    inputs: Sequence[Input], names: Names, feed: Mapping[str, str], float_outputs: set[str]
) -> Feedback | None:
    """`feed` is the user's, from output to input. None for a model with nothing to feed back."""
    by_name, feeds, greedy = {each.name: each for each in inputs}, dict[str, str](), None
    in_order = {str(at): name for at, name in enumerate(dict.fromkeys(names.outputs.values()))}
    for written, label in feed.items():
        if not (output := names.outputs.get(written) or in_order.get(written)):
            listed = ", ".join(list(names.outputs)[:MOST_LISTED])
            raise InputError(f"--feed: the model has no output named {written!r}. It gives {listed}.")
        if not (name := names.inputs.get(label)):
            raise mismatch(f"--feed: the model has no input named {label!r}", inputs)
        if name in feeds or (greedy and greedy[0] == name):
            raise InputError(f"--feed names the input {label} twice. Give it one output.")
        if output in float_outputs and is_integer(by_name[name].dtype) and len(by_name[name].dims or ()) == 2:
            greedy = name, output
        else:
            feeds[name] = output
    decoder = find_decoder(inputs, names, bool(feeds), greedy)
    return Feedback(by_name, {**(decoder.caches if decoder else {}), **feeds}, decoder) if decoder or feeds else None


def _kind(dtype: np.dtype[np.generic]) -> str:
    return "float" if floats.is_float(dtype) else "integer" if is_integer(dtype) else type_name(dtype)
