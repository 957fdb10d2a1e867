"""The stages before any target: the capture of a module, the export, the user's conversion and the lower precision."""

from collections.abc import Callable
from dataclasses import dataclass, field

from opblame.converters.process.tensors import Values
from opblame.verifier.blame.costs import costliest
from opblame.verifier.blame.culprits import origins_of
from opblame.verifier.blame.matching import Matcher, Skeleton
from opblame.verifier.blame.regions import Regions
from opblame.verifier.blame.settling import settle_regions
from opblame.verifier.execution.deployment import Deployment
from opblame.verifier.graph.floats import HALVES
from opblame.verifier.graph.limits import LimitError
from opblame.verifier.graph.structure import Body, Graph, Node
from opblame.verifier.inputs import Sample
from opblame.verifier.judging.references import References
from opblame.verifier.numerics.compare import Tolerance
from opblame.verifier.results.obligations import Obligations
from opblame.verifier.results.report_builder import ReportBuilder
from opblame.verifier.results.target_results import SampleResults, TargetResults
from opblame.verifier.rewrites.lowering import Lower
from opblame.verifier.schema.options import Options
from opblame.verifier.schema.reasons import Gap, Reason, Remedy
from opblame.verifier.schema.report import ONNX
from opblame.verifier.sources.conversion import Conversion, has_halves, name_hints
from opblame.verifier.sources.conversions import Conversions, export, feeds_across
from opblame.verifier.stages import remedies
from opblame.verifier.stages.batches import check_rows
from opblame.verifier.stages.eager import CaptureSubject, Module
from opblame.verifier.stages.interface import interface_findings, rewired, wiring_findings
from opblame.verifier.stages.overflow import check_overflows
from opblame.verifier.stages.pair_subject import PairSubject
from opblame.verifier.stages.quantised import QuantisedSubject
from opblame.verifier.stages.stage import Stage
from opblame.verifier.stages.tracker import Tracker

COSTS_SHOWN = 5


@dataclass
class PairStage(Stage):
    conversion: Conversion
    origins: dict[Node, tuple[Node, ...]] = field(default_factory=dict)
    """Filled in with the source nodes of each derived node."""
    _anchors: dict[Graph, dict[str, str]] = field(default_factory=dict)
    """By the source's graph or body."""
    _skeletons: dict[Graph, Skeleton] = field(default_factory=dict)
    first: Regions | None = None
    """Of the first sample, which is a data set's worst. Only kept where precision is lost."""

    def check(self, source: References | Values, references: References) -> SampleResults:
        def subject_of(
            conversion: Conversion, source: References | Values, derived: References, tolerance: Tolerance | None
        ) -> PairSubject:
            ours, theirs = (self._skeleton(graph, derived) for graph in (conversion.source, conversion.derived))
            hints = self._anchors.get(conversion.source, {}) | conversion.hints
            regions = settle_regions(conversion, (ours, theirs), source, derived, hints)
            regions = rewired(regions, source) if conversion is self.conversion else regions
            if isinstance(conversion.derived, Body):  # A target's search of that body starts from the outer graph's.
                references.vouched |= derived.vouched
            if not derived.probe:
                self._learn(regions)
            kind = QuantisedSubject if conversion.quantised else PairSubject
            return kind(regions, source if isinstance(source, References) else None, tolerance, subject_of)

        found = self.localise(subject := subject_of(self.conversion, source, references, self.tolerance))
        check_rows(subject.regions, found)
        if self.conversion.rounded or self.conversion.quantised:
            self.first = self.first or subject.regions
        if not isinstance(source, References):
            subject.references.vouched |= found.cleared
        return found

    def _skeleton(self, graph: Graph, references: References) -> Skeleton:
        if graph not in self._skeletons:
            self._skeletons[graph] = Skeleton(graph, references.space.folder)
        return self._skeletons[graph]

    def _learn(self, regions: Regions) -> None:
        source = regions.conversion.source
        is_first, self._anchors[source] = source not in self._anchors, dict(regions.anchors)
        for piece in regions.pieces:
            # A node that was inlined has so far been put down to the whole function.
            if unknown := {n for n in piece.nodes if n not in self.origins or (is_first and isinstance(source, Body))}:
                self.origins.update({n: own for n, own in origins_of(regions, piece).items() if n in unknown})
            traced = regions.references.values
            for name, actual in regions.as_numbers({n: traced[n] for n in piece.outputs if n in traced}).items():
                self.results.spread(regions.source_nodes(piece)[-1:], regions.expected[name], actual)


def obligations_of(conversion: Conversion) -> Obligations:
    """Up to the holes where the exporter left a node out, and to the outputs that the derived graph has."""
    outputs = list(conversion.outputs.values())
    return Obligations.of(conversion.source.closure(outputs, set(conversion.inputs.values())).nodes, outputs)


class ConversionStages:
    def __init__(
        self,
        conversions: Conversions,
        builder: ReportBuilder,
        options: Options,
        module: Module | None,
        tracker: Tracker,
    ) -> None:
        self.conversions, self.space, self.options, self.tracker = conversions, conversions.space, options, tracker
        self.interface = interface_findings(conversions)
        if self.interface or conversions.obstacles:
            builder.add_stage(ONNX, Obligations(obstacles=conversions.obstacles)).findings += self.interface
        self.module, self._own = module, builder.own
        self.capture = module and Stage(builder.add_stage(ONNX, Obligations.of((), conversions.model.outputs)), options)
        self.overflows = builder.add_stage(ONNX) if not conversions.program and has_halves(conversions.model) else None
        self.pairs = [
            PairStage(builder.add_stage(ONNX, obligations_of(step)), options, step, builder.origins)
            for step in conversions.steps
        ]
        for step in conversions.steps:
            builder.origins |= step.origins
        self._unoptimised: Conversion | None = None
        self.wiring = builder.add_stage(ONNX) if conversions.converted else None
        if self.wiring:
            self.wiring.findings = wiring_findings(conversions)

    def references(self, graph: Graph, feeds: Values, probe: bool) -> References:
        return References(self.space, graph, feeds, probe, self.options.precision == "tf32")

    def check(
        self,
        sample: Sample,
        values: Values,
        feeds: dict[Graph, Values],
        traced: dict[Graph, References],
        on_traced: Callable[[References], None] = lambda _: None,
    ) -> bool:
        """`values` are the model's tensors. Adds each derived graph to `traced`. True if an error was found.

        `on_traced` may start other work on a derived graph, before that is compared with its source.
        """
        conversions, probe = self.conversions, sample.origin == "probe"
        erred = False
        for finding in self.interface:
            finding.eager = finding.eager or (values if finding.stage == "export" else None)
        if self.capture:
            self.capture.results.enter(self._check_capture(self.capture, sample, values), sample.name, probe)
        if self.overflows:
            found = check_overflows(traced[conversions.model])
            erred |= bool(found.errors)
            self.overflows.enter(found, sample.name, probe)
        for stage in self.pairs:
            conversion = stage.conversion
            self.tracker.enter("conversion", text=f"Checking the {conversion.stage} stage, with {sample.name}")
            try:
                references = self.references(conversion.derived, feeds[conversion.derived], probe)
            except LimitError as error:
                raise LimitError(
                    f"The model keeps to the limits, but not after the {conversion.stage} stage. {error}"
                ) from None
            traced[conversion.derived] = references
            on_traced(references)
            source = traced.get(conversion.source)
            if conversions.bridge and not source:
                conversion.hints |= self._hints_across(conversions.bridge, conversion, values, references)
                conversions.bridge = None
            found = stage.check(source or values, references)
            if conversion.stage == "export":
                self._try_unoptimised(stage, found, values, probe)
            elif conversion.stage == "precision" and source and self.options.precision in HALVES and not probe:
                self._try_keeping(stage, found, source)
            erred |= bool(found.errors or stage.results.known(probe=False))
            stage.results.enter(found, sample.name, probe)
        if self.wiring:  # Values may have shown more of it.
            self.wiring.findings = wiring_findings(conversions)
        return erred

    def costs(self, output: str) -> str:
        """A sentence on the ops that cost an output of the model most, where a conversion loses precision."""
        for stage in (each for each in self.pairs if each.first):
            assert stage.first
            conversion = next(
                (each for each in self.conversions.steps if each.derived is stage.conversion.source), None
            )
            name = {old: new for new, old in conversion.outputs.items()}.get(output, "") if conversion else output
            ranked = costliest(stage.first, name, stage.budget)[:COSTS_SHOWN]
            places = [f"{', '.join(n.path for n in self._own(nodes) or nodes)} ({db} dB)" for db, nodes in ranked]
            if places:
                return f". These ops cost it most, each with the snr_db that it alone leaves: {'; '.join(places)}"
        return ""

    def _check_capture(self, stage: Stage, sample: Sample, traced: Values) -> SampleResults:
        assert self.module
        graph = self.conversions.model
        if isinstance(outputs := self.module([sample.arrays[value.name] for value in graph.inputs]), str):
            return SampleResults(obstacles=[Gap(Reason.REJECTED, f"{sample.name}: the module itself {outputs}")])
        expected = traced | self.space.store(dict(zip(graph.outputs, outputs, strict=True)))
        probe = sample.origin == "probe"
        return stage.localise(CaptureSubject(graph, traced, expected, self.space.folder, probe, stage.tolerance))

    def _hints_across(
        self, bridge: Conversion, conversion: Conversion, values: Values, references: References
    ) -> dict[str, str]:
        """A program has no structure in common with an ONNX graph, but its export does."""
        if not values.keys() >= set(bridge.inputs.values()):
            return {}
        ours = self.references(bridge.derived, feeds_across(self.space, bridge, values), probe=False).values
        to_ours = {tensor: name for name, tensor in (bridge.inputs | bridge.outputs).items() if name in ours}
        ends = conversion.inputs | conversion.outputs
        fixed = {name: to_ours[tensor] for name, tensor in ends.items() if tensor in to_ours}
        theirs = conversion.derived
        source, derived = (Skeleton(graph, self.space.folder) for graph in (bridge.derived, theirs))
        matcher = Matcher(source, derived, ours, conversion.closeness, fixed)
        # An exporter names a tensor after the op that it stands for. Its other names are only counted, so may mislead.
        same = {name: name for name in theirs.producer if name in bridge.hints}
        matcher.match(references.values, same or name_hints(bridge.derived, theirs), list(theirs.producer))
        anchors = {name: twin for name, twin in matcher.anchors.items() if twin not in same or name in same}
        anchors |= {name: name for name in same if anchors.get(name) not in bridge.hints}
        return {name: bridge.hints[twin] for name, twin in anchors.items() if twin in bridge.hints}

    def _try(self, conversion: Conversion, source: References | Values, probe: bool) -> SampleResults:
        """The same check on another conversion, of which nothing goes into the report."""
        feeds = feeds_across(self.space, conversion, source.values if isinstance(source, References) else source)
        stage = PairStage(TargetResults(ONNX), self.options, conversion)
        return stage.check(source, self.references(conversion.derived, feeds, probe))

    def _try_unoptimised(self, stage: PairStage, found: SampleResults, values: Values, probe: bool) -> None:
        """The exporter's optimiser has faults of its own, and it blurs which node another fault comes from."""
        findings, program = [each for each in stage.news(found, probe) if each.nodes], self.conversions.program
        if not (findings and program and program.unoptimised):
            return
        self._unoptimised = self._unoptimised or export(self.space, program, optimize=False)[0]
        if not (self._unoptimised and values.keys() >= set(self._unoptimised.inputs.values())):
            return
        trial = self._try(self._unoptimised, values, probe)
        for finding in findings:
            again = [other for other in trial.findings if not other.nodes or set(other.nodes) & set(finding.among)]
            if not again:
                finding.remedy = Remedy(action="export_option", values=(program.unoptimised,))
            elif len(again) == 1 and again[0].nodes and set(again[0].nodes) < set(finding.among):
                finding.nodes = min(again[0].nodes, finding.nodes, key=len)

    def _try_keeping(self, stage: PairStage, found: SampleResults, source: References) -> None:
        if not any(finding.severity == "error" for finding in stage.news(found, probe=False)):
            return

        def cures(rewrite: Lower) -> bool:
            lowered = Conversion.of_lowering(rewrite.apply(self.space, Deployment(source.graph)), tf32=False)
            return not self._try(lowered, source, probe=False).errors

        blamed = [[*node.holders, node][0] for finding in found.errors for node in finding.nodes]
        remedy = remedies.for_precision(source, Lower(self.options.precision, self.conversions.kept), blamed, cures)
        for finding in found.errors:
            finding.remedy = remedy
