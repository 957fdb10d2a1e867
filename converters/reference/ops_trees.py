"""The tree ensembles of ai.onnx.ml, with all rows and trees walked at once."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..backend import Array
from .corrections import ML, Call, choose, corrects

BRANCHES: dict[str, Callable[[Array, Array], Array]] = {
    "BRANCH_LEQ": np.less_equal,
    "BRANCH_LT": np.less,
    "BRANCH_GTE": np.greater_equal,
    "BRANCH_GT": np.greater,
    "BRANCH_EQ": np.equal,
    "BRANCH_NEQ": np.not_equal,
}
Attributes = Mapping[str, Any]


@corrects("TreeEnsembleRegressor", domain=ML)
def tree_ensemble_regressor(call: Call, x: Array, **given: Any) -> Any:
    aggregate, transform = given.get("aggregate_function", "SUM"), given.get("post_transform", "NONE")
    if aggregate not in ("SUM", "AVERAGE") or transform != "NONE":
        return call.uncorrected(x)
    scores = _sums(np.atleast_2d(x), given, "target", given["n_targets"])
    if aggregate == "AVERAGE":
        scores /= len(set(given["nodes_treeids"]))
    return (scores + _numbers(given, "base_values", 0)).astype(np.float32)


@corrects("TreeEnsembleClassifier", domain=ML)
def tree_ensemble_classifier(call: Call, x: Array, **given: Any) -> Any:
    """With two classes, converters give the votes for only one. They are probabilities unless some are negative."""
    texts, transform = given.get("classlabels_strings"), given.get("post_transform", "NONE")
    labels = np.array(texts, object) if texts else np.array(given["classlabels_int64s"], np.int64)
    if len(labels) < 2 or transform not in ("NONE", "LOGISTIC", "SOFTMAX"):
        return call.uncorrected(x)
    scores, base = _sums(np.atleast_2d(x), given, "class", len(labels)), _numbers(given, "base_values", 0)
    if len(labels) == 2 and len(set(given["class_ids"])) == 1:
        score = scores.sum(axis=1) + base.flat[-1]
        is_probability = transform == "NONE" and _numbers(given, "class_weights").min() >= 0
        scores = np.stack([is_probability - score, score], axis=1)
    else:
        scores = scores + base
    chosen = labels[scores.astype(np.float32).argmax(axis=1)]
    if transform == "LOGISTIC":
        scores = 1 / (1 + np.exp(-scores))
    elif transform == "SOFTMAX":
        powers = np.exp(scores - scores.max(axis=1, keepdims=True))
        scores = powers / powers.sum(axis=1, keepdims=True)
    return chosen, scores.astype(np.float32)


def _numbers(given: Attributes, name: str, default: float | None = None) -> Array:
    """Doubles come in an attribute of their own."""
    values = np.asarray(given.get(f"{name}_as_tensor", given.get(name, ())), np.float64)
    return values if values.size or default is None else np.array([default], np.float64)


def _sums(x: Array, given: Attributes, prefix: str, columns: int) -> Array:
    """Of the weights of the leaves that each row reaches."""
    trees = np.array(given["nodes_treeids"], np.int64)
    stride = max(given["nodes_nodeids"]) + 1
    keys = trees * stride + given["nodes_nodeids"]
    order = np.argsort(keys)

    def position(tree_ids: Any, node_ids: Any) -> Array:
        found = np.searchsorted(keys, np.asarray(tree_ids) * stride + node_ids, sorter=order)
        return np.asarray(order[np.minimum(found, len(keys) - 1)])

    weights = np.zeros((len(keys), columns))
    leaves = position(given[f"{prefix}_treeids"], given[f"{prefix}_nodeids"])
    np.add.at(weights, (leaves, given[f"{prefix}_ids"]), _numbers(given, f"{prefix}_weights"))
    children = [position(trees, given[f"nodes_{side}nodeids"]) for side in ("false", "true")]
    roots = np.unique(trees, return_index=True)[1]
    reached = _walk(x, given, roots, np.stack(children))
    return np.asarray(sum(weights[column] for column in reached.T))


def _walk(x: Array, given: Attributes, roots: Array, children: Array) -> Array:
    """For each row and tree, the position of its leaf."""
    names, modes = np.unique(given["nodes_modes"], return_inverse=True)
    is_leaf, thresholds = names[modes] == "LEAF", _numbers(given, "nodes_values")
    features = np.array(given["nodes_featureids"])
    takes_missing = np.array(given.get("nodes_missing_value_tracks_true") or [0] * len(modes), bool)
    at = np.tile(roots, len(x))
    walking = np.flatnonzero(~is_leaf[at])
    while walking.size:
        nodes = at[walking]
        values = x[walking // len(roots), features[nodes]].astype(np.float64)
        holds = takes_missing[nodes] & np.isnan(values)
        for mode, name in enumerate(names):
            if name != "LEAF":
                holds |= (modes[nodes] == mode) & choose(BRANCHES, name)(values, thresholds[nodes])
        at[walking] = children[holds.astype(int), nodes]
        walking = walking[~is_leaf[at[walking]]]
    return at.reshape(len(x), len(roots))
