"""The inputs of a module's next steps, which show its export what axes grow from step to step."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from opblame.converters.backend import Array
from opblame.converters.process import tensors
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Axis, Input
from opblame.verifier.inputs.decoders import Arrays, Names
from opblame.verifier.inputs.feedback import Feedback, find_feedback
from opblame.verifier.schema.errors import InputError

STEPS = 2
"""After the first. The second of them is the first whose cache was made from one."""

Call = Callable[[Arrays], Arrays | None]
"""The module's outputs by name. None where it fails."""


def later_steps(
    call: Call, first: Arrays, labels: Mapping[str, str], feed: Mapping[str, str], folder: Path
) -> list[Arrays]:
    """Empty where the sizes of the `first` step do for all. `labels` are further names of the outputs."""
    if not (outputs := call(first)):
        return []
    names = Names({name: name for name in first}, {name: name for name in outputs} | dict(labels))
    scores = {name for name, array in outputs.items() if floats.is_float(array.dtype)}

    def follow(feedback: Feedback | None) -> list[Arrays]:
        steps, given = [first], outputs
        while feedback and len(steps) <= STEPS:
            try:
                following = feedback.following(steps[-1], tensors.store(folder, given, owned=True))
            except InputError:
                break
            if not (results := call(following)):
                break
            steps, given = [*steps, following], results
        return steps[1:]

    try:
        fixed = find_feedback([Input(name, a.dtype, a.shape) for name, a in first.items()], names, feed, scores)
    except InputError:  # The run says what is wrong, or finds these names in a converted file.
        return []
    if not fixed or len(follow(fixed)) == STEPS:
        return []
    fed = {name: outputs[output].shape for name, output in fixed.feeds.items()}
    free = [_growing(name, array, fed.get(name, ())) for name, array in first.items()]
    return follow(find_feedback(free, names, feed, scores))


def _growing(name: str, array: Array, next_shape: Sequence[int]) -> Input:
    """Any axis may change that is not known to stay. Those of one place and size have one symbol."""
    stays = next_shape if len(next_shape) == array.ndim else ()
    dims = [size if stays and stays[at] == size else Axis(f"axis{at}_of_{size}") for at, size in enumerate(array.shape)]
    return Input(name, array.dtype, tuple(dims))
