"""A PyTorch op's arguments, from a real program to the op's page."""

import pytest

from opblame.verifier.pipeline import verify_files
from opblame.verifier.schema.options import Options
from tests.service.in_process import report_of
from tests.service.test_dashboard import sign_in

torch = pytest.importorskip("torch")


class Pools(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.avg_pool2d(x, 2, ceil_mode=True)


def test_an_ops_page_has_its_arguments(service, tmp_path):
    torch.export.save(torch.export.export(Pools(), (torch.ones(1, 1, 4, 4),)), path := tmp_path / "model.pt2")
    report = verify_files(path, Options(targets=["onnxruntime"]))
    row, failed = report.ops[-1], report_of(("pool", "aten.avg_pool2d.default"))
    assert row.arguments == "kernel_size=[2, 2] stride=[] padding=[0, 0] ceil_mode=True count_include_pad=True"
    failed.ops[-1].signature, failed.ops[-1].arguments = row.signature, row.arguments
    service.finish(service.start(), failed)
    page = sign_in(service)[0].get("/op?op=aten.avg_pool2d.default&target=onnxruntime&days=0").raise_for_status()
    assert "ceil_mode" in page.text
