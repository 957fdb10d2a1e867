"""Runs one peer of `fix`, in a venv that has it: `python precision_peers.py PEER MODEL OUTPUT BOUND SAMPLE...`."""

import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

Sample = dict[str, Any]


def snr_db(want: Any, got: Any) -> float:
    """The mean over rows, as opblame's metric."""
    with np.errstate(all="ignore"):
        rows = 20 * np.log10(np.linalg.norm(want, axis=-1) / np.linalg.norm(np.float32(got) - want, axis=-1))
    return float(np.clip(np.nan_to_num(rows, nan=-150), -150, 150).mean())


def prepared(file: Path, folder: Path) -> Path:
    """As a user of these tools learns to do. They turn a mask into minus infinity, and that into NaN."""
    model = onnx.load(file)
    constants = [each.t for node in model.graph.node for each in node.attribute if each.HasField("t")]
    for tensor in (each for each in (*constants, *model.graph.initializer) if each.data_type == each.FLOAT):
        if (array := onnx.numpy_helper.to_array(tensor)).min(initial=0) < -1e8:
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.maximum(array, np.float32(-1e4)), tensor.name))
    onnx.save(model, folder / file.name)
    return folder / file.name


def autocast(model: Path, samples: list[Sample], bound: float) -> Any:
    """It takes no bound."""
    with tempfile.TemporaryDirectory() as folder:
        for number, sample in enumerate(samples):
            np.savez(Path(folder, f"{number}.npz"), **sample)
        convert = import_module("modelopt.onnx.autocast").convert_to_mixed_precision
        return convert(str(model), keep_io_types=True, calibration_data=folder, providers=["cpu"])


def onnxconverter_common(model: Path, samples: list[Sample], bound: float) -> Any:
    """It takes one sample. Unless it leaves the model's own casts alone, it writes an invalid graph."""
    import_module("onnxconverter_common.float16").DEFAULT_OP_BLOCK_LIST.append("Cast")
    convert = import_module("onnxconverter_common.auto_mixed_precision").auto_convert_mixed_precision

    def holds(want: list[Any], got: list[Any]) -> bool:
        return snr_db(want[0], got[0]) >= bound

    return convert(onnx.load(model), samples[0], validate_fn=holds, keep_io_types=True)


def nncf(model: Path, samples: list[Sample], bound: float) -> Any:
    """It bounds the drop of a metric, so each sample's is capped where the float model's then lies."""
    os.environ["NNCF_CI"] = "1"  # This turns its telemetry off.
    library, source, ceiling = import_module("nncf"), onnxruntime.InferenceSession(model), bound + 20
    pairs = [(sample, source.run(None, sample)[0]) for sample in samples]

    def validate(candidate: Any, items: Any) -> tuple[float, list[float]]:
        session = onnxruntime.InferenceSession(candidate.SerializeToString())
        each = [min(snr_db(want, session.run(None, sample)[0]), ceiling) for sample, want in items]
        return float(np.mean(each)), each

    data = library.Dataset(pairs, lambda pair: pair[0])
    kind = library.ModelType.TRANSFORMER if "input_ids" in samples[0] else None
    converted = onnx.version_converter.convert_version(onnx.load(model), 17)
    return library.quantize_with_accuracy_control(
        converted, data, data, validate, max_drop=ceiling - bound, subset_size=len(pairs), model_type=kind
    )


if __name__ == "__main__":
    peer, file, output, least, *files = sys.argv[1:]
    with tempfile.TemporaryDirectory() as scratch:
        samples = [dict(np.load(each)) for each in files]
        onnx.save(globals()[peer](prepared(Path(file), Path(scratch)), samples, float(least)), output)
