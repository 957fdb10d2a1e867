"""RNN, GRU and LSTM. Each is the equations of one step, which `_unroll` runs over time and directions."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from ..backend import Array
from .corrections import Call, choose, corrects

Activation = Callable[[Array], Array]
State = tuple[Array, ...]
Step = Callable[[int, Array, State], State]
"""From the direction's index, the input's share of all gates and the state, to the next state."""

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], dict[str, float | None]]] = {
    "relu": (lambda x: np.maximum(x, 0), {}),
    "tanh": (np.tanh, {}),
    "sigmoid": (lambda x: np.exp(-np.logaddexp(0, -x)), {}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1, "beta": 0}),
    "leakyrelu": (lambda x, alpha: np.where(x < 0, alpha * x, x), {"alpha": 0.01}),
    "thresholdedrelu": (lambda x, alpha: np.where(x < alpha, 0, x), {"alpha": 1}),
    "scaledtanh": (lambda x, alpha, beta: alpha * np.tanh(beta * x), {"alpha": None, "beta": None}),
    "hardsigmoid": (lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), {"alpha": 0.2, "beta": 0.5}),
    "elu": (lambda x, alpha: np.where(x < 0, alpha * np.expm1(np.minimum(x, 0)), x), {"alpha": 1}),
    "softsign": (lambda x: x / (1 + np.abs(x)), {}),
    "softplus": (lambda x: np.logaddexp(0, x), {}),
}
"""Each function, and the defaults of the parameters that it takes."""


@corrects("RNN")
def rnn(
    call: Call,
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float = np.inf,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> State:
    functions = _activations(activations or ["Tanh"] * len(w), activation_alpha, activation_beta)
    recur = _recurrence(r, b, hidden_size)

    def step(side: int, given: Array, state: State) -> State:
        return (functions[side](np.clip(given + recur(side, state[0]), -clip, clip)),)

    return _unroll(step, x, w, r, b, lengths, [initial_h], direction, layout)


@corrects("GRU")
def gru(
    call: Call,
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float = np.inf,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> State:
    functions = _activations(activations or ["Sigmoid", "Tanh"] * len(w), activation_alpha, activation_beta)
    recur = _recurrence(r, b, hidden_size)
    gates, candidate = slice(2 * r.shape[2]), slice(2 * r.shape[2], None)

    def step(side: int, given: Array, state: State) -> State:
        (h,), (f, g) = state, functions[2 * side : 2 * side + 2]
        update, reset = np.split(f(np.clip(given[:, gates] + recur(side, h, gates), -clip, clip)), 2, axis=1)
        recalled = reset * recur(side, h, candidate) if linear_before_reset else recur(side, reset * h, candidate)
        return ((1 - update) * g(np.clip(given[:, candidate] + recalled, -clip, clip)) + update * h,)

    return _unroll(step, x, w, r, b, lengths, [initial_h], direction, layout)


@corrects("LSTM")
def lstm(
    call: Call,
    x: Array,
    w: Array,
    r: Array,
    b: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    peepholes: Array | None = None,
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float = np.inf,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
) -> State:
    """`clip` bounds what enters the four gates, and not the cell's state."""
    functions = _activations(activations or ["Sigmoid", "Tanh", "Tanh"] * len(w), activation_alpha, activation_beta)
    recur = _recurrence(r, b, hidden_size)

    def step(side: int, given: Array, state: State) -> State:
        (hidden, cell), (f, g, h) = state, functions[3 * side : 3 * side + 3]
        into, out, forget, new = np.split(given + recur(side, hidden), 4, axis=1)

        def gate(total: Array, which: int, seen: Array) -> Array:
            peeped = 0 if peepholes is None else peepholes[side].reshape(3, -1)[which] * seen
            return f(np.clip(total + peeped, -clip, clip))

        admitted = gate(into, 0, cell)
        kept = 1 - admitted if input_forget else gate(forget, 2, cell)
        cell = kept * cell + admitted * g(np.clip(new, -clip, clip))
        return gate(out, 1, cell) * h(cell), cell

    return _unroll(step, x, w, r, b, lengths, [initial_h, initial_c], direction, layout)


def _unroll(
    step: Step,
    x: Array,
    w: Array,
    r: Array,
    b: Array | None,
    lengths: Array | None,
    initial: Sequence[Array | None],
    direction: str,
    layout: int,
) -> State:
    """Past its length a sequence gives zeros and keeps its state.

    The specification does not say what one of no length ends with. ONNX Runtime and OpenVINO both give zeros.
    """
    if layout:
        x, initial = x.swapaxes(0, 1), [None if each is None else each.swapaxes(0, 1) for each in initial]
    (times, batch, _), hidden = x.shape, r.shape[2]
    sides = choose(_BACKWARDS, direction)
    lengths = np.full(batch, times) if lengths is None else lengths
    if len(sides) != len(w) or lengths.shape != (batch,) or ((lengths < 0) | (lengths > times)).any():
        raise ValueError("the weights do not fit the direction, or the lengths do not fit the input")
    y = np.zeros((times, len(sides), batch, hidden))
    finals = []
    for side, backwards in enumerate(sides):
        given = np.tensordot(x.astype(np.float64), w[side].astype(np.float64), (2, 1))
        if b is not None:
            given += b[side, : w.shape[1]].astype(np.float64)
        state = tuple(np.zeros((batch, hidden)) if each is None else each[side].astype(np.float64) for each in initial)
        for time in reversed(range(times)) if backwards else range(times):
            live = (time < lengths)[:, None]
            stepped = step(side, given[time], state)
            state = tuple(np.where(live, new, old) for new, old in zip(stepped, state, strict=True))
            y[time, side] = np.where(live, state[0], 0)
        finals.append([np.where(lengths[:, None] > 0, each, 0) for each in state])
    states = [np.stack(each, axis=layout) for each in zip(*finals, strict=True)]
    return tuple(each.astype(x.dtype) for each in (y.transpose(2, 0, 1, 3) if layout else y, *states))


def _recurrence(r: Array, b: Array | None, hidden_size: int | None) -> Callable[..., Array]:
    """The state's share of some gates, with its bias."""
    if hidden_size not in (None, r.shape[2]):
        raise ValueError("hidden_size does not fit the weights")
    weights = r.astype(np.float64)
    bias = np.zeros(r.shape[:2]) if b is None else b[:, r.shape[1] :].astype(np.float64)
    return lambda side, h, gates=slice(None): h @ weights[side, gates].T + bias[side, gates]


def _activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Only a function that takes a parameter uses one up."""
    supplies: dict[str, Iterator[float]] = {"alpha": iter(alphas), "beta": iter(betas)}
    functions: list[Activation] = []
    for name in names:
        function, defaults = choose(_ACTIVATIONS, name.lower())
        parameters = {key: next(supplies[key], default) for key, default in defaults.items()}
        if None in parameters.values():
            raise NotImplementedError(f"{name} without its parameters")
        functions.append(partial(function, **parameters))
    return functions
