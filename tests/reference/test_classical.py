"""The ops that scikit-learn's and TensorFlow's converters write have a second reference that agrees with the first."""

import numpy as np
import pytest

from tests.models import normal
from tests.reference.nodes import assert_as_onnxruntime, one_node, run

X = normal(9, 3)
HOLES = np.where(X > 1, np.nan, X)
TEXT = np.array(["The naïve CAFÉ", "the", "a-b c_d 7", ""], object)
ONE_TREE = {"nodeids": [0, 1, 2, 3, 4], "truenodeids": [1, 0, 3, 0, 0], "falsenodeids": [2, 0, 4, 0, 0]}


def forest(prefix, ids, weights):
    return {
        **{f"nodes_{name}": values * 2 for name, values in ONE_TREE.items()},
        "nodes_treeids": [0] * 5 + [1] * 5,
        "nodes_featureids": [0, 0, 1, 0, 0, 2, 0, 0, 0, 0],
        "nodes_values": [float(X[0, 0]), 0, -0.5, 0, 0, float(X[1, 2]), 0, 0.1, 0, 0],
        "nodes_modes": [
            f"BRANCH_{m}" if m != "-" else "LEAF" for m in ["LEQ", "-", "GT", "-", "-", "LT", "-", "GTE", "-", "-"]
        ],
        "nodes_missing_value_tracks_true": [1] + [0] * 9,
        f"{prefix}_treeids": [0, 0, 0, 1, 1, 1],
        f"{prefix}_nodeids": [1, 3, 4] * 2,
        f"{prefix}_ids": ids,
        f"{prefix}_weights": weights,
    }


def svm(classes, kernel, probabilities):
    pairs = classes * (classes - 1) // 2
    return {
        "classlabels_strings": list("abcd"[:classes]),
        "vectors_per_class": [2] * classes,
        "support_vectors": normal(6 * classes, seed=1).tolist(),
        "coefficients": normal(2 * classes * (classes - 1), seed=2).tolist(),
        "rho": normal(pairs, seed=3).tolist(),
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 3.0],
        **({"prob_a": [-1.5] * pairs, "prob_b": [0.1] * pairs} if probabilities else {}),
    }


SHARES, MARGINS = [0.1, 0.45, 0.3, 0.02, 0.5, 0.25], [-1.0, 0.45, 0.3, 0.2, -0.5, 0.7]
BINARY, THREE = {"classlabels_int64s": [3, 7]}, {"classlabels_strings": ["a", "b", "c"]}
SVR = {"n_supports": 2, "support_vectors": SHARES, "coefficients": [1.0, -2.0], "rho": [0.3], "kernel_type": "RBF"}
LINEAR = {"coefficients": normal(9).tolist(), "intercepts": SHARES[:3], **THREE}
TABLE = {"cats_strings": ["the", ""], "cats_int64s": [4, 5]}
ML = [
    ("TreeEnsembleClassifier", [HOLES], forest("class", [0] * 6, SHARES) | BINARY),
    ("TreeEnsembleClassifier", [X], forest("class", [0] * 6, MARGINS) | BINARY),
    *(
        ("TreeEnsembleClassifier", [X], forest("class", ids, MARGINS) | labels | {"post_transform": transform})
        for ids, labels, transform in [
            ([0] * 6, BINARY | {"base_values": [0.2]}, "LOGISTIC"),
            ([0, 1, 2, 2, 0, 1], THREE | {"base_values": [0.1, 0.2, 0.3]}, "SOFTMAX"),
        ]
    ),
    *(
        ("TreeEnsembleRegressor", [HOLES], forest("target", [0, 0, 0, 1, 1, 1], MARGINS) | {"n_targets": 2} | more)
        for more in ({"base_values": [1.0, 2.0]}, {"aggregate_function": "AVERAGE"})
    ),
    *(
        ("SVMClassifier", [X], svm(classes, kernel, probabilities))
        for classes, kernel in [(2, "RBF"), (3, "POLY"), (4, "SIGMOID"), (3, "LINEAR")]
        for probabilities in (False, True)
    ),
    *(("SVMRegressor", [X], SVR | {"kernel_params": [0.3, 0.0, 3.0], "one_class": one}) for one in (0, 1)),
    *(("LinearClassifier", [X], LINEAR | {"post_transform": each}) for each in ("NONE", "LOGISTIC", "SOFTMAX")),
    ("LinearRegressor", [X], {"coefficients": SHARES, "intercepts": [1.0, 2.0], "targets": 2}),
    *(("Normalizer", [x], {"norm": norm}) for norm in ("MAX", "L1", "L2") for x in (X, X * 0, X[0])),
    ("Scaler", [np.arange(6).reshape(2, 3)], {"offset": [0.5], "scale": [2.0]}),
    ("Scaler", [X.astype(np.float64)], {"offset": SHARES[:3], "scale": MARGINS[:3]}),
    ("Imputer", [HOLES], {"imputed_value_floats": SHARES[:3], "replaced_value_float": np.nan}),
    ("Imputer", [np.arange(6).reshape(2, 3)], {"imputed_value_int64s": [7], "replaced_value_int64": 0}),
    *(("OneHotEncoder", [x], {"cats_strings": ["the", ""]}) for x in (TEXT, TEXT.reshape(2, 2), TEXT.reshape(2, 1, 2))),
    ("OneHotEncoder", [np.float32([[1.5], [2]])], {"cats_int64s": [1, 2]}),
    ("LabelEncoder", [TEXT], {"keys_strings": ["the"], "values_int64s": [3]}),
    ("LabelEncoder", [np.float32([np.nan, 1, 2])], {"keys_floats": [1.0], "values_strings": ["one"]}),
    *(("ArrayFeatureExtractor", [x, np.array([[2], [0]])], {}) for x in (X, X[0], TEXT)),
    ("FeatureVectorizer", [X, X], {"inputdimensions": [3, 3]}),
    ("CategoryMapper", [TEXT], TABLE),
    ("CategoryMapper", [np.array([[4, 9]])], TABLE),
    ("ZipMap", [X], THREE),
    ("ZipMap", [X[0, :2]], BINARY),
]


@pytest.mark.parametrize(("op", "inputs", "attributes"), ML, ids=[row[0] for row in ML])
def test_ml_ops(op, inputs, attributes):
    outputs = 1 + op.endswith("Classifier")
    assert_as_onnxruntime(*one_node(op, *inputs, domain="ai.onnx.ml", opset=3, outputs=outputs, **attributes))


@pytest.mark.parametrize("text", [TEXT, TEXT.reshape(2, 2), TEXT[2:]])
@pytest.mark.parametrize(
    "attributes",
    [
        {"tokenexp": r"\w+", "mincharnum": 2},
        {"tokenexp": ".", "mark": 1},
        {"separators": [" ", "[-_]"]},
        {"separators": [""]},
    ],
)
def test_tokenizer(text, attributes):
    attributes = {"mark": 0, "mincharnum": 1, "pad_value": "#"} | attributes
    assert_as_onnxruntime(*one_node("Tokenizer", text, domain="com.microsoft", opset=1, **attributes))


@pytest.mark.parametrize("action", ["LOWER", "UPPER", "NONE"])
@pytest.mark.parametrize("sensitive", [0, 1])
def test_string_normalizer_keeps_accents_and_drops_only_whole_elements(action, sensitive):
    attributes = {"case_change_action": action, "is_case_sensitive": sensitive, "stopwords": ["THE"]}
    assert_as_onnxruntime(*one_node("StringNormalizer", TEXT, locale="C.UTF-8", **attributes))


def test_distances():
    a, b = np.float32([[0, 0], [3, 0]]), np.float32([[3, 4]])
    assert run("CDist", a, b, domain="com.microsoft", opset=1, metric="euclidean").tolist() == [[5], [4]]
