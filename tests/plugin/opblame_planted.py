"""The target `planted`: unoptimised ONNX Runtime, behind a rewrite that gets marked nodes wrong.

A node is marked by words in its name, and `tests.models.parse` names a node like its output:

    model = parse("g (float[4] x) => (float[4] y) { wrong = Tanh(x) y = Sin(wrong) }")
    report = opblame.verify(model, targets=["planted"])  # Blames the node "wrong".

One word says what happens. It works in bodies and functions too, on numbers, from opset 15.

    wrong       the first output is 2y + 1
    nan         it is NaN
    misshapen   it has one more axis, in front
    refused     the build raises
    raises      the run raises
    crashes     the build ends the process
    stalls      the build never ends, unless the graph has a node marked `wrong`

Another may say when. Without one, it always happens.

    fused       only where the node reads the result of another node marked `fused`, and that is no output of the
                graph: `fused = Tanh(x) wrong_fused = Sin(fused)`
    untouched   only in a graph that is itself named `untouched`, as no graph derived from it is
    dynamic     only where an input of the model has an axis of no fixed size

Other words are free, as in `wrong_1` and `crashes_dynamic_head`. `Softsign` is wrong under any name, for sweeps and
for tests that rename nodes.

This folder holds the package as pip would lay it out. `tests/conftest.py` puts it on `sys.path` and `PYTHONPATH`,
which children and the workers' sandbox inherit.
"""

import os
import re
import sys
import threading

import onnx
import onnxruntime
from onnx import helper

BUILT_ON = "onnxruntime"
ALWAYS_WRONG = "Softsign"


def describe():
    return {"planted": "1.0"}


def build(model, inputs):
    for stream in (sys.stdout, sys.stderr):
        print("Chatter, as from any runtime", file=stream, flush=True)
    proto = onnx.load(model)
    planting = Planting(proto.graph)
    planting.plant_in_graph(proto.graph)
    for function in proto.functions:
        planting.plant(function, exposed=set(function.output))

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(inputs):
        if planting.raising:
            raise RuntimeError(f"the kernel of {planting.raising} failed")
        return dict(zip(names, session.run(None, inputs), strict=True))

    return run


class Planting:
    def __init__(self, graph):
        axes = [axis for value in graph.input for axis in value.type.tensor_type.shape.dim]
        self.holds = {
            "dynamic": not all(axis.HasField("dim_value") for axis in axes),
            "untouched": graph.name == "untouched",
        }
        self.raising = ""
        self.has_wrong = any("wrong" in words_of(node) for node in graph.node)

    def plant_in_graph(self, graph):
        self.plant(graph, exposed={output.name for output in graph.output})
        del graph.value_info[:]  # ONNX Runtime would hold a misshapen tensor to its declared shape.
        for output in graph.output:
            if output.type.HasField("tensor_type"):
                output.type.tensor_type.ClearField("shape")

    def plant(self, body, exposed):
        fusable = {name for node in body.node if "fused" in words_of(node) for name in node.output} - exposed
        nodes = []
        for node in body.node:
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    self.plant_in_graph(attribute.g)
            words = words_of(node)
            holds = self.holds | {"fused": not fusable.isdisjoint(node.input)}
            nodes += self.spoil(node, words) if all(holds.get(word, True) for word in words) else [node]
        del body.node[:]
        body.node.extend(nodes)

    def spoil(self, node, words):
        if "crashes" in words:
            os.abort()
        if "stalls" in words and not self.has_wrong:
            threading.Event().wait()
        if "refused" in words:
            raise NotImplementedError(f"there is no kernel for the {node.op_type} at {node.name}")
        if "raises" in words:
            self.raising = node.op_type
        for word, spoiler in SPOILERS.items():
            if word in words:
                result = node.output[0]
                node.output[0] = right = f"{result}/right"
                return [node, *spoiler(right, result)]
        return [node]


def words_of(node):
    return {*re.findall("[a-z]+", node.name), *(["wrong"] if node.op_type == ALWAYS_WRONG else [])}


def doubled_plus_one(right, result):
    yield helper.make_node("Add", [right, right], [f"{result}/twice"])
    yield from plus(f"{result}/twice", 1.0, result)


def not_a_number(right, result):
    yield from plus(right, float("nan"), result)


def with_another_axis(right, result):
    yield helper.make_node("Constant", [], [f"{result}/axes"], value_ints=[0])
    yield helper.make_node("Unsqueeze", [right, f"{result}/axes"], [result])


def plus(tensor, number, result):
    yield helper.make_node("Constant", [], [f"{result}/number"], value_float=number)
    yield helper.make_node("CastLike", [f"{result}/number", tensor], [f"{result}/term"])
    yield helper.make_node("Add", [tensor, f"{result}/term"], [result])


SPOILERS = {"wrong": doubled_plus_one, "nan": not_a_number, "misshapen": with_another_axis}
