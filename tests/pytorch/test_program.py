import collections
import os
import re
import runpy
import signal
import zipfile

import numpy as np
import onnx
import psutil
import pytest
import torch

from opblame.converters.backend import UnavailableError
from opblame.verifier.graph.structure import Axis
from opblame.verifier.repro.programs import write_export
from opblame.verifier.schema.errors import InputError
from opblame.verifier.sources.program import Program
from tests.pytorch import programs
from tests.pytorch.programs import differing, run_onnx
from tests.upstream.exporters import MISSING, WRONG, Untranslatable

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")


def ramp(*shape):
    return torch.arange(float(np.prod(shape))).reshape(shape) - 3


def arrays(values):
    return {name: tensor.array() for name, tensor in values.items()}


def node(case, op):
    return next(node for node in case.program.graph.nodes if node.op == op)


def rewritten(path, name, change):
    copy = path.with_name(name)
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
        for entry in source.namelist():
            data = source.read(entry)
            target.writestr(entry, change(data.decode()) if entry.endswith(".json") else data)
    return copy


def run_reproducer(folder):
    script = folder / "repro.py"
    assert "opblame" not in script.read_text()
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(script), run_name="__main__")
    return ended.value.code


class TestInPlace:
    @pytest.fixture(scope="class")
    @classmethod
    def module(cls):
        torch.manual_seed(0)
        return programs.Mutating()

    @pytest.fixture(scope="class")
    @classmethod
    def case(cls, module, save, traced):
        return traced(save(module, ramp(3, 4)))

    def test_trace_keeps_each_value_as_it_was_made(self, case, module):
        with torch.no_grad():
            np.testing.assert_allclose(case.values["linear"].array(), module.dense(ramp(3, 4)), atol=1e-6)
            for name, expected in zip(case.program.graph.outputs, module(ramp(3, 4)), strict=True):
                np.testing.assert_allclose(case.values[name].array(), expected, atol=1e-6)
        np.testing.assert_array_equal(case.values["x"].array(), ramp(3, 4))

    def test_buffers_start_afresh(self, case):
        again = case.program.trace(case.feeds, outputs_only=True)
        assert set(again) == {"x", *case.program.graph.outputs}
        assert not differing(arrays(again), case.values)

    def test_a_write_through_a_view_is_an_edge_of_the_graph(self, case):
        graph, cos = case.program.graph, node(case, "aten.cos.default")
        assert {"add_", "relu_"} <= {node.name for node in graph.closure(cos.outputs, ()).nodes}
        np.testing.assert_allclose(case.values["cos"].array(), np.cos(case.values[cos.inputs[0]].array()), atol=1e-6)

    def test_nodes_name_their_module_and_line(self, case):
        linear = node(case, "aten.linear.default")
        assert (linear.module, linear.inputs) == ("dense", ("x",))
        assert re.fullmatch(r".*programs\.py:\d+: hidden = self\.dense\(x\)", linear.source)

    @pytest.mark.parametrize("optimize", [True, False])
    def test_mapped_tensors_equal_eager(self, case, optimize):
        values = run_onnx(case.program.export(optimize), case.values)
        assert {"linear", "relu_", "mul_", "sin", *node(case, "aten.cos.default").inputs} <= set(values)
        assert not differing(values, case.values)

    def test_the_export_is_the_one_that_users_get(self, case):
        own = torch.onnx.export(torch.export.load(case.program.graph.path), dynamo=True, verbose=False).model_proto
        ours = onnx.load(case.program.export().path)
        assert [n.op_type for n in ours.graph.node] == [n.op_type for n in own.graph.node]

    def test_each_node_alone_reads_the_traced_values(self, case, space):
        wrong = case.values | space.store({"sin": case.values["sin"].array() + 1})
        run = case.program.on_cuda(case.feeds, wrong, device="cpu")
        assert list(run.whole) == case.program.graph.outputs
        assert not differing(arrays(run.whole), case.values)
        assert set(run.alone) == set(case.program.graph.producer)
        assert differing(arrays(run.alone), case.values) == {"add"}
        assert (run.failed, run.on_cpu) == ({}, set())

    @pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU to be absent")
    def test_cuda_is_unavailable_with_no_gpu(self, case):
        with pytest.raises(UnavailableError, match="no CUDA GPU"):
            case.program.on_cuda(case.feeds, case.values)

    @pytest.mark.gpu
    @pytest.mark.skipif(
        not torch.cuda.is_available() and not os.environ.get("OPBLAME_REQUIRE_GPU"), reason="needs a GPU for PyTorch"
    )
    def test_cuda_agrees_with_the_cpu(self, case):
        run = case.program.on_cuda(case.feeds, case.values)
        assert (run.failed, run.on_cpu) == ({}, set())
        assert not differing(arrays(run.whole) | arrays(run.alone), case.values)

    def test_reproducer_of_healthy_writes_passes(self, case, tmp_path):
        assert write_export(
            case.program, ["linear", "select", "add_", "select_1", "copy_", "relu_"], case.values, tmp_path
        )
        assert not differing(dict(np.load(tmp_path / "expected.npz")), case.values)
        assert run_reproducer(tmp_path) == 0


class TestStructure:
    @pytest.fixture(scope="class")
    @classmethod
    def case(cls, save, traced):
        rows = torch.export.Dim("rows", min=3, max=9)
        sizes = {"input": {0: rows}, "extra": {"ids": {0: 2 * rows + 1}}, "factor": None, "half": None}
        args, kwargs = (ramp(3, 4), {"ids": torch.arange(7)}, 2), {"half": ramp(2).bfloat16()}
        return traced(save(programs.Structured(), *args, kwargs=kwargs, dynamic_shapes=sizes))

    def resized(self, case, space, rows, ids):
        return case.feeds | space.store({"input": ramp(rows, 4).numpy(), "extra_ids": np.arange(ids)})

    def test_inputs_are_the_tensors_with_their_ranges(self, case):
        first, ids, half = case.program.graph.inputs
        symbol = first.dims[0].symbol
        assert (first.name, first.dims) == ("input", (Axis(symbol, low=3, high=9), 4))
        assert (ids.name, ids.dims) == ("extra_ids", (Axis(symbol, 2, 1, 3, 9),))
        assert half.describe() == "half: bfloat16[2]"
        assert case.program.example["half"].tolist() == [-3, -2]

    def test_sizes_are_nodes_and_getitems_and_assertions_are_not(self, case):
        size = case.values[node(case, "aten.sym_size.int").name]
        assert (size.describe(), size.array()) == ("int64[]", 3)
        assert len(node(case, "aten.max.dim").outputs) == 2
        assert not [n for n in case.program.graph.nodes if "getitem" in n.op or "assert" in n.op]

    @pytest.mark.parametrize(("rows", "ids", "why"), [(10, 21, "<= 9"), (4, 7, "equal to 9")])
    def test_inputs_that_break_a_constraint_are_rejected(self, case, space, rows, ids, why):
        assert why in case.program.trace(self.resized(case, space, rows, ids))

    @pytest.mark.parametrize("optimize", [True, False])
    def test_export_holds_at_another_size(self, case, space, optimize):
        values = case.program.trace(self.resized(case, space, 5, 11))
        export = case.program.export(optimize)
        assert export.inputs == {name: name for name in case.feeds}
        tensors = [tensor for tensor, _ in export.outputs]
        assert (len(tensors), list(dict.fromkeys(tensors))) == (9, case.program.graph.outputs)
        found = run_onnx(export, values)
        assert {name for n in case.program.graph.nodes if "higher_order" in n.op for name in n.outputs} <= set(found)
        assert not differing(found, values)
        assert [node(case, "higher_order.cond").name] in export.origins.values()

    def test_subgraphs_run_alone(self, case):
        run = case.program.on_cuda(case.feeds, case.values, device="cpu")
        assert set(run.alone) == set(case.program.graph.producer)
        assert not differing(arrays(run.alone), case.values)

    def test_reproducer_takes_subgraphs_sizes_and_bfloat16(self, case, tmp_path):
        names = [n.name for n in case.program.graph.nodes if "cond" in n.op or "reshape" in n.op or "half" in n.inputs]
        assert len(names) == 3
        assert write_export(case.program, names, case.values, tmp_path)
        assert run_reproducer(tmp_path) == 0

    def test_sizes_alone_make_no_reproducer(self, case, tmp_path):
        assert not write_export(case.program, [node(case, "aten.sym_size.int").name], case.values, tmp_path)


class TestUnsupported:
    @pytest.fixture(scope="class")
    @classmethod
    def case(cls, save, traced):
        return traced(save(Untranslatable(), ramp(3, 4)))

    @pytest.mark.parametrize("optimize", [True, False])
    def test_all_are_named_and_the_rest_is_exported(self, case, optimize):
        export = case.program.export(optimize)
        assert set(export.unsupported) == Untranslatable.NODES
        assert export.unsupported[MISSING.node] == f"The exporter has no translation for {MISSING.op}."
        values = run_onnx(export, case.values)
        others = [n for n in case.program.graph.nodes if n.name not in export.unsupported]
        assert {name for n in others for name in n.outputs} <= set(values)
        assert not differing(values, case.values)

    def test_reproducer_shows_the_export_error(self, case, tmp_path, capsys):
        assert write_export(case.program, [MISSING.node], case.values, tmp_path)
        assert run_reproducer(tmp_path) == 1
        assert MISSING.op.rpartition(".")[0] in capsys.readouterr().out


class TestOptimiser:
    @pytest.fixture(scope="class")
    @classmethod
    def case(cls, save, traced):
        torch.manual_seed(0)
        return traced(save(programs.Optimizable(), ramp(1, 2, 4, 4) / 30))

    def test_unoptimised_maps_every_tensor_and_only_the_fault_differs(self, case):
        values = run_onnx(case.program.export(optimize=False), case.values)
        assert set(values) == set(case.values)
        assert differing(values, case.values) == {WRONG.node, "tanh"}

    def test_a_fused_node_has_all_its_origins(self, case):
        export = case.program.export()
        assert {"conv2d", "batch_norm"} in map(set, export.origins.values())
        values = run_onnx(export, case.values)
        assert "batch_norm" in values
        assert "conv2d" not in values
        assert differing(values, case.values) == {WRONG.node, "tanh"}

    def test_reproducer_shows_wrong_values(self, case, tmp_path, capsys):
        assert write_export(case.program, [WRONG.node], case.values, tmp_path)
        assert run_reproducer(tmp_path) == 1
        assert re.search("expected tensor.*actual +tensor", capsys.readouterr().out, re.DOTALL)


class Lookup(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(5, 2)

    def forward(self, ids):
        rows = torch.nn.functional.dropout(self.table(ids), training=False)
        return collections.OrderedDict(rows=rows + torch.arange(2), noise=torch.rand_like(rows), count=3)


class TestLoading:
    @pytest.fixture(scope="class")
    @classmethod
    def path(cls, save):
        return save(Lookup(), torch.tensor([1, 4]), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))

    @pytest.fixture(scope="class")
    @classmethod
    def case(cls, path, traced):
        return traced(path)

    def test_only_nodes_that_draw_are_random(self, case):
        assert {node.name for node in case.program.graph.nodes if node.random} == {"rand_like"}

    def test_an_axis_that_was_only_traced_at_two_admits_one(self, case):
        assert case.program.graph.inputs[0].dims[0].low == 1

    def test_a_rejection_names_the_node(self, case, space):
        assert case.program.trace(space.store({"ids": np.array([1, 9])})).startswith(
            "embedding (aten.embedding.default)"
        )

    def test_a_node_that_fails_alone_spoils_no_other(self, case, space):
        run = case.program.on_cuda(case.feeds, case.values | space.store({"ids": np.array([1, 9])}), device="cpu")
        assert list(run.failed) == ["embedding"]
        assert not differing({"add": run.alone["add"].array()}, case.values)

    def test_an_export_that_fails_as_a_whole_says_why(self, case):
        export = case.program.export()
        assert export.path is None
        assert "Python constant" in export.failure

    def test_saved_on_cuda_with_outputs_of_an_unknown_class(self, case, path, traced):
        def change(text):
            text = text.replace('{"type": "cpu", "index": null}', '{"type": "cuda", "index": 0}')
            return text.replace("collections.OrderedDict", "elsewhere.ModelOutput")

        changed = rewritten(path, "cuda.pt2", change)
        assert b'"cuda"' in changed.read_bytes()
        assert b"elsewhere.ModelOutput" in changed.read_bytes()
        assert not differing(arrays(traced(changed).values), case.values)

    def test_an_unknown_op_is_named(self, path, space):
        changed = rewritten(
            path, "custom.pt2", lambda text: text.replace("torch.ops.aten.rand_like", "torch.ops.mine.special")
        )
        with pytest.raises(InputError, match=r"custom\.pt2.*mine\.special.*custom op"):
            Program(space, changed)

    def test_other_files_are_refused_by_kind(self, path, space, tmp_path):
        torch.save({"weight": torch.ones(2)}, tmp_path / "weights.pt2")
        (tmp_path / "cut.pt2").write_bytes(path.read_bytes()[:900])
        for name, cause in {"weights.pt2": "torch.save", "cut.pt2": "truncated", "none.pt2": "No such file"}.items():
            with pytest.raises(InputError, match=f"{name}.*{cause}"):
                Program(space, tmp_path / name)

    def test_too_many_nodes_are_refused(self, path, space, monkeypatch):
        monkeypatch.setenv("OPBLAME_MAX_NODES", "2")
        with pytest.raises(InputError, match="OPBLAME_MAX_NODES"):
            Program(space, path)

    def test_a_missing_extra_gives_the_command(self, path, space, monkeypatch):
        monkeypatch.setattr("opblame.verifier.sources.program.find_spec", lambda _: None)
        with pytest.raises(InputError, match=re.escape("pip install '.[torch]'")):
            Program(space, path)

    def test_a_crash_is_a_reason_and_the_program_is_loaded_again(self, case, space):
        folder = str(space.folder / "torch")
        (child,) = (process for process in psutil.Process().children() if folder in process.cmdline())
        child.send_signal(signal.SIGABRT)
        assert "SIGABRT" in case.program.trace(case.feeds)
        assert not differing(arrays(case.program.trace(case.feeds)), case.values)
