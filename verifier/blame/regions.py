"""Cuts a derived graph at its anchors, and runs each region on the source's own tensors."""

from collections import ChainMap
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

import numpy as np

from opblame.converters.process.runtime import Failure, Outcome, Run
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.blame import draws
from opblame.verifier.blame.joining import Joiner
from opblame.verifier.blame.lookalikes import Lookalikes, arrange
from opblame.verifier.blame.matching import Matcher, Skeleton
from opblame.verifier.execution.runner import has_all
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import Node, Piece, with_inner
from opblame.verifier.judging.ambiguity import Ambiguity, Masks
from opblame.verifier.judging.comparator import Comparator
from opblame.verifier.judging.noise import Noise
from opblame.verifier.judging.references import References
from opblame.verifier.numerics import ambiguity
from opblame.verifier.numerics.arrangements import Arrangement, rebatching
from opblame.verifier.numerics.compare import (
    Difference,
    Tolerance,
    compare,
    has_overflowed,
    is_identical,
    relative_noise,
)
from opblame.verifier.sources.conversion import Conversion

ROUNDS = 60
GROSS = 0.01

Step = Callable[["Regions"], bool]
"""Improves the anchors, and says whether it changed any."""


class Regions:
    def __init__(
        self,
        conversion: Conversion,
        skeletons: tuple[Skeleton, Skeleton],
        source: Values,
        references: References,
        hints: Mapping[str, str],
    ) -> None:
        self.conversion = conversion
        self.source = source
        self.references = references
        self.hints = hints
        self.space = references.space
        fixed = {name: twin for name, twin in (conversion.inputs | conversion.outputs).items() if twin in source}
        self.matcher = Matcher(*skeletons, source, conversion.closeness, fixed | conversion.inputs, conversion.origins)
        self.matcher.quantisers_lead = conversion.quantised and (
            conversion.stage == "precision" or skeletons[1].quantises_operands
        )
        self.anchors = self.matcher.anchors
        self.ends = set(self.anchors)
        grids = skeletons[1].grids if conversion.quantised else {}
        self.grids = {name: grid for name, grid in grids.items() if name not in self.ends}
        """The tensors that hold codes. They are matched and compared as the numbers that those stand for."""
        if conversion.stage == "convert":
            self.matcher.lookalikes = Lookalikes(
                conversion.derived, source, conversion.closeness, self.space.folder, conversion.batches
            )
        for name, twin in self.anchors.items():
            own = references.values[name].shape if name in references.values else None
            if twin in source and (way := conversion.arrangement(name, source[twin].shape, own)):
                self.matcher.arrangements[name] = way
        self.fed: Values = {}
        """The source's tensors, under the derived graph's names and in its types."""
        self.expected: Values = {}
        self._seen = dict(references.values)
        self.feeds: Mapping[str, Tensor] = ChainMap(self.fed, self._seen)
        noise = Noise(references.runners, self._seen, conversion.rounded, conversion.tf32)
        self.comparator = Comparator(
            conversion.derived, self.feeds, noise, self.space.folder, references.probe, across_graphs=True
        )
        self.open_in_source = Ambiguity(conversion.source, source, self.space.folder, free_ties=True)
        self._open_in_derived = Ambiguity(conversion.derived, self.feeds, self.space.folder)
        self.outcomes: dict[Piece, Outcome] = {}
        self.by: dict[Piece, str] = {}
        self._differences: dict[Piece, Difference] = {}
        self.pieces: list[Piece] = []
        self._moved: set[str] = set()

    def as_first_cut(self) -> "Regions":
        """With the anchors that were given up. A right one is, if both a fault and a swap of outputs lie at it."""
        skeletons = self.matcher.source, self.matcher.derived
        regions = Regions(self.conversion, skeletons, self.source, self.references, self.hints)
        regions._match()
        regions._cut()
        return regions

    def _match(self) -> None:
        graph = self.conversion.derived
        live = [name for node in graph.nodes if node in graph.live for name in node.outputs]
        self.matcher.match(self.as_numbers(self.references.values), self.hints, live)

    def settle(self, first: Sequence[Step] = (), last: Sequence[Step] = ()) -> None:
        """Cut the graph, and improve the cut. `first` is tried before any anchor is given up, and `last` after."""
        self._match()
        steps = (Regions._refine, Regions._cut_out_dropouts, *first, Regions._dissolve, *last)
        for _ in range(ROUNDS):
            self._cut()
            if not any(step(self) for step in steps):
                return
        self._cut()

    def as_numbers(self, values: Mapping[str, Tensor]) -> Values:
        codes = {name: grid for name, grid in self.grids.items() if name in values and values[name].dtype == grid.dtype}
        numbers = (self.space.store({name: grid.dequantise(values[name].array())}) for name, grid in codes.items())
        return dict(ChainMap(*numbers, dict(values)))

    def failing(self) -> list[Piece]:
        return [piece for piece in self.pieces if not (self.difference(piece).agrees or self.is_spoilt(piece))]

    def move(self, name: str, twin: str, arrangement: Arrangement | None, proven: bool = True) -> None:
        """Anchor a tensor anew. The regions at it are run again at the next cut."""
        self.matcher.move(name, twin, arrangement, proven)
        self._moved.add(name)

    def difference(self, piece: Piece) -> Difference:
        outcome = self.outcomes[piece]
        if isinstance(outcome, Failure):
            return Difference(float("inf"), "crash", message=outcome.message)
        if piece not in self._differences:
            self._differences[piece] = self.compare(piece, outcome.outputs)
        return self._differences[piece]

    def overrule(self, piece: Piece, reference: str, run: Run) -> None:
        """Take another reference's word for a region."""
        self.outcomes[piece], self.by[piece] = replace(run, outputs=self.as_numbers(run.outputs)), reference
        del self._differences[piece]

    def align(self, piece: Piece, actual: Values) -> tuple[Values, Masks]:
        """Only the source can leave an element open. What the conversion makes ambiguous had one right answer."""
        twins = {name: self.anchors[name] for name in piece.outputs}
        nodes = self.source_nodes(piece)
        tying = (*ambiguity.RANKING, *ambiguity.CLASSIFYING)
        if not any(node.may_draw or node.op in tying or ambiguity.overwrites(node) for node in nodes):
            return self._break_ties(piece, nodes, actual) if not self.conversion.source.is_onnx else (actual, {})
        if not self.matcher.arrangements.keys().isdisjoint(twins):
            return self._align_rearranged(piece, nodes, actual)
        expected, given = ({old: side[new] for new, old in twins.items()} for side in (self.expected, actual))
        aligned, masks = self.open_in_source.align(Piece(nodes, tuple(given)), expected, given)
        changed = {new: aligned[old] for new, old in twins.items() if aligned[old] is not given[old]}
        return actual | changed, {new: masks[old] for new, old in twins.items() if old in masks}

    def _align_rearranged(self, piece: Piece, nodes: tuple[Node, ...], actual: Values) -> tuple[Values, Masks]:
        """The source tells what is open in its own layout, so the results are put back into that for a moment."""
        if any(actual[name].shape != self.expected[name].shape for name in piece.outputs):
            return actual, {}
        twins, ways = {name: self.anchors[name] for name in piece.outputs}, self.matcher.arrangements
        given = {old: actual[new] for new, old in twins.items()} | self.space.store(
            {old: ways[n].undo(actual[n].array(), self.source[old].array()) for n, old in twins.items() if n in ways}
        )
        aligned, masks = self.open_in_source.align(Piece(nodes, tuple(given)), self.source, given)
        changed = {
            new: arrange(aligned[old], ways.get(new), self.space.folder)
            for new, old in twins.items()
            if aligned[old] is not given[old]
        }
        own = {new: masks[old] for new, old in twins.items() if old in masks}
        return actual | changed, {n: ways[n].apply(m) if n in ways and m is not None else m for n, m in own.items()}

    def compare(self, piece: Piece, actual: Values) -> Difference:
        actual = self.as_numbers(actual)
        aligned, masks = self.align(piece, actual)
        difference = self._compare(piece, aligned)
        if difference.kind in ("shape", "dtype"):
            return difference
        if drawing := self.made_random(piece):
            message = f"The conversion made it random: {drawing[0].name} draws random numbers, and the source does not"
        elif masks and (change := self._other_draws(piece, actual)):
            message = f"The conversion changed what is random: {change}"
        else:
            return difference
        return replace(Difference(float("inf")) if difference.agrees else difference, kind="values", message=message)

    def _other_draws(self, piece: Piece, actual: Values) -> str:
        source, derived = self.conversion.source, self.conversion.derived
        theirs = [node for node in self.source_nodes(piece) if not source.static.issuperset(node.outputs)]
        ours = [node for node in piece.nodes if not derived.static.issuperset(node.outputs)]
        # What a framework leaves uninitialised counts as random, but may well become zeros.
        if not any(self.open_in_source.draws(node) and "empty" not in node.op for node in theirs):
            return ""
        if not (drawing := [node for node in ours if self._open_in_derived.draws(node)]):
            return "" if self._compare(piece, actual).agrees else "the source draws random numbers, and it does not"
        name = piece.outputs[0]
        sizes = {self._seen[node.outputs[0]].size for node in drawing if node.outputs[0] in self._seen}
        if len(theirs) > 1 or sizes != {actual[name].size} or not draws.is_elementwise(ours):
            return ""
        return draws.other_law(theirs, ours) or draws.other_distribution(
            self.expected[name].array(), actual[name].array()
        )

    def made_random(self, piece: Piece) -> list[Node]:
        """The nodes that draw random numbers where the source draws none. That is a fault whatever they drew."""
        drawing = [node for node in piece.nodes if self._open_in_derived.draws(node)]
        return [] if not drawing or any(map(self.open_in_source.draws, self.source_nodes(piece))) else drawing

    def is_added(self, piece: Piece) -> bool:
        """Whether it is randomness that stands for no node of the source."""
        reads = {self.anchors[name] for name in piece.inputs if name in self.anchors}
        return bool(self.made_random(piece)) and reads.issuperset(self.anchors[name] for name in piece.outputs)

    def _break_ties(self, piece: Piece, nodes: Sequence[Node], actual: Values) -> tuple[Values, Masks]:
        """For a framework's ranking op, the node that it became tells how it ranks, and its own operand what."""
        last = piece.nodes[-1] if piece.nodes else None
        if not (last and nodes and nodes[-1].inputs and last.op in ambiguity.RANKING):
            return actual, {}
        data, theirs = self.source.get(nodes[-1].inputs[0]), self.feeds.get(last.operand(0))
        if not (data and theirs and data.shape == theirs.shape):
            return actual, {}
        # A user's converter may have dropped the order. Where the framework's values have none, it was not asked for.
        ranked, ordered = self.expected.get(last.outputs[0]), bool(last.attribute("sorted", 1))
        if not ordered and ranked and self.conversion.stage != "export":
            steps = np.diff(ranked.array().astype(np.float64), axis=last.attribute("axis", -1))
            ordered = bool((steps <= 0).all() or (steps >= 0).all())
        return self._open_in_derived.break_ties(last, data.array(), piece, self.expected, actual, ordered)

    def _compare(self, piece: Piece, actual: Values) -> Difference:
        if self.is_quantised(piece):
            reads_codes = not self.grids.keys().isdisjoint(piece.inputs)
            if reads_codes and all(self.expected[n].structure == actual[n].structure for n in piece.outputs):
                labels = {n: self.expected[n] for n in piece.outputs if not floats.is_float(self.expected[n].dtype)}
                actual = actual | labels  # Rounded inputs may tip those, so they are rated instead.
            loose = Tolerance(
                absolute=float("inf"), same_dtype=False, masks_equal=True, finite_only=self.references.probe
            )
            return max((compare(n, self.expected[n], actual[n], loose) for n in piece.outputs), key=lambda d: d.score)
        return self.comparator_for(piece).compare(piece, self.expected, actual, self.source_ops(piece))

    def comparator_for(self, piece: Piece) -> Comparator:
        return self.comparator.strict() if self._is_sharp(piece) else self.comparator

    def _is_sharp(self, piece: Piece) -> bool:
        """Whether the source has no rounding that could tip a threshold, so that a jump is the conversion's own."""
        nodes = self.source_nodes(piece)
        names = [name for node in nodes for name in (*node.inputs, *node.outputs)]
        if not any(floats.is_float(self.source[name].dtype) for name in names if name in self.source):
            return True
        graph = self.conversion.derived
        casts = [
            n for n in piece.nodes if n.op == "Cast" and getattr(graph.dtype(n.outputs[0]), "kind", "") in ("i", "u")
        ]
        steps = [
            n for n in (*casts, *piece.nodes) if (n in casts or n.op in ops.STEPS) and n.outputs[0] not in graph.static
        ]
        return bool(steps) and len(nodes) == 1 and len(piece.nodes) > 1 and not self.conversion.rounded

    def is_quantised(self, piece: Piece) -> bool:
        has_codes = not self.grids.keys().isdisjoint((*piece.inputs, *piece.outputs))
        return self.conversion.quantised and (has_codes or any(n.op in ops.QUANTISING for n in with_inner(piece.nodes)))

    def source_nodes(self, piece: Piece) -> tuple[Node, ...]:
        """What the piece stands for."""
        return self.conversion.source.closure((self.anchors[name] for name in piece.outputs), self._anchored).nodes

    def joined(self, piece: Piece, dropped: Container[str]) -> Piece:
        """The region as it would be without these anchors."""
        return self.conversion.derived.closure(piece.outputs, self.anchors, but=dropped)

    def source_ops(self, piece: Piece) -> tuple[str, ...]:
        nodes = self.source_nodes(piece)
        if self.conversion.source.is_onnx:
            return tuple(node.op for node in with_inner(nodes))
        # One aten op rounds as often as the ONNX ops that it became, unless it became none that round.
        return tuple(node.op for node in nodes) if len(nodes) > 1 or not piece.nodes else ()

    def is_spoilt(self, piece: Piece) -> bool:
        """Whether an input did not survive the change of type, or holds a NaN that a probe has caused."""
        names = [name for name in piece.inputs if name in self.conversion.derived.producer and name in self.fed]
        return any(has_overflowed(self.fed[name]) if self.references.probe else self.exceeds(name) for name in names)

    def exceeds(self, name: str) -> bool:
        """Whether the source's tensor is too large for the type that it has in the derived graph."""
        fed, expected = self.fed[name], self.expected[name]
        if fed is expected or name in self.grids:
            return False
        # A huge number is clipped on the way, like a mask. Only a negative one still means the same.
        return floats.exceeds(expected.array(), fed.dtype) or floats.clips_positive(expected.array(), fed.dtype)

    def run(self, pieces: Sequence[Piece]) -> None:
        """Each piece goes to the first reference that can run it. Its inner tensors come back too."""
        pending = []
        for piece in pieces:
            if piece not in self.outcomes:
                names = [name for node in piece.nodes for name in node.outputs] or list(piece.outputs)
                if self._is_traced(piece):
                    traced = {name: self.references.values[name] for name in names if name in self.references.values}
                    self.outcomes[piece] = Run(self.as_numbers(traced))
                    self.by[piece] = self.references.trace.by[piece.nodes[-1]] if piece.nodes else ""
                else:
                    pending.append(piece)
        for runner in self.references.runners:
            exposed = {self._exposed(piece): piece for piece in pending}
            pending = []
            for ran, outcome in runner.run_pieces(list(exposed), self.feeds):
                piece = exposed[ran]
                if has_all(outcome, piece):
                    self.outcomes[piece] = replace(outcome, outputs=self.as_numbers(outcome.outputs))
                    self.by[piece] = runner.runtime.spec.name
                    self._seen |= outcome.outputs
                else:
                    failure = (
                        outcome
                        if isinstance(outcome, Failure)
                        else Failure("build", outcome.why_missing(piece.outputs[0]))
                    )
                    self.outcomes.setdefault(piece, failure)
                    pending.append(piece)

    def _exposed(self, piece: Piece) -> Piece:
        graph = self.conversion.derived
        inner = [
            name for node in piece.nodes for name in node.outputs if graph.can_cut(name) and name not in graph.constant
        ]
        return replace(piece, outputs=tuple(dict.fromkeys([*piece.outputs, *inner])))

    def _is_traced(self, piece: Piece) -> bool:
        """Whether the derived graph's own trace already ran the piece on these very inputs."""
        values = self.references.values
        if not all(node in self.references.trace.by for node in piece.nodes):
            return False
        fed = [name for name in piece.inputs if name in self.fed]
        return all(name in values and is_identical(self.fed[name], values[name]) for name in fed)

    def _cut(self) -> None:
        graph = self.conversion.derived
        self._anchored = set(self.anchors.values())
        for name in self.fed.keys() - (self.anchors.keys() - self._moved):
            del self.fed[name], self.expected[name]
        for piece in list(self.outcomes) if self._moved else ():
            if not self._moved.isdisjoint(piece.inputs):
                del self.outcomes[piece]
            if not self._moved.isdisjoint((*piece.inputs, *piece.outputs)):
                self._differences.pop(piece, None)
        self._moved.clear()
        for name in self.anchors.keys() - self.fed.keys():
            tensor = arrange(self.source[self.anchors[name]], self._arrangement(name), self.space.folder)
            self.expected[name] = self._as_held(name, tensor)
            own = self._seen[name].dtype if name in self._seen else graph.dtype(name)
            if grid := self.grids.get(name):
                self.fed |= self.space.store({name: grid.quantise(self.expected[name].array())})
            else:
                self.fed[name] = self.space.retype(self.expected[name], own)
        self.pieces = [piece for piece in graph.units(self.anchors) if piece.nodes[-1] in graph.live]
        self.pieces += [
            Piece((), (name,))
            for name in self.conversion.outputs
            if name in self.anchors and name not in graph.producer
        ]
        self.run(self.pieces)

    def _arrangement(self, name: str) -> Arrangement | None:
        """In another batch size, a tensor that was not matched by its values is taken to differ only in that."""
        ways, batches = self.matcher.arrangements, self.conversion.batches
        own = None if name in ways or name in self.ends else self._seen.get(name)
        if batches and own and (way := rebatching(self.source[self.anchors[name]].shape, own.shape, batches)):
            ways[name] = way
        return ways.get(name)

    def _as_held(self, name: str, tensor: Tensor) -> Tensor:
        """An exporter may hold a scalar as a vector of one, or the reverse. That is no fault if no output shows it."""
        own, conversion = self._seen.get(name), self.conversion
        if conversion.source.is_onnx or not own or {own.shape, tensor.shape} != {(), (1,)}:
            return tensor
        outputs = {new: old for new, old in conversion.outputs.items() if old in conversion.source.outputs}
        shapes = [(self.references.values.get(new), self.source.get(old)) for new, old in outputs.items()]
        shows = any(got and want and got.size == want.size and got.shape != want.shape for got, want in shapes)
        return tensor if shows or name in outputs else replace(tensor, shape=own.shape)

    def _refine(self) -> bool:
        """On the source's inputs, the inner tensors of a region behind a fault match again."""
        inner: Values = {}
        for piece in self.pieces:
            if len(piece.nodes) > 1 and isinstance(outcome := self.outcomes[piece], Run):
                inner |= {
                    name: tensor
                    for name, tensor in outcome.outputs.items()
                    if tensor is not self.references.values.get(name)
                }
        return bool(inner) and self.matcher.match(ChainMap(inner, self._seen), {}, inner)

    def _cut_out_dropouts(self) -> bool:
        changed = False
        for piece in self.pieces:
            for node in piece.nodes:
                if node.op == "Dropout" and self._open_in_derived.draws(node):
                    among = self.source_nodes(piece)
                    changed |= self.matcher.cut_out_dropout(node, among, bool(self.made_random(piece)))
        return changed

    def _dissolve(self) -> bool:
        """Drop the anchors that were wrongly guessed. Such a one fails the regions on both its sides."""
        joiner = Joiner(self.conversion.derived, self.pieces)
        fixed = self.conversion.inputs.keys() | self.conversion.outputs.keys()
        wrong = []
        for piece in self.pieces:
            readers = joiner.after(piece)
            if (
                readers
                and fixed.isdisjoint(piece.outputs)
                and not self.difference(piece).agrees
                and not self.is_spoilt(piece)
            ):
                if any(map(self.is_spoilt, readers)):
                    continue
                guessed = self.matcher.proven.isdisjoint(piece.outputs)
                spreads = guessed and not any(self.difference(reader).agrees for reader in readers)
                spreads = spreads and not self._is_vouched_for(piece)
                if spreads or self._is_misplaced(piece) or self._makes_no_difference(piece, readers, guessed):
                    wrong.append(piece)
        for name in (name for piece in wrong for name in piece.outputs):
            self.matcher.drop(name)
        return bool(wrong)

    def _is_vouched_for(self, piece: Piece) -> bool:
        """Where an exporter has named the anchor and an output is wrong, two ops in a row may well both be."""
        conversion, values = self.conversion, self.references.values
        if conversion.source.is_onnx or any(conversion.hints.get(name) != self.anchors[name] for name in piece.outputs):
            return False
        pairs = [(self.source.get(old), values.get(new)) for new, old in conversion.outputs.items()]
        return self.difference(piece).kind == "values" and not all(
            want and got and want.shape == got.shape and relative_noise(want, got) <= conversion.closeness
            for want, got in pairs
        )

    def _is_misplaced(self, piece: Piece) -> bool:
        """Whether the anchor only happens to have like values: the two sides compute it from different tensors."""
        if any(self.conversion.hints.get(name) == self.anchors[name] for name in piece.outputs):
            return False
        reads = {self.anchors[name] for name in piece.inputs if name in self.anchors}
        return bool(reads) and reads.isdisjoint(
            name for node in self.source_nodes(piece) for name in (*node.inputs, *node.outputs)
        )

    def _makes_no_difference(self, piece: Piece, readers: list[Piece], guessed: bool) -> bool:
        """A adapter may change a tensor in a way that its readers undo, as a shift before a Softmax."""
        outcome, twins = self.outcomes[piece], self.source_nodes(piece)
        if isinstance(outcome, Failure) or [node.op for node in piece.nodes] == [node.op for node in twins]:
            return False
        if readers_agree := all(self.difference(reader).agrees for reader in readers):
            comparable = self.difference(piece).kind in ("values", "nan")
            if not guessed or (
                comparable and max(relative_noise(self.expected[n], outcome.outputs[n]) for n in piece.outputs) < GROSS
            ):
                return False
        merged = [self.joined(reader, piece.outputs) for reader in readers]
        self.run(merged)
        if not all(self.difference(each).agrees for each in merged):
            return False
        # A fault could drown in the merged region's larger allowance, so the readers' own applies.
        results = [outcome.outputs for outcome in map(self.outcomes.get, merged) if isinstance(outcome, Run)]
        strict = self.comparator.strict()
        pairs = zip(readers, results, strict=True)
        return not readers_agree or all(strict.compare(reader, self.expected, got).agrees for reader, got in pairs)
