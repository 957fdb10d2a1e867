"""The samples of a node's bodies: the values that each captures, and those that a loop carries from trip to trip."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from opblame.converters.process.tensors import Tensor, Values
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph.declared import Declared
from opblame.verifier.graph.structure import Body, Node
from opblame.verifier.graph.weights import weight_array
from opblame.verifier.inputs.workload import Workload

LOOPS = ("Loop", "Scan")


@dataclass(frozen=True)
class Visit:
    body: Body
    feeds: Values | None
    """None where the body can't be cut out, as when it takes a sequence."""
    taken: bool
    """Whether the model runs the body on these values."""
    unreachable: bool = False
    """It would not on any input of the declared shapes."""
    trip: int = 0


@dataclass(frozen=True)
class Visits:
    """Of one node on one sample."""

    space: Workspace
    node: Node
    values: Mapping[str, Tensor]
    """The tensors of the graph that holds the node."""
    trips: int = 1
    """The most that a loop is followed for."""

    def workload(self) -> Workload[Visit]:
        return Workload(self.first(), self._following if self.node.op in LOOPS else None)

    def first(self) -> list[Visit]:
        node = self.node
        if node.op == "Loop":
            return [self._loop_trip(0, True, [self._get(name) for name in node.proto.input[2:]])]
        if node.op == "Scan":
            return [self._scan_trip(0, [self._get(name) for name in node.proto.input[: self._states]])]
        if node.condition:
            taken = node.branch(bool(self._scalar(node.condition, True)))
            fixed = node.condition in Declared(taken.outer).fixed
            return [
                Visit(body, self._feeds(body, []), body is taken, fixed and body is not taken) for body in node.bodies
            ]
        return [Visit(body, self._feeds(body, []), taken=True) for body in node.bodies]

    def unroll(self, run: Callable[[Visit], Values | None]) -> Values | None:
        """The node's results, if `run` gives those of its body. None where it can't, or the trips are too many."""
        node = self.node
        trips: list[list[Tensor]] = []
        visit = next((each for each in self.first() if each.taken), None)
        while visit:
            if len(trips) + 1 == self.trips or not (outputs := run(visit)):
                return None
            trips.append([outputs[name] for name in visit.body.outputs][node.op == "Loop" :])
            visit = self._following(visit, outputs) if node.op in LOOPS else None
        if not trips or node.op not in LOOPS:
            return dict(zip(node.outputs, trips[0], strict=True)) if trips else None
        results = dict(zip(node.proto.output, trips[-1], strict=False))
        states = self._states if node.op == "Scan" else len(node.proto.input) - 2
        scanned = node.proto.output[states:]
        axes, backward = (node.attribute(f"scan_output_{key}", [0] * len(scanned)) for key in ("axes", "directions"))
        for at, name in enumerate(scanned):
            rows = [trip[states + at].array() for trip in trips]
            if len({row.shape for row in rows}) > 1:
                return None
            results |= self.space.store({name: np.stack(rows[:: -1 if backward[at] else 1], axes[at])})
        return results

    def _following(self, visit: Visit, outputs: Values) -> Visit | None:
        results = [outputs.get(name) for name in visit.body.outputs]
        if visit.trip + 1 == self.trips or not all(results):
            return None
        if self.node.op == "Scan":
            later = self._scan_trip(visit.trip + 1, results[: self._states])
        else:
            goes_on = bool(results[0] and results[0].array().all())
            later = self._loop_trip(visit.trip + 1, goes_on, results[1 : len(self.node.proto.input) - 1])
        if not visit.taken:  # A first state of zeros may hide a fault, so a loop that does not run is forced on.
            return replace(later, taken=False)
        return later if later.taken else None

    def _loop_trip(self, trip: int, goes_on: bool, carried: list[Tensor | None]) -> Visit:
        (body,), most, condition = self.node.bodies, self.node.operand(0), self.node.operand(1)
        stops = {most: trip >= self._scalar(most, np.inf), condition: not (goes_on and self._scalar(condition, True))}
        causes = {name for name, stop in stops.items() if name and stop}
        counters = self.space.store({"trip": np.array(trip, np.int64), "on": np.array(True)})
        unreachable = bool(causes) and not trip and not causes.isdisjoint(Declared(body.outer).fixed)
        return Visit(body, self._feeds(body, [*counters.values(), *carried]), not causes, unreachable, trip)

    def _scan_trip(self, trip: int, states: list[Tensor | None]) -> Visit:
        (body,), names = self.node.bodies, self.node.proto.input[self._states :]
        scanned = [tensor for name in names if (tensor := self._get(name))]
        if len(body.formals) != len(self.node.proto.input) or len(scanned) < len(names):  # As before opset 9.
            return Visit(body, None, all(tensor.size for tensor in scanned))
        axes, backward = (self.node.attribute(f"scan_input_{key}", [0] * len(names)) for key in ("axes", "directions"))
        if trip >= scanned[0].shape[axes[0]]:
            return Visit(body, None, False, names[0] in Declared(body.outer).sized, trip)
        rows = {
            str(at): np.take(tensor.array(), -1 - trip if backward[at] else trip, axes[at])
            for at, tensor in enumerate(scanned)
        }
        return Visit(body, self._feeds(body, [*states, *self.space.store(rows).values()]), True, trip=trip)

    @property
    def _states(self) -> int:
        return len(self.node.proto.input) - int(self.node.attribute("num_scan_inputs", 0))

    def _feeds(self, body: Body, formals: list[Tensor | None]) -> Values | None:
        given = {name: self._get(outer) for name, outer in body.passed.items() if name not in body.weights}
        given |= dict(zip(body.formals, formals, strict=False))
        feeds = {name: tensor for name, tensor in given.items() if tensor}
        for value in body.inputs:  # Some exporters declare a loop's counter and condition as vectors of one.
            if value.name in body.formals[:2] and value.name in feeds and value.dims == (1,) and self.node.op == "Loop":
                feeds[value.name] = replace(feeds[value.name], shape=(1,))
        return feeds if feeds.keys() >= {*given, *body.formals} else None

    def _get(self, name: str) -> Tensor | None:
        if weight := self.node.bodies[0].outer.weights.get(name):
            return self.space.store({name: weight_array(weight, self.space.folder)})[name]
        return self.values.get(name)

    def _scalar(self, name: str, default: float) -> float:
        tensor = self._get(name)
        return float(tensor.array().item()) if tensor and tensor.size == 1 else default
