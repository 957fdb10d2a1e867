"""Runs the untouched artifact of each target, with no search for blame."""

from collections.abc import Callable, Iterator
from functools import partial

from opblame.converters.process.runtime import Outcome
from opblame.converters.process.tensors import Values
from opblame.verifier.execution.runner import Runner
from opblame.verifier.judging.references import REFERENCES
from opblame.verifier.schema.report import ONNX
from opblame.verifier.sources.conversions import Conversions
from opblame.verifier.sources.program import Program
from opblame.verifier.stages.aten_stage import AtenStage
from opblame.verifier.stages.eager import DeviceSubject
from opblame.verifier.stages.verification import Verification

Whole = Callable[[Values], Outcome]
"""Takes the inputs of the user's model."""


def of_graphs(verification: Verification) -> Iterator[tuple[str, Whole]]:
    """The last conversion on the reference, and each runtime. The outputs have their names in the ONNX graph."""
    conversions, space = verification.conversions, verification.space
    if not conversions.has_holes:
        for step in conversions.steps[-1:]:
            runner = Runner(space, space.runtime(REFERENCES[0]), step.derived, wide=True)
            yield ONNX, partial(_fed, conversions, runner, runner.run_untouched)
        for stage in verification.runtimes:
            yield (
                stage.results.name,
                partial(_fed, conversions, stage.runner, partial(stage.run_untouched, probe=False)),
            )


def of_programs(verification: Verification, reference: Values) -> Iterator[tuple[str, Whole]]:
    """The targets that take the program itself. `reference` has its outputs on some sample."""
    program, folder = verification.conversions.program, verification.space.folder
    for compiler in verification.compilers:
        yield compiler.results.name, partial(_compiled, compiler)
    if isinstance(program, Program):
        for device in verification.devices:
            yield device.results.name, lambda feeds: DeviceSubject(program, reference | feeds, folder).whole()


def _fed(conversions: Conversions, runner: Runner, run: Whole, feeds: Values) -> Outcome:
    return run(conversions.feeds(feeds)[runner.graph])


def _compiled(stage: AtenStage, feeds: Values) -> Outcome:
    return stage.runner.whole(feeds, build=stage.runner.gpu)
