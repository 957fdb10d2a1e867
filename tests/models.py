"""Small models for tests, written in ONNX's text syntax."""

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper


def parse(text, opset=18, **weights):
    """`text` is a graph; a node is named like its first output, unless it has a name."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header}\n{text}")
    for node in model.graph.node:
        node.name = node.name or node.output[0]
    used = {node.domain for node in model.graph.node} | {""}
    kept = [entry for entry in model.opset_import if entry.domain in used]
    del model.opset_import[:]
    model.opset_import.extend(kept)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items())
    return model


def save(folder, name, model):
    onnx.save(model, folder / name)
    return folder / name


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def _classifier(axis):
    text = f"""classifier (float[batch, 8] x) => (float[batch, 4] y) {{
        logits = MatMul(x, w)
        softmax = Softmax<axis = {axis}>(logits)
        y = Sqrt(softmax)
    }}"""
    return parse(text, w=normal(8, 4))


def healthy(folder):
    return save(folder, "healthy.onnx", _classifier(axis=1))


def faulty_pair(folder):
    """The converted model fails at "softmax"."""
    return healthy(folder), save(folder, "converted.onnx", _classifier(axis=0))


def planted(folder):
    """Fails on the target `planted` at "squash"."""
    text = """squashing (float[4, 4] x) => (float[4, 4] y) {
        scores = Tanh(x)
        squash = Softsign(scores)
        y = Softmax(squash)
    }"""
    return save(folder, "planted.onnx", parse(text))
