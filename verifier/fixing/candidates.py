"""The files that a fix makes on its way, each of which is verified against the model."""

import shutil
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx

from opblame.verifier.execution.deployment import Deployment
from opblame.verifier.fixing import files
from opblame.verifier.fixing.rewriting import History
from opblame.verifier.fixing.rounds import Round
from opblame.verifier.graph.onnx_files import external_paths
from opblame.verifier.graph.onnx_graph import load_graph
from opblame.verifier.graph.structure import Graph
from opblame.verifier.inputs.given import Given
from opblame.verifier.pipeline import verify_conversions
from opblame.verifier.schema.fix import Change
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.report import Report
from opblame.verifier.sources.conversions import Conversions, add_converted
from opblame.verifier.stages.eager import Module
from opblame.verifier.stages.stage import Progress


@dataclass(frozen=True)
class Trial:
    """Inputs on which the result must pass."""

    options: Options
    inputs: Given = ()
    on_targets: bool = True
    """False where they are only for the conversion."""


@dataclass(frozen=True)
class Candidate:
    conversions: Conversions
    file: Path | None
    """None for an export that has not been saved."""
    changes: tuple[Change, ...] = ()
    history: History = field(default_factory=dict)
    parent: "Candidate | None" = None

    @property
    def is_lossy(self) -> bool:
        return any(step.rounded or step.quantised for step in self.conversions.steps)


@dataclass
class Candidates:
    given: Conversions
    model: Path
    output: Path
    chosen: list[str]
    progress: Progress
    module: Module | None
    current: Candidate

    def __post_init__(self) -> None:
        self.space, self.reference = self.given.space, self.given.model
        self._last: tuple[Conversions, Report] | None = None

    def check(self, conversions: Conversions, trial: Trial) -> Round:
        chosen = self.chosen if trial.on_targets else []
        checked = verify_conversions(
            conversions,
            self.model,
            chosen,
            trial.options,
            inputs=trial.inputs,
            progress=self.progress,
            module=self.module,
            keep_samples=True,
        )
        self._last = conversions, checked.report
        if checked.report.stopped:  # No search may take that for a verdict.
            self.space.stop.check()
        return Round(checked)

    def failing_report(self) -> Report | None:
        """The latest, if it is of the current candidate and has an error."""
        conversions, report = self._last or (None, None)
        return report if report and report.verdict == "fail" and conversions is self.current.conversions else None

    def draft(self) -> onnx.ModelProto:
        deployment = self.current.conversions.deployment
        assert deployment
        assert deployment.graph.path
        return files.open_draft(deployment.graph.path, self.space.folder)

    def save(self, draft: onnx.ModelProto, name: str = "") -> Path:
        path = Path(tempfile.mkdtemp(dir=self.space.folder)) / (name or self.output.name)
        return files.save(draft, self.space.folder, path)[0]

    def load(self, file: Path) -> Graph:
        return load_graph(file, self.space.folder, lambda _: [value.name for value in self.reference.inputs])

    def conversions(self, file: Path) -> Conversions:
        program = self.given.program
        conversions = Conversions(self.space, self.reference, program, notes=list(program.notes if program else ()))
        conversions.deployment = None if program else Deployment(self.reference)
        add_converted(conversions, self.load(file), file.name)
        return conversions

    def adopt(self, draft: onnx.ModelProto, changes: list[Change], history: History | None = None) -> bool:
        if changes:
            parent, file = self.current, self.save(draft)
            self.current = Candidate(
                self.conversions(file), file, (*parent.changes, *changes), history or parent.history, parent
            )
        return bool(changes)

    def save_export(self) -> None:
        """So that the last check is of the very file that is written."""
        file = self.current.file
        if not file or (not self.current.changes and external_paths(file)):
            file = self.save(self.draft())
            self.current = replace(self.current, conversions=self.conversions(file), file=file)

    def write(self, passed: bool) -> list[Path]:
        if not (passed or self.current.changes):
            return []
        file = self.current.file if passed else self.save(self.draft(), files.partial_file(self.output).name)
        assert file
        if not file.is_relative_to(self.space.folder):  # The user's own, which is healthy.
            file = Path(shutil.copyfile(file, Path(tempfile.mkdtemp(dir=self.space.folder)) / self.output.name))
        return files.publish([each for each in (file, files.data_file(file)) if each.exists()], self.output.parent)
