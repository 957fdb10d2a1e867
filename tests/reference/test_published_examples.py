"""Each corrected op gives the results that ONNX publishes for it."""

import numpy as np
import pytest

from opblame.converters.reference.corrections import CORRECTIONS
from opblame.verifier.sweep.node_suite import node_cases
from tests.reference.nodes import evaluate

LEFT_OUT = {
    "test_scan_sum": "Scan of opset 8 is refused",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts what ceil_mode reaches beyond the pads, as PyTorch and ONNX Runtime do not"
    ),
}


@pytest.mark.parametrize("op", sorted({correction.op for correction in CORRECTIONS}))
def test_published_examples(op):
    for case in node_cases():
        if case.label.op != op or case.unfit or case.label.name.split()[0] in LEFT_OUT:
            continue
        published = case.authority
        for ours, theirs in zip(evaluate(case.model, case.feeds), published.outputs.values(), strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), case.label.name
            if ours.dtype.kind == "O":
                assert ours.tolist() == theirs.tolist()
            else:
                np.testing.assert_allclose(
                    ours.astype(float), theirs.astype(float), published.rtol, published.atol, err_msg=case.label.name
                )
