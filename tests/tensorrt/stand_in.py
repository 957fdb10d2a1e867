"""A child process in which a stand-in plays the GPU. It shows our own reasoning, and nothing about a real engine.

NVIDIA's parser and builder are real, and so is all of `engine.py` above the loading and running of a plan. The plan
keeps its real header, but then only names its model, which the target `planted` runs. So a node's name can plant a
fault, with these words on top:

    ranged      only in an engine for more than one shape
    poisons     after its run has failed, so does everything else in that process
    rounded     with TF32 on, its first output is rounded as TF32 rounds

STAND_IN says what ails the machine: `wrong`, `stale`, `memory`, `unsupported`, `driver`, `crash`, or `dies`, with
which it turns `wrong` once it has run a node of that name. STAND_IN_LOG names a file that gets a line for each build.
"""

import json
import os
import runpy
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

CARD = "Stand-in 1"
HEADER = 64
AILMENT, LOG = os.environ.get("STAND_IN", ""), Path(os.environ.get("STAND_IN_LOG", os.devnull))
TYPES = {1: "FLOAT", 6: "INT32", 7: "INT64", 9: "BOOL", 10: "HALF"}
poisoned = []
stale = {}


def plan_of(model, profiles, tf32=False, card=CARD, header=b"vtrt" + bytes(20) + bytes([1, 7, 1, 116])):
    """`profiles` are lists of the least, best and greatest shapes, by input."""
    what = {"model": model.SerializeToString().hex(), "profiles": profiles, "tf32": tf32, "card": card}
    return header.ljust(HEADER, b"\0") + json.dumps(what).encode()


class Runtime:
    def __init__(self, logger):
        self.logger = logger

    def deserialize_cuda_engine(self, plan):
        what = json.loads(bytes(plan)[HEADER:])
        if what["card"] == CARD:
            return Engine(what)
        self.logger.log(
            self.logger.ERROR,
            "The engine plan file is generated on an incompatible device, expecting compute 8.9 got compute 7.5.",
        )
        return None


class Engine:
    def __init__(self, what):
        import tensorrt_rtx

        self._trt, self._what, self._model = tensorrt_rtx, what, onnx.load_from_string(bytes.fromhex(what["model"]))
        self._inputs = {value.name: value for value in self._model.graph.input}
        self._tensors = self._inputs | {value.name: value for value in self._model.graph.output}

    @property
    def num_io_tensors(self):
        return len(self._tensors)

    @property
    def num_optimization_profiles(self):
        return len(self._what["profiles"])

    def get_tensor_name(self, index):
        return list(self._tensors)[index]

    def get_tensor_dtype(self, name):
        return getattr(self._trt.DataType, TYPES[self._tensors[name].type.tensor_type.elem_type])

    def get_tensor_mode(self, name):
        return self._trt.TensorIOMode.INPUT if name in self._inputs else self._trt.TensorIOMode.OUTPUT

    def get_tensor_format(self, name):
        return self._trt.TensorFormat.LINEAR

    def is_shape_inference_io(self, name):
        return False

    def get_tensor_profile_shape(self, name, index):
        fixed = [dim.dim_value for dim in self._inputs[name].type.tensor_type.shape.dim]
        return self._what["profiles"][index].get(name, [fixed] * 3)

    def create_execution_context(self):
        return self


class TrtRunner:
    def __init__(self, context, optimization_profile=None):
        self._engine, self._profile = context, context._what["profiles"][optimization_profile or 0]
        self.output_allocator = SimpleNamespace(buffers={})

    def activate(self):
        pass

    def deactivate(self):
        pass

    def infer(self, feeds, check_inputs, return_raw_buffers):
        from polygraphy.common import FormattedArray
        from polygraphy.exception import PolygraphyException

        from opblame.converters.tensorrt import dtypes

        engine, names = self._engine, " ".join(node.name for node in self._engine._model.graph.node)
        if AILMENT == "crash":
            os.abort()
        poisoned.extend(["poisons"] if "poisons" in names else [])
        if code := {"memory": 2, "driver": 999}.get(AILMENT, 700 if poisoned else 0):
            raise PolygraphyException(f"CUDA Error: {code}. To figure out what this means, refer to the docs")
        for name, (low, _, high) in self._profile.items():
            if not all(a <= n <= b for a, n, b in zip(low, feeds[name].shape, high, strict=True)):
                raise PolygraphyException(f"For input: {name}, failed to set shape to: {feeds[name].shape}")
        kinds = {name: dtypes.to_numpy(engine.get_tensor_dtype(name).name) for name in feeds}
        outputs = self._run({name: dtypes.from_bytes(raw.array, kinds[name], raw.shape) for name, raw in feeds.items()})
        dead = LOG.with_suffix(".dead")
        if AILMENT == "dies" and "dies" in names:
            dead.touch()
        if AILMENT == "wrong" or (AILMENT == "dies" and dead.exists()):
            outputs = {name: value + 1 for name, value in outputs.items()}
        if AILMENT == "stale":
            outputs = stale.setdefault(repr([raw.shape for raw in feeds.values()]), outputs)
        if engine._what["tf32"] and "rounded" in names:
            outputs = {name: value.astype(np.float16).astype(value.dtype) for name, value in outputs.items()}
        return {name: FormattedArray(dtypes.to_bytes(value), value.shape) for name, value in outputs.items()}

    def _run(self, inputs):
        import opblame_planted

        model = onnx.ModelProto()
        model.CopyFrom(self._engine._model)
        is_ranged = any(low != high for low, _, high in self._profile.values())
        for at, node in enumerate(model.graph.node):
            node.name = f"sound_{at}" if "ranged" in node.name and not is_ranged else node.name
        with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
            onnx.save(model, file.name)
            return opblame_planted.build(file.name, inputs)(inputs)


def install():
    from opblame.converters.backend import RefusedError
    from opblame.converters.tensorrt import building, engine, library

    build = engine.plan_for_this_gpu

    def plan_for_this_gpu(parsed, feeds, settings):
        if AILMENT == "unsupported":
            raise RefusedError("Could not find any implementation for node")
        real, profile = bytes(build(parsed, feeds, settings)), building.ranges(parsed, feeds, settings)[0]
        model = onnx.load(parsed.model)
        with LOG.open("a") as log:
            flags = {name: settings.get(name) for name in ("tf32", "strict")}
            print(json.dumps({"graph": model.graph.name, "profile": profile, **flags}), file=log)
        return plan_of(model, [profile], bool(settings.get("tf32")), header=real[:HEADER])

    library.load().trt.Runtime = Runtime
    engine.gpu_name = building.gpu_name = lambda: CARD
    building.is_machine_trouble = lambda message, real=building.is_machine_trouble: (
        real(message) and "35" not in message
    )
    engine.aim_at_this_gpu = engine.load_cuda_runtime = lambda *_: None
    engine.why_nothing_builds = lambda aimed: ""
    engine.plan_for_this_gpu = plan_for_this_gpu
    engine.polygraphy().backend.trt.TrtRunner = TrtRunner
    engine.polygraphy().cuda.DeviceArray = SimpleNamespace(raw=lambda: SimpleNamespace(free=lambda: None))


if __name__ == "__main__":
    root = Path(__file__).parents[2]
    sys.path.append(str(root / "tests" / "plugin"))
    child = runpy.run_path(str(root / "converters" / "process" / "child.py"))
    open_host = child["open_host"]

    def open_with_stand_in(module, folder):
        if module.endswith("engine"):
            install()
        return open_host(module, folder)

    child["main"].__globals__["open_host"] = open_with_stand_in
    child["main"]()
