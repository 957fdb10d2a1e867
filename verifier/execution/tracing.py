"""Computes every tensor of a graph on one set of inputs, in slices that fit a memory budget."""

import time
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from opblame.converters.process.runtime import Failure, Run
from opblame.converters.process.tensors import Values
from opblame.converters.specs import SLICE_NODES
from opblame.verifier.execution import runaway
from opblame.verifier.execution.runner import SLICE_BYTES, Runner, has_all, loops_in
from opblame.verifier.graph import floats, limits
from opblame.verifier.graph.structure import Axis, Body, Graph, Node, Piece, in_order, weight_size
from opblame.verifier.graph.weights import weight_array

FIRST_SLICE_NODES = 16


@dataclass(eq=False)
class Trace:
    graph: Graph
    values: Values
    by: dict[Node, str] = field(default_factory=dict)
    """The runtime that computed each node."""
    refusals: dict[Node, dict[str, Failure]] = field(default_factory=dict)
    """For each node that no runtime could compute, why each could not."""

    def rejects_inputs(self, node: Node) -> bool:
        """Whether a runtime knows the op, and it is the values that it would not take."""
        return any(failure.phase == "run" for failure in self.refusals[node].values())

    def why_stuck(self, node: Node) -> str:
        reason = next(iter(self.refusals[node].values())).message
        return f"no reference could compute {node.op}: {reason[:300]}"


def trace(runners: Sequence[Runner], feeds: Values, prefer: Mapping[Node, str], patient: bool = True) -> Trace:
    """Each node is computed by the first runner that can, or by the one that `prefer` names.

    Unless `patient`, the trace ends at the first node that rejects its inputs. A patient one raises LimitError for a
    tensor or a loop that is past its limit.
    """
    started = time.monotonic()
    graph, space = runners[0].graph, runners[0].space
    constants = {
        name: weight_array(graph.weights[name], space.folder) for name in graph.outputs if name in graph.weights
    }
    runners = [replace(runner, limited=True) for runner in runners]
    tracer = _Tracer(runners, Trace(graph, feeds | (space.store(constants) if constants else {})), prefer, patient)
    for nodes in tracer.slices():
        tracer.compute(nodes)
    space.reference_seconds = max(space.reference_seconds, time.monotonic() - started)
    return tracer.trace


@dataclass
class _Tracer:
    runners: Sequence[Runner]
    trace: Trace
    prefer: Mapping[Node, str]
    patient: bool
    largest: int = 0

    @property
    def _is_binding(self) -> bool:
        """Whether running away shows the model to be past a limit. A body may be given what the model keeps from it."""
        return self.patient and not isinstance(self.trace.graph, Body)

    def slices(self) -> Iterator[list[Node]]:
        """Sizes are unknown before a run, so each output is taken to be twice the largest so far."""
        graph = self.trace.graph
        self.largest = max((tensor.nbytes for tensor in self.trace.values.values()), default=0)
        batch: list[Node] = []
        size, most = 0, FIRST_SLICE_NODES
        for node in graph.nodes:
            if node in graph.live and any(map(graph.can_cut, node.outputs)):
                if loops_in([node]):  # Alone, so that one which never ends is waited for only once.
                    yield from (batch, [node])
                    batch, size = [], 0
                    continue
                batch.append(node)
                size += 0 if node.outputs[0] in graph.static else 2 * self.largest
                size += sum(weight_size(graph.weights[name]) for name in node.inputs if name in graph.weights)
                if size > SLICE_BYTES or len(batch) >= most:
                    yield batch
                    batch, size, most = [], 0, min(2 * most, SLICE_NODES)
        yield batch

    def compute(self, nodes: list[Node]) -> None:
        piece = self._piece(nodes)
        nodes = [node for node in nodes if node in set(piece.nodes)] if len(piece.nodes) != len(nodes) else nodes
        if not piece.outputs or (self.trace.refusals and not self.patient):
            return
        if len(nodes) == 1:
            self._compute_one(nodes[0], piece)
        elif any(node in self.prefer for node in nodes) or self._attempt(self.runners[0], nodes, piece):
            self.compute(nodes[: len(nodes) // 2])
            self.compute(nodes[len(nodes) // 2 :])

    def _piece(self, nodes: list[Node]) -> Piece:
        """Those of the nodes whose inputs can be had, with the makers of any values that can't be cut at."""
        graph = self.trace.graph
        made: dict[str, object] = {}
        known: ChainMap[str, object] = ChainMap(made, self.trace.values, graph.weights)  # type: ignore[arg-type]
        chosen: list[Node] = []
        for node in nodes:
            unit = graph.closure(filter(graph.can_cut, node.outputs), known)
            if all(other is node or not any(map(graph.can_cut, other.outputs)) for other in unit.nodes):
                chosen += unit.nodes
                made |= dict.fromkeys(unit.outputs)
        return Piece(in_order(chosen), tuple(made))

    def _compute_one(self, node: Node, piece: Piece) -> None:
        failures: dict[str, Failure] = {}
        loops = loops_in(piece.nodes)
        for runner in sorted(self.runners, key=lambda runner: runner.runtime.spec.name != self.prefer.get(node)):
            if not (failure := self._attempt(runner, [node], piece)):
                return
            failures[runner.runtime.spec.name] = failure
            # A second reference tells a fault of the first from a loop that never ends.
            if loops and len(failures) > 1 and any(each.phase == "hang" and each.built for each in failures.values()):
                if self._is_binding:
                    raise limits.endless(loops)
                break
            if failure.phase == "reject" and len(failures) == 2:
                failures |= self._without_sizes(piece, failures)
            # The last resort takes any index, so it must not decide what two others have rejected.
            both_reject = failure.phase == "reject" and any(other.phase == "run" for other in failures.values())
            if both_reject or (not self.patient and failure.phase not in ("build", "reject")):
                break
        self.trace.refusals[node] = failures
        if self.patient and not self.trace.rejects_inputs(node):
            self._make_up(node, piece)

    def _without_sizes(self, piece: Piece, failures: dict[str, Failure]) -> dict[str, Failure]:
        """Told its inputs' sizes, a runtime refuses to build for wrong ones, as it would for an op that it lacks."""
        first = self.runners[0]
        name = first.runtime.spec.name
        if name not in failures or failures[name].phase != "build" or not self.trace.graph.is_dynamic:
            return {}
        outcome = replace(first, dynamic=True).run_piece(piece, self.trace.values)
        return {name: outcome} if isinstance(outcome, Failure) and outcome.phase == "run" else {}

    def _make_up(self, node: Node, piece: Piece) -> None:
        """Stand-ins for the results of an op that no reference knows, so that the ops behind it can be checked."""
        graph, values = self.trace.graph, self.trace.values
        like = next((values[name] for name in node.inputs if name in values), None)
        sizes = {
            dim.symbol: size
            for given in graph.inputs
            if not given.wrappers
            for dim, size in zip(given.dims or (), values[given.name].shape, strict=False)
            if isinstance(dim, Axis)
        }
        random = np.random.default_rng(node.index)
        for name in filter(graph.is_tensor, piece.outputs):
            dims = graph.declared[name].tensor_type.shape.dim if name in graph.declared else []
            declared = [dim.dim_value or sizes.get(dim.dim_param) for dim in dims]
            shape = (
                tuple(size or 0 for size in declared) if declared and all(declared) else like.shape if like else None
            )
            dtype = graph.dtype(name) or (like.dtype if like else None)
            if shape is not None and dtype is not None and dtype.kind not in "OU":
                array = random.uniform(0.1, 1, shape) if floats.is_float(dtype) else np.zeros(shape)
                values |= self.runners[0].space.store({name: np.asarray(array).astype(dtype)})

    def _attempt(self, runner: Runner, nodes: list[Node], piece: Piece) -> Failure | None:
        outcome = runner.run_piece(piece, self.trace.values)
        if isinstance(outcome, Run) and self.patient:
            runaway.check_sizes(runner.graph, outcome.outputs)
        if len(nodes) == 1 and runner is self.runners[0] and self._is_binding and not has_all(outcome, piece):
            runaway.check_failure(runner, piece, self.trace.values, outcome)
        if not isinstance(outcome, Run):
            return outcome
        if outcome.outgrown:
            return Failure("run", outcome.unavailable, built=True)
        if missing := [name for name in piece.outputs if name not in outcome.outputs]:
            return Failure("reject" if missing[0] in outcome.rejected else "build", outcome.why_missing(missing[0]))
        self.trace.values |= {name: outcome.outputs[name] for name in piece.outputs}
        self.trace.by |= dict.fromkeys(nodes, runner.runtime.spec.name)
        self.largest = max(self.largest, *(tensor.nbytes for tensor in outcome.outputs.values()))
        return None
