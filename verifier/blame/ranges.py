"""Finds the nodes for which a range of shapes is not built, and a range that is.

Only what lies before a node can be built for the model's own range, so the search cuts off the graph's end. Where the
graph is cut at a refused op too, the reference tells what range its results have.
"""

import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from opblame.converters.process.runtime import Failure, Outcome, Run
from opblame.converters.process.tensors import Values
from opblame.verifier.blame.search import Budget
from opblame.verifier.execution.deployment import End, Profile, Sizes
from opblame.verifier.execution.runner import FILE_NAME, Runner, has_all, outputs_of
from opblame.verifier.graph import ops
from opblame.verifier.graph.structure import Graph, Node, Piece, in_order

Nodes = tuple[Node, ...]
Span = tuple[int, int, int, int]
"""Of an axis: its least, best and greatest size, and the sample's."""

ADVICE_SECONDS = 20
INCIDENTAL = re.compile(r"\{ForeignNode\[.*?\]\}|\d+")


@dataclass(frozen=True)
class Trouble:
    failure: Failure
    profile: Profile
    """One that shows it."""
    end: End | None = None
    """Where the engine would not run, if it does get built."""


@dataclass(frozen=True)
class Fault:
    trouble: Trouble
    nodes: Nodes
    """Empty where the time ran out."""
    would_build: Profile | None


class UncutError(Exception):
    """Nobody can tell what range a refused op's results have."""


def prefix(graph: Graph, nodes: Sequence[Node]) -> Piece:
    """With the model's outputs, and what would otherwise be computed for nothing."""
    read = {name for node in nodes for name in node.inputs}
    outputs = [
        name
        for node in nodes
        for name in node.outputs
        if name in graph.outputs or (read.isdisjoint(node.outputs) and graph.consumers[name])
    ]
    return Piece(tuple(nodes), tuple(outputs))


def first_failing(nodes: Nodes, fails: Callable[[Nodes], bool], budget: Budget) -> Nodes:
    """The node with which a beginning of the graph first fails, as all of it does. None if the time runs out."""
    low, high = 0, len(nodes)
    while high - low > 1:
        if budget.spent:
            return ()
        middle = (low + high) // 2
        with budget.spending():
            low, high = (low, middle) if fails(nodes[:middle]) else (middle, high)
    return nodes[low:high]


@dataclass
class RangeSearch:
    runner: Runner
    reference: Runner
    feeds: Values
    """A sample for whose own shapes the graph builds, but for the nodes that are `out`."""
    feeds_at: Callable[[Sizes], Values | None]
    """None for sizes that would cost too much to run."""
    consistent: Callable[[Sizes], Sizes]
    budget: Budget
    out: set[Node]
    """The nodes at which the graph is cut. Each one that is found joins them."""
    known: tuple[Profile, Outcome] | None = None
    """What became of a build of the untouched model."""
    unbuilt: str = ""
    """Why a part was not built."""
    _results: dict[object, Values] = field(default_factory=dict)

    def faults(self, profile: Profile, is_declared: bool) -> Iterator[Fault]:
        graph = self.runner.graph
        while rest := in_order(graph.live - self.out):
            try:
                if not (trouble := self._trouble(rest, profile, is_declared)):
                    return
                named = tuple(node for node in rest if {node.name, node.key} & trouble.failure.nodes.keys())
                nodes = named[:1] or first_failing(rest, lambda some: self._shows(some, trouble), self.budget)
            except UncutError:
                self.unbuilt = "the range of a refused op's results is not known"
                self.out |= graph.descendants(self.out)
                continue
            yield Fault(trouble, nodes, self._would_build(nodes, profile, is_declared) if nodes else None)
            if not nodes or self.budget.spent:
                self.unbuilt = "the time for searching ran out (--search-seconds)"
                return
            self.out.update(nodes)

    def _trouble(self, nodes: Nodes, profile: Profile, is_declared: bool) -> Trouble | None:
        if isinstance(outcome := self._build(nodes, profile), Failure):
            return Trouble(outcome, profile)
        self.unbuilt = self.unbuilt or outcome.unavailable
        # The ends of a size that the data decides are ours alone, so what does not fit there says nothing.
        for end in () if any(node.op in ops.DATA_SIZED for node in self.out) else ("max", "min"):
            said = {node: text for at, node, text in outcome.unfit if at == end}
            if said and (is_declared or not self._is_rejected(profile.ends[end])):
                return Trouble(Failure("build", next(iter(said.values())), said), profile, end)
        # The builder holds only the optimum to all of its limits. A GPU shows them by running the maximum.
        is_unproved = is_declared and self.runner.runtime.spec.simulated and profile.opt != profile.max
        if is_unproved and isinstance(outcome := self._build(nodes, replace(profile, opt=profile.max)), Failure):
            return Trouble(outcome, profile, "max")
        return None

    def _shows(self, nodes: Nodes, trouble: Trouble) -> bool:
        """A beginning may be refused for being cut off. Then it is in other words, and for one shape too."""
        profile = trouble.profile
        outcome = self._build(nodes, replace(profile, opt=profile.ends[trouble.end or "opt"]))
        if not isinstance(outcome, Failure):
            return False
        single = profile.only(profile.sizes_of(self.feeds))
        is_same = _gist(outcome) == _gist(trouble.failure)
        return is_same or isinstance(self._build(nodes, single, is_single=True), Run)

    def _build(self, nodes: Nodes, profile: Profile, is_single: bool = False) -> Outcome:
        graph = self.runner.graph
        if len(nodes) == len(graph.live):
            if self.known and self.known[0] == profile:
                return self.known[1]
            return self.runner.using(profile=profile, build_only=True).run_untouched(self.feeds)
        piece = prefix(graph, nodes)
        cut = [name for name in piece.inputs if name in graph.producer]
        values = self._results_at(profile.sizes_of(self.feeds), profile, cut)
        runner = replace(self.runner, dynamic=True)
        extraction = runner.extract([piece], self.feeds | values)
        ends = {end: dict(sizes) for end, sizes in profile.ends.items()}
        inputs = extraction.model.graph.input
        # TensorRT-RTX's builder can crash where an axis that has a name meets one that has none.
        is_named = any(
            dim.dim_param for each in inputs if each.name not in cut for dim in each.type.tensor_type.shape.dim
        )
        for value in (each for each in inputs if each.name in cut):
            name, dims = value.name, value.type.tensor_type.shape.dim
            shapes = [self._results_at(sizes, profile, cut)[name].shape for sizes in profile.ends.values()]
            low, opt, high = list(map(min, *shapes)), shapes[1], list(map(max, *shapes))
            if (axis := _data_sized_axis(graph.producer[name], name)) is not None and not is_single:
                low[axis], high[axis] = min(low[axis], 1), 2 * high[axis] + 2
            del dims[:]
            for least, most, own in zip(low, high, values[name].shape, strict=True):
                if least == most == own:
                    dims.add(dim_value=own)
                else:
                    dims.add(dim_param=f"cut_{cut.index(name)}_{len(dims)}" if is_named else None)
            ends["min"][name], ends["opt"][name], ends["max"][name] = tuple(low), opt, tuple(high)
        profile = Profile(ends["min"], ends["opt"], ends["max"], profile.by_value)
        return runner.using(profile=profile, build_only=True, kept=None).run_extraction(extraction)

    def _results_at(self, sizes: Sizes, profile: Profile, names: Collection[str]) -> Values:
        """What the nodes that are out give on inputs of these sizes. Raises UncutError."""
        known = self._results.setdefault(tuple(sizes.items()), {})
        if missing := [name for name in names if name not in known]:
            feeds = self.feeds if sizes == profile.sizes_of(self.feeds) else self.feeds_at(sizes)
            piece = self.runner.graph.closure(missing, ())
            if feeds is None or not has_all(outcome := self.reference.run_piece(piece, feeds), piece):
                raise UncutError
            known |= outputs_of(outcome)
        return {name: known[name] for name in names}

    def _is_rejected(self, sizes: Sizes) -> bool:
        feeds = self.feeds_at(sizes)
        return feeds is not None and isinstance(self.reference.run_untouched(feeds), Failure)

    def _would_build(self, culprits: Nodes, profile: Profile, is_declared: bool) -> Profile | None:
        """The range is drawn in towards the sample, on as few axes as will do, until the culprit builds."""
        graph, anchor, deadline = self.runner.graph, profile.sizes_of(self.feeds), time.monotonic() + ADVICE_SECONDS
        cut = {name for node in self.out for name in node.outputs}
        nodes = graph.closure((name for node in culprits for name in node.outputs), cut).nodes
        spans = {
            name: list(zip(*(end[name] for end in (*profile.ends.values(), anchor)), strict=True)) for name in anchor
        }
        axes = list(dict.fromkeys(span for each in spans.values() for span in each if len(set(span)) > 1))

        def clipped(limits: dict[Span, tuple[int, int]]) -> Profile:
            def clip(span: Span, at: int) -> int:
                low, high = limits.get(span, (span[at], span[at]))
                return min(max(span[at], low), high)

            low, opt, high = (
                self.consistent({name: tuple(clip(span, at) for span in each) for name, each in spans.items()})
                for at in range(3)
            )
            return Profile(low, opt, high, profile.by_value)

        def builds(limits: dict[Span, tuple[int, int]]) -> bool:
            try:
                return time.monotonic() < deadline and not self._trouble(nodes, clipped(limits), is_declared)
            except UncutError:
                return False

        pins = [{span: (span[3], span[3])} for span in axes]
        pins += [{span: (span[3], span[3]) for span in axes[:count]} for count in range(2, len(axes) + 1)]
        if not (limits := next(filter(builds, pins), None)):
            return None
        for span in limits:
            high = _furthest(span[3], span[2], lambda size: builds(limits | {span: (span[3], size)}))  # noqa: B023
            low = _furthest(span[3], span[0], lambda size: builds(limits | {span: (size, high)}))  # noqa: B023
            limits[span] = low, high
        return clipped(limits)


def _furthest(good: int, wanted: int, works: Callable[[int], bool]) -> int:
    if good == wanted or works(wanted):
        return wanted
    middle = good + (1 if wanted > good else -1)  # Often no other size will do.
    while abs(wanted - good) > 1:
        good, wanted = (middle, wanted) if works(middle) else (good, middle)
        middle = (good + wanted) // 2
    return good


def _data_sized_axis(node: Node, name: str) -> int | None:
    if node.op not in ops.DATA_SIZED:
        return None
    return 1 if node.op == "NonZero" else int(node.attribute("axis", 0)) if name == node.outputs[0] else 0


def _gist(failure: Failure) -> str:
    return INCIDENTAL.sub("", FILE_NAME.sub("", failure.message))
