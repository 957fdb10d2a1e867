"""A reproducer that runs on onnx.reference takes the corrections along."""

import numpy as np
import onnx

from tests.models import normal, parse, save
from tests.verifier.checks import blamed, reproduce, verify


def test_it_shows_the_fault_and_passes_once_that_is_mended(tmp_path):
    """ONNX Runtime refuses `layout = 1`, so onnx.reference runs the converted node."""
    graph = "g (float[3,4,1] x) => (float[3,4,1,2] gru) { gru = GRU<hidden_size = 2, layout = 1>(x, w, r, b, n) }"
    weights = {"w": normal(1, 6, 1), "r": normal(1, 6, 2), "b": normal(1, 12), "n": np.int32([2, 4, 1])}
    source = parse(graph, **weights)
    converted = parse(graph.replace("layout", "linear_before_reset = 1, layout"), **weights)
    report = verify(source, {"x": normal(3, 4, 1)}, converted=save(tmp_path, "new.onnx", converted), repro=tmp_path)
    finding = next(finding for finding in report.findings if finding.stage == "convert" and finding.kind == "values")
    assert ["gru"] in blamed(report)
    assert "expected" in reproduce(tmp_path, finding).stdout

    path = tmp_path / finding.reproducer / "model.onnx"
    mended = onnx.load(path)
    for attribute in (attribute for node in mended.graph.node for attribute in node.attribute):
        if attribute.name == "linear_before_reset":
            attribute.i = 0
    onnx.save(mended, path)
    assert reproduce(tmp_path, finding).returncode == 0
