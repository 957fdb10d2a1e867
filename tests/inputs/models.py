"""Small models in ONNX's text form, with ONNX Runtime to say which inputs are valid."""

import numpy as np
import onnx
import onnxruntime

from opblame.verifier.graph.onnx_graph import load_graph
from opblame.verifier.inputs import generate, probes
from opblame.verifier.schema.options import Options


class Model:
    def __init__(self, folder, text, **weights):
        """A weight given as a tuple is random, of that shape."""
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "local": 1]> g {text}')
        for name, value in weights.items():
            array = np.random.default_rng(0).random(value, np.float32) if isinstance(value, tuple) else np.array(value)
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        onnx.save(model, folder / "model.onnx")
        self.folder, self.graph = folder, load_graph(folder / "model.onnx", folder)
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.log_severity_level, settings.intra_op_num_threads = 4, 1
        self.session = onnxruntime.InferenceSession(folder / "model.onnx", settings)
        self.refusals = 0

    def run(self, arrays):
        return self.session.run(None, arrays)[0]

    def rejects(self, arrays):
        try:
            self.run(arrays)
        except Exception as error:
            self.refusals += 1
            return str(error)
        return ""

    def samples(self, **options):
        return generate(self.graph.inputs, self.graph, self.folder, Options(**options), self.rejects)

    def probes(self, **options):
        found = probes(self.samples()[0], self.graph.inputs, self.graph, self.folder, Options(**options))
        return {sample.name.removeprefix("probe: "): sample.arrays for sample in found}
