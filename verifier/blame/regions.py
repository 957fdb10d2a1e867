"""Cuts a derived graph at its anchors, and runs each region on the source's own tensors."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from opblame.converters.backend import Array
from opblame.converters.process.runtime import Failure, Outcome, Run
from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.blame.matching import Matcher, Skeleton
from opblame.verifier.blame.search import Joiner
from opblame.verifier.execution.runner import has_all
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import DType, Node, Piece
from opblame.verifier.graph.weights import weight_array
from opblame.verifier.judging.comparator import Scales, has_overflowed
from opblame.verifier.judging.noise import Noise
from opblame.verifier.judging.references import Panel
from opblame.verifier.numerics import ambiguity
from opblame.verifier.numerics.compare import Difference, Tolerance, compare, relative_noise
from opblame.verifier.sources.conversion import Link

ROUNDS = 20
GROSS = 0.01


class Regions:
    def __init__(
        self, link: Link, skeletons: tuple[Skeleton, Skeleton], source: Values, panel: Panel, hints: Mapping[str, str]
    ) -> None:
        self.link = link
        self.source = source
        self.panel = panel
        self.hints = hints
        self.space = panel.runners[0].space
        fixed = {name: twin for name, twin in (link.inputs | link.outputs).items() if twin in source}
        self.matcher = Matcher(*skeletons, source, link.closeness, fixed | link.inputs, link.origins)
        self.anchors = self.matcher.anchors
        self.fed: Values = {}
        """The source's tensors, under the derived graph's names and in its types."""
        self.expected: Values = {}
        self._seen = dict(panel.values)
        self.feeds: Mapping[str, Tensor] = ChainMap(self.fed, self._seen)
        noise = Noise(panel.runners, self._seen, link.rounded, link.tf32)
        self.scales = Scales(link.derived, self.feeds, noise, self.space.folder, panel.probe, across_graphs=True)
        self.outcomes: dict[Piece, Outcome] = {}
        self.by: dict[Piece, str] = {}
        self._differences: dict[Piece, Difference] = {}
        self.pieces: list[Piece] = []
        self._settle()

    def difference(self, piece: Piece) -> Difference:
        outcome = self.outcomes[piece]
        if isinstance(outcome, Failure):
            return Difference(float("inf"), "crash", message=outcome.message)
        if piece not in self._differences:
            self._differences[piece] = self.weigh(piece, outcome.outputs)
        return self._differences[piece]

    def weigh(self, piece: Piece, actual: Values) -> Difference:
        difference = self._compare(piece, actual)
        if not (drawing := self.made_random(piece)) or difference.kind in ("shape", "dtype"):
            return difference
        message = f"The conversion made it random: {drawing[0].name} draws random numbers, and the source does not"
        return replace(Difference(float("inf")) if difference.agrees else difference, kind="values", message=message)

    def made_random(self, piece: Piece) -> list[Node]:
        """The nodes that draw random numbers where the source draws none. That is a fault whatever they drew."""
        drawing = list(filter(self.scales.draws, piece.nodes))
        return [] if not drawing or any(map(self._may_draw, self.source_nodes(piece))) else drawing

    def is_added(self, piece: Piece) -> bool:
        """Whether it is randomness that stands for no node of the source."""
        reads = {self.anchors[name] for name in piece.inputs if name in self.anchors}
        return bool(self.made_random(piece)) and reads.issuperset(self.anchors[name] for name in piece.outputs)

    def _may_draw(self, node: Node) -> bool:
        if node.name in self.link.random or self.link.source.may_be_random(node):
            return True
        return node.op == "Dropout" and (not self._is_readable(node) or ambiguity.draws(node, self._read))

    def _compare(self, piece: Piece, actual: Values) -> Difference:
        if self.is_quantised(piece):
            loose = Tolerance(absolute=float("inf"), same_dtype=False, masks_equal=True, finite_only=self.panel.probe)
            return max((compare(n, self.expected[n], actual[n], loose) for n in piece.outputs), key=lambda d: d.score)
        return self.scales_for(piece).weigh(piece, self.expected, actual, self.source_ops(piece))

    def scales_for(self, piece: Piece) -> Scales:
        source, nodes = self.link.source, self.source_nodes(piece)
        is_open = any(
            node.name in self.link.random or (self._is_readable(node) and ambiguity.why_open(source, node, self._read))
            for node in nodes
        )
        noise = replace(self.scales.noise, runners=[]) if self._is_sharp(piece) else self.scales.noise
        return replace(self.scales, noise=noise, latitude=is_open)

    def _is_readable(self, node: Node) -> bool:
        return all(name in self.source or name in self.link.source.weights for name in node.inputs)

    def _read(self, name: str) -> Array:
        weights = self.link.source.weights
        return weight_array(weights[name], self.space.folder) if name in weights else self.source[name].array()

    def _is_sharp(self, piece: Piece) -> bool:
        """Whether the source has no rounding that could tip a threshold, so that a jump is the conversion's own."""
        nodes = self.source_nodes(piece)
        names = [name for node in nodes for name in (*node.inputs, *node.outputs)]
        if not any(floats.is_float(self.source[name].dtype) for name in names if name in self.source):
            return True
        graph = self.link.derived
        casts = [
            n for n in piece.nodes if n.op == "Cast" and getattr(graph.dtype(n.outputs[0]), "kind", "") in ("i", "u")
        ]
        steps = [
            n for n in (*casts, *piece.nodes) if (n in casts or n.op in ops.STEPS) and n.outputs[0] not in graph.static
        ]
        return bool(steps) and len(nodes) == 1 and len(piece.nodes) > 1 and not self.link.rounded

    def is_quantised(self, piece: Piece) -> bool:
        return self.link.quantised and any(node.op in ops.QUANTISING for node in piece.nodes)

    def source_nodes(self, piece: Piece) -> tuple[Node, ...]:
        """What the piece stands for."""
        return self.link.source.closure((self.anchors[name] for name in piece.outputs), self._anchored).nodes

    def source_ops(self, piece: Piece) -> tuple[str, ...]:
        nodes = self.source_nodes(piece)
        if self.link.source.is_onnx:
            return tuple(proto.op_type for node in nodes for proto in self.link.source.inner_protos(node))
        # One aten op rounds as often as the ONNX ops that it became, unless it became none that round.
        return tuple(node.op for node in nodes) if len(nodes) > 1 or not piece.nodes else ()

    def is_spoilt(self, piece: Piece) -> bool:
        """Whether an input did not survive the change of type, or holds a NaN that a probe has caused."""
        names = [name for name in piece.inputs if name in self.link.derived.producer and name in self.fed]
        return any(has_overflowed(self.fed[name]) if self.panel.probe else self.exceeds(name) for name in names)

    def exceeds(self, name: str) -> bool:
        """Whether the source's tensor is too large for the type that it has in the derived graph."""
        fed, expected = self.fed[name], self.expected[name]
        return fed is not expected and floats.exceeds(expected.array(), fed.dtype)

    def run(self, pieces: Sequence[Piece]) -> None:
        """Each piece goes to the first reference that can run it. Its inner tensors come back too."""
        pending = []
        for piece in pieces:
            if piece not in self.outcomes:
                names = [name for node in piece.nodes for name in node.outputs] or list(piece.outputs)
                if self._is_traced(piece):
                    self.outcomes[piece] = Run(
                        {name: self.panel.values[name] for name in names if name in self.panel.values}
                    )
                    self.by[piece] = self.panel.trace.by[piece.nodes[-1]] if piece.nodes else ""
                else:
                    pending.append(piece)
        for runner in self.panel.runners:
            exposed = {self._exposed(piece): piece for piece in pending}
            pending = []
            for ran, outcome in runner.run_pieces(list(exposed), self.feeds):
                piece = exposed[ran]
                if has_all(outcome, piece):
                    self.outcomes[piece], self.by[piece] = outcome, runner.runtime.spec.name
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
        graph = self.link.derived
        inner = [
            name
            for node in piece.nodes
            for name in node.outputs
            if graph.is_tensor(name) and name not in graph.constant
        ]
        return replace(piece, outputs=tuple(dict.fromkeys([*piece.outputs, *inner])))

    def _is_traced(self, piece: Piece) -> bool:
        """Whether the derived graph's own trace already ran the piece on these very inputs."""
        values = self.panel.values
        if not all(node in self.panel.trace.by for node in piece.nodes):
            return False
        fed = [name for name in piece.inputs if name in self.fed]
        return all(
            name in values and compare(name, self.fed[name], values[name], Tolerance()).score == 0 for name in fed
        )

    def _settle(self) -> None:
        graph = self.link.derived
        live = [name for node in graph.nodes if node in graph.live for name in node.outputs]
        self.matcher.match(self.panel.values, self.hints, live)
        for _ in range(ROUNDS):
            self._cut()
            if not (self._refine() or self._cut_out_dropouts() or self._dissolve()):
                return
        self._cut()

    def _cut(self) -> None:
        graph = self.link.derived
        self._anchored = set(self.anchors.values())
        for name in self.fed.keys() - self.anchors.keys():
            del self.fed[name], self.expected[name]
        for name in self.anchors.keys() - self.fed.keys():
            self.expected[name] = self._as_held(name, self.source[self.anchors[name]])
            own = self._seen[name].dtype if name in self._seen else graph.dtype(name)
            self.fed[name] = retype(self.space, self.expected[name], own)
        self.pieces = [piece for piece in graph.units(self.anchors) if piece.nodes[-1] in graph.live]
        self.pieces += [
            Piece((), (name,)) for name in self.link.outputs if name in self.anchors and name not in graph.producer
        ]
        self.run(self.pieces)

    def _as_held(self, name: str, tensor: Tensor) -> Tensor:
        """An exporter may hold a scalar as a vector of one, or the reverse. That is no fault if no output shows it."""
        own, link = self._seen.get(name), self.link
        if link.source.is_onnx or not own or {own.shape, tensor.shape} != {(), (1,)}:
            return tensor
        outputs = {new: old for new, old in link.outputs.items() if old in link.source.outputs}
        shapes = [(self.panel.values.get(new), self.source.get(old)) for new, old in outputs.items()]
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
                    if tensor is not self.panel.values.get(name)
                }
        return bool(inner) and self.matcher.match(ChainMap(inner, self._seen), {}, inner)

    def _cut_out_dropouts(self) -> bool:
        changed = False
        for piece in self.pieces:
            for node in piece.nodes:
                if node.op == "Dropout" and self.scales.draws(node):
                    among = self.source_nodes(piece)
                    changed |= self.matcher.cut_out_dropout(node, among, bool(self.made_random(piece)))
        return changed

    def _dissolve(self) -> bool:
        """Drop the anchors that were wrongly guessed. Such a one fails the regions on both its sides."""
        joiner = Joiner(self.link.derived, self.pieces)
        fixed = self.link.inputs.keys() | self.link.outputs.keys()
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
        link, values = self.link, self.panel.values
        if link.source.is_onnx or any(link.hints.get(name) != self.anchors[name] for name in piece.outputs):
            return False
        pairs = [(self.source.get(old), values.get(new)) for new, old in link.outputs.items()]
        return self.difference(piece).kind == "values" and not all(
            want and got and want.shape == got.shape and relative_noise(want, got) <= link.closeness
            for want, got in pairs
        )

    def _is_misplaced(self, piece: Piece) -> bool:
        """Whether the anchor only happens to have like values: the two sides compute it from different tensors."""
        if any(self.link.hints.get(name) == self.anchors[name] for name in piece.outputs):
            return False
        reads = {self.anchors[name] for name in piece.inputs if name in self.anchors}
        return bool(reads) and reads.isdisjoint(
            name for node in self.source_nodes(piece) for name in (*node.inputs, *node.outputs)
        )

    def _makes_no_difference(self, piece: Piece, readers: list[Piece], guessed: bool) -> bool:
        """A rewrite may change a tensor in a way that its readers undo, as a shift before a Softmax."""
        outcome, twins = self.outcomes[piece], self.source_nodes(piece)
        if isinstance(outcome, Failure) or [node.op for node in piece.nodes] == [node.op for node in twins]:
            return False
        if readers_agree := all(self.difference(reader).agrees for reader in readers):
            comparable = self.difference(piece).kind in ("values", "nan")
            if not guessed or (
                comparable and max(relative_noise(self.expected[n], outcome.outputs[n]) for n in piece.outputs) < GROSS
            ):
                return False
        known = self.anchors.keys() - set(piece.outputs)
        merged = [self.link.derived.closure(reader.outputs, known) for reader in readers]
        self.run(merged)
        if not all(self.difference(each).agrees for each in merged):
            return False
        # A fault could drown in the merged region's larger allowance, so the readers' own applies.
        results = [outcome.outputs for outcome in map(self.outcomes.get, merged) if isinstance(outcome, Run)]
        strict = replace(self.scales, noise=replace(self.scales.noise, runners=[]))
        pairs = zip(readers, results, strict=True)
        return not readers_agree or all(strict.weigh(reader, self.expected, got).agrees for reader, got in pairs)


def retype(space: Workspace, tensor: Tensor, dtype: DType | None) -> Tensor:
    if dtype is None or dtype == tensor.dtype or tensor.dtype.kind == "U":
        return tensor
    return space.store({"": floats.narrow(np.asarray(tensor.array()), dtype)})[""]
