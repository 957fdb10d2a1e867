"""Evaluates a Graph with numpy.

Values are computed on demand, starting from the outputs. That needs no order among the layers, and it never
touches the branch of a conditional that is not taken.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

import numpy as np

from ..backend import Array, Feeds
from .dtypes import convert, fits, widen
from .graph import Graph, Layer, Loop, Tensor, downstream
from .kernels import StopError, UnknownError, explain
from .loops import iterate, stack


@dataclass(frozen=True)
class Missing:
    """Stands in for a tensor that we could not compute, and for everything computed from it."""

    reason: str
    stop: bool = False
    """Whether the reason is that we expect TensorRT to stop at a layer."""


class _MissingError(Exception):
    def __init__(self, missing: Missing) -> None:
        self.missing = missing


def evaluate(graph: Graph, feeds: Feeds) -> tuple[dict[str, Array | Missing], list[tuple[str, str]]]:
    """Each output of the graph, and the warnings by node."""
    root = _Root(graph)
    root.values.update({tensor: feeds[name] for name, tensor in graph.inputs.items()})
    with np.errstate(all="ignore"):
        outputs = {name: root.value(tensor) for name, tensor in graph.outputs.items()}
        for layer, doubt in root.failed_assertions():
            outputs |= dict.fromkeys(_guarded(graph, layer), doubt)
    return outputs, list(root.warnings)


def _guarded(graph: Graph, assertion: Layer) -> list[str]:
    """The outputs that follow from the node that holds an assertion: all of them, where it belongs to none."""
    if not assertion.owner:
        return list(graph.outputs)
    steps = downstream(graph, [layer for layer in graph.layers if layer.owner == assertion.owner])
    reached = {tensor for step in steps for tensor in step.outputs}
    return [name for name, tensor in graph.outputs.items() if tensor in reached]


@contextmanager
def _blaming(layer: Layer) -> Iterator[None]:
    """Turns a layer's failure into a missing value."""
    try:
        yield
    except _MissingError:
        raise
    except Exception as error:
        reason = f"The layer {layer.label} was not evaluated: {explain(error)}."
        raise _MissingError(Missing(reason, stop=isinstance(error, StopError))) from error


class _Scope:
    """The values of one iteration of a loop. What does not change between iterations lives in the parent."""

    def __init__(self, root: "_Root", parent: "_Scope | None" = None, loop: Loop | None = None) -> None:
        self.values: dict[Tensor, Array | Missing] = {}
        self._root, self._parent, self._loop = root, parent, loop

    def value(self, wanted: Tensor) -> Array | Missing:
        if self._parent and not self._owns(wanted):
            return self._parent.value(wanted)
        pending = [wanted]  # An explicit stack, since networks are deeper than Python's.
        while pending:
            step = pending[-1].producer
            if pending[-1] in self.values:
                pending.pop()
                continue
            assert step is not None
            if needed := [tensor for tensor in self._needs(step) if self._owns(tensor) and tensor not in self.values]:
                pending.append(needed[0])
                continue
            try:
                results: list[Array | Missing] = [
                    *(self._run_loop(step) if isinstance(step, Loop) else self._run(step))
                ]
            except _MissingError as error:
                results = [error.missing] * len(step.outputs)
            self.values.update(zip(step.outputs, results, strict=True))
            self._release(step)
        return self.values[wanted]

    def array(self, tensor: Tensor) -> Array:
        value = self.value(tensor)
        if isinstance(value, Missing):
            raise _MissingError(value)
        return value

    def failed_assertions(self) -> Iterator[tuple[Layer, Missing]]:
        """Those of this scope that fail or cannot be evaluated."""
        for layer in self._root.assertions:
            if self._holds_assertion(layer):
                try:
                    self._run(layer)
                except _MissingError as error:
                    yield layer, error.missing

    def _holds_assertion(self, layer: Layer) -> bool:
        return self._loop is not None and self._root.innermost_loop(layer) is self._loop

    def _owns(self, tensor: Tensor) -> bool:
        return self._loop is None or tensor.producer in self._loop.body

    def _release(self, step: Layer | Loop) -> None:
        """An iteration's values all go when it ends."""

    def _needs(self, step: Layer | Loop) -> list[Tensor]:
        """What to compute before a step, as far as can be told yet."""
        if isinstance(step, Loop):
            return self._root.invariants[step]
        if step.kind != "CONDITIONAL_OUTPUT":
            return [tensor for tensor in step.inputs if tensor]
        condition = step.input(0)
        if self._owns(condition) and condition not in self.values:
            return [condition]
        taken = self.value(condition)
        return [] if isinstance(taken, Missing) else [step.input(1 if taken.item() else 2)]

    def _run(self, layer: Layer) -> list[Array]:
        with _blaming(layer):
            if layer.kind == "CONDITIONAL_OUTPUT":
                return [self.array(layer.input(1 if self.array(layer.input(0)).item() else 2))]
            inputs = [self.array(tensor) if tensor else None for tensor in layer.inputs]
            kernel = layer.kernel
            if layer.problem or kernel is None:
                raise UnknownError(layer.problem or "it is used outside its loop")
            if kernel.widens:
                inputs = [None if value is None else widen(value) for value in inputs]
            keywords = {
                name: widen(value) if kernel.widens and isinstance(value, np.ndarray) else value
                for name, value in layer.attributes.items()
            }
            if "dtype" in kernel.keywords:
                keywords["dtype"] = layer.outputs[0].dtype
            if "seed" in kernel.keywords:
                keywords["seed"] = next(self._root.seeds)
            if "warn" in kernel.keywords:
                keywords["warn"] = lambda text: self._root.warnings.setdefault((layer.owner, text))
            results = kernel.function(*inputs, **keywords)
            results = results if isinstance(results, tuple) else (results,)
            return [_declared(result, tensor) for result, tensor in zip(results, layer.outputs, strict=True)]

    def _run_loop(self, loop: Loop) -> list[Array]:
        outputs, recurrences = loop.layers("LOOP_OUTPUT"), loop.layers("RECURRENCE")
        with _blaming(outputs[0]):
            if problem := next((layer.problem for layer in loop.boundary if layer.problem), None):
                raise UnknownError(problem)
            limits = {layer.attributes["kind"]: layer.input(0) for layer in loop.layers("TRIP_LIMIT")}
            trips = int(self.array(limits["COUNT"]).item()) if "COUNT" in limits else None
            state = {layer.outputs[0]: self.value(layer.input(0)) for layer in recurrences}
            slices: dict[Layer, list[Array]] = {o: [] for o in outputs if o.attributes["kind"] != "LAST_VALUE"}
            for trip in count():
                scope = _Scope(self._root, self, loop)
                scope.values.update(state)
                for layer in loop.layers("ITERATOR"):
                    scope.values[layer.outputs[0]] = iterate(
                        self.array(layer.input(0)), trip, trips, **layer.attributes
                    )
                if (trips is not None and trip >= trips) or ("WHILE" in limits and not scope.array(limits["WHILE"])):
                    break
                for _, doubt in scope.failed_assertions():
                    raise _MissingError(doubt)
                for layer, collected in slices.items():
                    collected.append(scope.array(layer.input(0)))
                state = {layer.outputs[0]: scope.value(layer.input(1)) for layer in recurrences}
            return [_declared(scope._loop_output(layer, slices.get(layer)), layer.outputs[0]) for layer in outputs]

    def _loop_output(self, layer: Layer, slices: list[Array] | None) -> Array:
        """Called on the scope of the iteration that the loop stopped before."""
        if slices is None:
            return self.array(layer.input(0))
        source, length = layer.input(0), int(self.array(layer.input(1)).item())
        if slices:
            shape = slices[0].shape
        elif source.shape is not None and -1 not in source.shape:
            shape = source.shape
        else:  # With no iteration to go by, the body is run once for the shape of a slice.
            shape = self.array(source).shape
        return stack(slices, length, shape, source.dtype, **layer.attributes)


class _Root(_Scope):
    """The values outside all loops. Each is dropped once its last reader has run."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(self)
        self.warnings: dict[tuple[str, str], None] = {}
        self.seeds = count()
        self.assertions = [layer for layer in graph.layers if layer.kind == "ASSERTION"]
        self.invariants = {loop: _invariants(loop) for loop in graph.loops}
        self._loops = graph.loops
        self._readers = Counter(tensor for layer in graph.layers for tensor in layer.inputs)
        self._readers.update(graph.outputs.values())

    def innermost_loop(self, layer: Layer) -> Loop | None:
        around = [loop for loop in self._loops if layer in loop.body]
        return next((loop for loop in around if not any(other in loop.body for other in around)), None)

    def _holds_assertion(self, layer: Layer) -> bool:
        return self.innermost_loop(layer) is None

    def _release(self, step: Layer | Loop) -> None:
        # A loop's layers never run in this scope, so what they read is kept to the end.
        for tensor in step.inputs if isinstance(step, Layer) else ():
            self._readers[tensor] -= 1
            if tensor and not self._readers[tensor]:
                self.values.pop(tensor, None)


def _invariants(loop: Loop) -> list[Tensor]:
    """What a loop's boundary reads before the first iteration. Computing it first keeps Python's stack flat."""
    return [tensor for tensor in loop.inputs if tensor and tensor.producer not in loop.body]


def _declared(result: Array, tensor: Tensor) -> Array:
    """A layer's result in its declared type. A shape that TensorRT does not expect means that we misread the layer."""
    value = convert(result, tensor.dtype)
    if tensor.shape is not None and not fits(value.shape, tensor.shape):
        raise UnknownError(f"opblame computed the shape {value.shape} where TensorRT infers {tensor.shape}")
    return value
