"""An ONNX reproducer before it is written."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx

from opblame.converters.process.runtime import Outcome
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.execution.runner import Runner
from opblame.verifier.graph.extraction import Extraction
from opblame.verifier.graph.onnx_files import read_model
from opblame.verifier.graph.structure import Piece
from opblame.verifier.results.findings import Evidence


@dataclass(frozen=True)
class Excerpt:
    runner: Runner
    model: onnx.ModelProto
    feeds: Values
    expected: Mapping[str, Tensor] = field(default_factory=dict)
    weights: tuple[Tensor, ...] = ()
    """Those that were made for it. Their files last as long as they do."""

    @classmethod
    def of_piece(cls, runner: Runner, piece: Piece, values: Mapping[str, Tensor]) -> "Excerpt":
        extraction = runner.extract([piece], values)
        return cls(runner, extraction.model, extraction.feeds)

    @classmethod
    def of(cls, evidence: Evidence) -> "Excerpt":
        runner = evidence.runner
        if not (evidence.untouched and runner.graph.path):
            cut = cls.of_piece(runner, evidence.piece, evidence.feeds)
            return cls(runner, cut.model, cut.feeds, evidence.expected)
        model = read_model(runner.graph.path, runner.space.folder)
        kept = [node for node in model.graph.node if node.op_type]
        del model.graph.node[:]
        model.graph.node.extend(kept)
        model.ir_version = max(model.ir_version, 4)
        names = [value.name for value in runner.graph.inputs if value.name in evidence.feeds]
        return cls(runner, model, {name: evidence.feeds[name] for name in names}, evidence.expected)

    def run(self) -> Outcome:
        extraction = Extraction(self.runner.graph, {}, self.runner.space.folder)
        extraction.model, extraction.feeds = self.model, self.feeds
        return self.runner.run_extraction(extraction)
