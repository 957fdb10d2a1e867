"""Lays out a finding's nodes and their neighbours, in rows, with values flowing down. Lengths are pixels."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from opblame.verifier.schema.fix import GraphNode
from opblame.verifier.schema.report import OpResult

WIDTH, HEIGHT, ACROSS, DOWN, MARGIN = 124, 36, 134, 54, 4
MOST_BLAMED, MOST_PER_STEP, MOST_CHANGED = 10, 3, 16


@dataclass(frozen=True)
class Box:
    x: float
    y: float
    row: OpResult
    blamed: bool


@dataclass(frozen=True)
class Drawing:
    width: int
    height: int
    boxes: list[Box]
    edges: list[str]
    """SVG paths."""
    left_out: int
    """Blamed nodes, and those next to them, that there was no room for."""


class Graph:
    """One target's rows, which are in an order in which they can run."""

    def __init__(self, rows: Sequence[OpResult]) -> None:
        self._rows = {row.path: row for row in rows}
        self._order = {name: position for position, name in enumerate(self._rows)}
        self._feeders = {row.path: [name for name in row.inputs if name in self._rows] for row in rows}
        self._users: dict[str, list[str]] = {name: [] for name in self._rows}
        for name, feeders in self._feeders.items():
            for feeder in feeders:
                self._users[feeder].append(name)

    def around(self, nodes: Sequence[str], most: int = MOST_BLAMED) -> Drawing | None:
        known = [name for name in dict.fromkeys(nodes) if name in self._rows]
        if not (blamed := known[:most]):
            return None
        shown = dict.fromkeys(blamed)
        for links in (self._feeders, self._users):
            front = blamed
            for _ in range(2 if len(blamed) == 1 else 1):
                front = [name for name in _step(links, front) if name not in shown][:MOST_PER_STEP]
                shown |= dict.fromkeys(front)

        levels = self._levels(sorted(shown, key=self._order.__getitem__))
        pairs = [(feeder, name) for name in shown for feeder in self._feeders[name] if feeder in shown]
        width = max(map(len, levels)) * ACROSS + ACROSS // 2
        boxes = {
            name: Box(
                (width - WIDTH) / 2 + (place - (len(level) - 1) / 2) * ACROSS,
                MARGIN + depth * DOWN,
                self._rows[name],
                name in known,
            )
            for depth, level in enumerate(levels)
            for place, name in enumerate(level)
        }
        near = {*known, *_step(self._feeders, known), *_step(self._users, known)}
        edges = [_edge(boxes[feeder], boxes[name], width) for feeder, name in pairs]
        height = (len(levels) - 1) * DOWN + HEIGHT + 2 * MARGIN
        return Drawing(width, height, list(boxes.values()), edges, len(near - shown.keys()))

    def _levels(self, names: list[str]) -> list[list[str]]:
        """Each node goes below its feeders, and then as near to its users as it can."""
        depth: dict[str, int] = {}
        for name in names:
            depth[name] = 1 + max((depth[each] for each in self._feeders[name] if each in depth), default=-1)
        for name in reversed(names):
            depth[name] = min((depth[each] - 1 for each in self._users[name] if each in depth), default=depth[name])
        levels = defaultdict(list)
        for name in names:
            levels[depth[name]].append(name)
        return [levels[level] for level in sorted(levels)]


def of_change(nodes: Sequence[GraphNode], count: int = 0) -> Drawing | None:
    """The nodes that a repair took out or put in. `count` is how many there are, where these are only the first."""
    givers = {tensor: f"{at}" for at, node in enumerate(nodes) for tensor in node.outputs}
    rows = [
        OpResult(
            target="",
            node=node.name,
            path=f"{at}",
            op=node.op,
            status="agrees",
            inputs=list(dict.fromkeys(givers[tensor] for tensor in node.inputs if tensor in givers)),
        )
        for at, node in enumerate(nodes[:MOST_CHANGED])
    ]
    drawing = Graph(rows).around([row.path for row in rows], MOST_CHANGED)
    for row in rows:
        row.path = row.node
    return drawing and replace(drawing, left_out=max(count, len(nodes)) - len(rows))


def _step(links: Mapping[str, list[str]], names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(each for name in names for each in links[name]))


def _edge(start: Box, end: Box, width: int) -> str:
    if end.y - start.y > DOWN:  # Round the side, to clear the rows between.
        side, bend = (WIDTH, width) if start.x + WIDTH / 2 >= width / 2 else (0, 0)
        top, bottom = start.y + HEIGHT / 2, end.y + HEIGHT / 2
        return f"M{start.x + side},{top} C{bend},{top} {bend},{bottom} {end.x + side},{bottom}"
    left, right = start.x + WIDTH / 2, end.x + WIDTH / 2
    return f"M{left},{start.y + HEIGHT} L{right + (left - right) / 4},{end.y}"
