"""Makes one piece of several units."""

from collections.abc import Sequence

from opblame.verifier.graph.structure import Graph, Piece, in_order


class Joiner:
    """Joins units into one piece, with only its boundary exposed, so that the runtime may fuse inside it."""

    def __init__(self, graph: Graph, units: Sequence[Piece]) -> None:
        self.graph = graph
        self.readers: dict[str, list[Piece]] = {}
        self.maker = {name: unit for unit in units for name in unit.outputs}
        for unit in units:
            for name in unit.inputs:
                self.readers.setdefault(name, []).append(unit)

    def join(self, units: Sequence[Piece]) -> Piece:
        inside, ends = set(units), set(self.graph.outputs)
        outputs = [
            name
            for unit in units
            for name in unit.outputs
            if name in ends or name not in self.readers or not inside.issuperset(self.readers[name])
        ]
        return Piece(in_order(node for unit in units for node in unit.nodes), tuple(outputs))

    def before(self, unit: Piece) -> list[Piece]:
        return [self.maker[name] for name in unit.inputs if name in self.maker]

    def after(self, unit: Piece) -> list[Piece]:
        return [reader for name in unit.outputs for reader in self.readers.get(name, [])]
