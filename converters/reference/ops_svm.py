"""The support vector machines of ai.onnx.ml, whose attributes are those of a LIBSVM model."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from ..backend import Array
from .corrections import MICROSOFT, ML, Call, choose, corrects

LEAST_PROBABILITY = 1e-7
COUPLING_ROUNDS = 100
COUPLING_ERROR = 0.005
"""These are LIBSVM's. It stops well short of the fixed point, so they are a part of the result."""


@corrects("SVMRegressor", domain=ML)
def svm_regressor(
    call: Call,
    x: Array,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    kernel_params: Sequence[float] = (0, 0, 0),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Sequence[float] = (),
) -> Any:
    if not n_supports or post_transform != "NONE":
        return call.uncorrected(x)
    scores = _kernel(x, support_vectors, n_supports, kernel_type, kernel_params) @ coefficients + rho[0]
    return (np.where(scores > 0, 1, -1) if one_class else scores).astype(np.float32)[:, None]


@corrects("SVMClassifier", domain=ML)
def svm_classifier(
    call: Call,
    x: Array,
    *,
    coefficients: Sequence[float],
    rho: Sequence[float],
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_params: Sequence[float] = (0, 0, 0),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> Any:
    """Each pair of classes has a score and a vote."""
    if not sum(vectors_per_class) or post_transform != "NONE":
        return call.uncorrected(x)
    labels = np.array(classlabels_strings, object) if classlabels_strings else np.array(classlabels_ints, np.int64)
    kernel = _kernel(x, support_vectors, sum(vectors_per_class), kernel_type, kernel_params)
    duals = np.reshape(coefficients, (len(labels) - 1, -1))
    owner = np.repeat(np.arange(len(labels)), vectors_per_class)
    pairs = np.array(list(combinations(range(len(labels)), 2)))
    weights = np.stack([duals[j - 1] * (owner == i) + duals[i] * (owner == j) for i, j in pairs], axis=1)
    scores = kernel @ weights + rho
    winners = np.where(scores > 0, pairs[:, 0], pairs[:, 1])
    chosen = labels[(winners[..., None] == np.arange(len(labels))).sum(axis=1).argmax(axis=1)]
    if len(prob_a):
        first = np.clip(1 / (1 + np.exp(scores * prob_a + prob_b)), LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
        beats = np.zeros((len(scores), len(labels), len(labels)))
        beats[:, pairs[:, 0], pairs[:, 1]], beats[:, pairs[:, 1], pairs[:, 0]] = first, 1 - first
        scores = _coupled(beats)
    elif len(labels) == 2:
        scores = np.concatenate([-scores, scores], axis=1)
    return chosen, scores.astype(np.float32)


@corrects("CDist", domain=MICROSOFT)
def distances(call: Call, a: Array, b: Array, *, metric: str = "sqeuclidean") -> Array:
    power = choose({"sqeuclidean": 1, "euclidean": 0.5}, metric)
    return np.asarray(_squared_distances(a.astype(np.float64), b.astype(np.float64)) ** power, a.dtype)


def _squared_distances(a: Array, b: Array) -> Array:
    return np.array([np.square(b - row).sum(axis=1) for row in a]).reshape(len(a), len(b))


def _kernel(x: Array, vectors: Sequence[float], count: int, kind: str, parameters: Sequence[float]) -> Array:
    rows, supports = np.atleast_2d(x).astype(np.float64), np.reshape(vectors, (count, -1)).astype(np.float64)
    gamma, constant, degree = map(float, parameters)
    if kind == "RBF":
        return np.asarray(np.exp(-gamma * _squared_distances(rows, supports)))
    products = rows @ supports.T
    shifted = gamma * products + constant
    return np.asarray(choose({"LINEAR": products, "POLY": shifted**degree, "SIGMOID": np.tanh(shifted)}, kind))


def _coupled(beats: Array) -> Array:
    """Each class's probability from those of pairs, by the second method of Wu, Lin and Weng (2004)."""
    count = beats.shape[1]
    q = -beats * beats.swapaxes(1, 2) + np.square(beats).sum(axis=1)[:, None] * np.eye(count)
    p = np.full(beats.shape[:2], 1 / count)

    def slopes() -> Array:
        qp = np.einsum("nij,nj->ni", q, p)
        return np.asarray((p * qp).sum(axis=1, keepdims=True) - qp)

    for _ in range(COUPLING_ROUNDS):
        going = np.abs(slopes()).max(axis=1) >= COUPLING_ERROR / count
        if not going.any():
            break
        for at in range(count):
            p[:, at] += going * slopes()[:, at] / q[:, at, at]
            p /= p.sum(axis=1, keepdims=True)
    return p
