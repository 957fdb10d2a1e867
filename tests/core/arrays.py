"""Arrays as the tensors that the verifier compares, and graphs from text."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from opblame.converters.process.tensors import store
from opblame.verifier.graph.onnx_graph import make_graph
from tests.models import parse

_FOLDER = TemporaryDirectory(prefix="opblame-tests-")
FOLDER = Path(_FOLDER.name)


def tensor(values):
    """A list of numbers becomes float32."""
    array = np.float32(values) if isinstance(values, list) else np.asarray(values)
    return store(FOLDER, {"tensor": array}, owned=True)["tensor"]


def tensors(**arrays):
    return {name: tensor(values) for name, values in arrays.items()}


def graph_of(text, **weights):
    return make_graph(parse(text, **weights), FOLDER / "model.onnx")


def names(nodes):
    """In the order given, or sorted if there is none."""
    found = [node.name for node in nodes]
    return " ".join(sorted(found) if isinstance(nodes, set) else found)
