"""One child serves every test, since PyTorch takes seconds to start."""

from dataclasses import dataclass

import pytest

from opblame.converters.process.tensors import Values
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.sources.program import Program

torch = pytest.importorskip("torch")


@dataclass
class Traced:
    program: Program
    feeds: Values
    values: Values


@pytest.fixture(scope="session")
def space():
    with Workspace({}) as space:
        child = space.torch_child("torch", confined=True)
        space.torch_child = lambda *_, **__: child
        space.start(child.describe)
        yield space


@pytest.fixture(scope="session")
def save(tmp_path_factory, space):
    def save(module, *args, **options):
        path = tmp_path_factory.mktemp("program") / "model.pt2"
        torch.export.save(torch.export.export(module.eval(), args, **options), path)
        return path

    return save


@pytest.fixture(scope="session")
def traced(space):
    def traced(path):
        program = Program(space, path)
        feeds = space.store(program.example)
        values = program.trace(feeds)
        assert not isinstance(values, str), values
        return Traced(program, feeds, values)

    return traced
