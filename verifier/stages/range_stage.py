"""A target that builds the untouched model once, for a range of shapes and with trtexec's flags, as its users do."""

import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from opblame.converters.process.runtime import Failure, Outcome, Run
from opblame.converters.process.tensors import Values
from opblame.verifier.blame.ranges import Nodes, first_failing, prefix
from opblame.verifier.execution.deployment import Profile, Sizes
from opblame.verifier.execution.runner import Runner, has_all, has_run
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import in_order, with_inner
from opblame.verifier.inputs import Sample
from opblame.verifier.inputs.ranges import Range, describe
from opblame.verifier.judging.references import References
from opblame.verifier.results.findings import Finding, Variant
from opblame.verifier.results.target_results import SampleResults
from opblame.verifier.schema.reasons import Caveat
from opblame.verifier.stages import refusals
from opblame.verifier.stages.runtime_stage import RuntimeStage
from opblame.verifier.stages.runtime_subject import RuntimeSubject

OURS = "opblame chose this range. Give yours with --min-shapes and --max-shapes"


@dataclass
class RangeStage(RuntimeStage):
    ranges: list[Range] = field(default_factory=list)
    """One, once the samples are known. Only a user's engine has several."""
    preferred: int = 0
    """The one to use, where several hold a sample."""
    saves: bool = False
    outside: dict[str, None] = field(default_factory=dict)
    """The names of the samples that were left out, as the engine will never meet their shapes."""
    _ran: list[tuple[int, Sizes, bool]] = field(default_factory=list)
    first: Values | None = None
    """The inputs of the first sample that was checked."""
    built: tuple[Profile, Outcome] | None = None
    """What became of the build for the range."""
    lost: list[Profile] = field(default_factory=list)
    """Those that did not build. The declared range stands in for a wider one, and a sample's own shapes for that."""
    is_refused: bool = False
    """For one shape too."""
    is_spoilt: bool = False
    """The engine for the range is wrong where one for a single shape is right."""

    def __post_init__(self) -> None:
        super().__post_init__()
        graph, self._folder = self.runner.graph, Path(tempfile.mkdtemp(dir=self.runner.space.folder))
        self.saved = self._folder / "model.engine"
        # Where the graph has a precision of its own, weak typing would undo it.
        is_typed = any(map(floats.is_half, graph.dtypes)) or any(
            n.op in ops.QUANTISING for n in with_inner(graph.nodes)
        )
        self.deployed = self.runner.using(tf32=not self.options.no_tf32, strict=False, weakly_typed=not is_typed)

    @property
    def has_tf32(self) -> bool:
        return self.runner.runtime.spec.gpu and not self.options.no_tf32

    @property
    def keeping(self) -> Runner:
        return self.deployed.using(kept=str(self._folder))

    @property
    def profile(self) -> Profile | None:
        """That of the one engine."""
        profiles = (profile for each in self.ranges for profile in (each.covered, each.declared))
        return next((profile for profile in profiles if profile and profile not in self.lost), None)

    def takes(self, sample: Sample, feeds: Values) -> bool:
        if not self._allows(feeds) and sample.origin != "probe" and not sample.is_end:
            self.outside[sample.name] = None
        return self._allows(feeds)

    def has_run(self, sizes: Sizes, or_probed: bool) -> bool:
        """A probe can only warn, so it does not answer for an end that is declared."""
        return any((self.preferred, sizes, probe) in self._ran for probe in (False, or_probed))

    def run_untouched(self, feeds: Values, probe: bool) -> Outcome:
        self._note(0, feeds, probe)
        runner = self._runner_for(feeds, probe)
        outcome, profile = self._run_whole(runner, feeds, probe), runner.settings.profile
        is_unbuilt = not outcome.built if isinstance(outcome, Failure) else outcome.unavailable
        if not profile or probe:
            return outcome
        if is_unbuilt or isinstance(outcome, Run):
            self.built = self.built or (profile, replace(outcome, outputs={}) if isinstance(outcome, Run) else outcome)
        if not is_unbuilt:
            return outcome
        if profile.is_single:
            self.is_refused = isinstance(outcome, Failure)
            return outcome
        self.lost.append(profile)
        self.saved.unlink(missing_ok=True)
        outcome = self.run_untouched(feeds, probe)
        self.is_refused = isinstance(outcome, Failure) and not outcome.built
        return outcome

    def on(self, references: References, whole: Outcome) -> RuntimeSubject:
        self.first = self.first or (None if references.probe else references.feeds)
        return replace(super().on(references, whole), deployed=self._runner_for(references.feeds, references.probe))

    def check(self, subject: RuntimeSubject) -> SampleResults:
        found = super().check(subject)
        profile = subject.deployed and subject.deployed.settings.profile
        if profile and not profile.is_single and self.runner.runtime.spec.gpu and _on_whole(found):
            found = self._blame_range(subject, found, profile)
        for finding in found.findings:
            refusals.explain(finding, self.runner, self.results.name)
        return found

    def _allows(self, feeds: Values) -> bool:
        return not self.ranges or any(each.allowed.holds(each.allowed.sizes_of(feeds)) for each in self.ranges)

    def _note(self, index: int, feeds: Values, probe: bool) -> None:
        if self.ranges and (run := (index, self.ranges[index].covered.sizes_of(feeds), probe)) not in self._ran:
            self._ran.append(run)

    def _profile_for(self, feeds: Values) -> Profile | None:
        profile = self.profile
        return profile if profile and profile.holds(profile.sizes_of(feeds)) else None

    def _runner_for(self, feeds: Values, probe: bool) -> Runner:
        profile = self._profile_for(feeds)
        runner = self.keeping.using(profile=profile) if profile else self.deployed
        is_the_engine = profile or (self.lost and not (self.profile or probe))
        return runner.using(save_engine=str(self.saved)) if self.saves and is_the_engine else runner

    def _blame_range(self, subject: RuntimeSubject, found: SampleResults, profile: Profile) -> SampleResults:
        """No part of the model is wrong on its own. If an engine for one shape is right, the range is the cause."""
        feeds, graph = subject.references.feeds, self.runner.graph
        single = self.deployed.run_untouched(feeds)
        if not has_run(single):
            return found
        again = super().check(replace(subject, untouched=single, deployed=self.deployed))
        if _on_whole(again):
            return found
        self.is_spoilt = True
        runner = replace(self.deployed.using(profile=profile), dynamic=True)

        def is_wrong(nodes: Nodes) -> bool:
            piece = prefix(graph, nodes)
            outcome = runner.run_piece(piece, subject.values)
            if isinstance(subject.untouched, Failure) or not has_all(outcome, piece):
                return isinstance(subject.untouched, Failure) and isinstance(outcome, Failure) and outcome.built
            differences = subject.compare_outputs(piece, outcome, subject.values, patient=True)
            return not all(each.agrees for each in differences.values())

        finding = _on_whole(found)[0]
        is_traced = all(name in subject.values for node in graph.live for name in node.outputs[:1])
        finding.nodes = finding.nodes or (
            first_failing(in_order(graph.live), is_wrong, self.budget) if is_traced else ()
        )
        lead = f"An engine for this one shape is right, but not one for {describe(graph.inputs, profile)}"
        finding.message, finding.variant = f"{lead}. {finding.message}", Variant(dynamic=True)
        if any(each.declared and not each.declared.is_single for each in self.ranges):
            return found
        finding.caveat, finding.message = Caveat.RANGE, f"{finding.message}. {OURS}"
        again.findings.append(finding)
        return again


def _on_whole(found: SampleResults) -> list[Finding]:
    return [finding for finding in found.errors if finding.evidence and finding.evidence.untouched]
