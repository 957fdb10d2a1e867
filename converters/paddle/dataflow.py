"""A Paddle program as nodes joined by named tensors, without the ops that only carry lists and operands."""

from collections.abc import Collection

from opblame.converters.paddle.program import FETCH, GLUE, INPUTS, LIST, PARAMETER, Op, Program
from opblame.converters.process.messages import Description, InputEntry, NodeEntry


class Dataflow:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.nodes: list[Op] = []
        self.names: dict[int, str] = {}
        """For each value, what its tensor is called. A tensor that is put in a list and taken out keeps its name."""
        self._items: dict[int, list[str]] = {}
        self._made: dict[Op, list[str]] = {}
        self._read: dict[Op, list[str]] = {}
        for op in program.ops:
            self._read[op] = [name for value in op.reads for name in self.parts(value).values()]
            self._add(op)
        self._name_outputs()
        self._listed = {name for names in self._made.values() for name in names} | program.inputs.keys()
        self.values = {name: value for value, name in reversed(self.names.items()) if name in self._listed}
        """Each tensor's first value. An item of a list that nothing takes out has none."""
        self.values |= program.outputs

    def reads(self, op: Op) -> list[str]:
        return [name for name in dict.fromkeys(self._read[op]) if name in self._listed]

    def results(self, op: Op) -> list[str]:
        return self._made[op]

    def parts(self, value: int) -> dict[str, str]:
        """The value's tensor, or each of a list by the suffix of its place."""
        if value in self._items:
            return {f"_{at}": name for at, name in enumerate(self._items[value])}
        return {"": self.names[value]}

    def traceable(self, names: Collection[str]) -> dict[str, int]:
        return {n: self.values[n] for n in names if n in self.values and self.program.dtype(self.values[n])}

    def excerpt(self, nodes: Collection[Op], without: Collection[Op] = ()) -> Program:
        """A program that gives what the rest of this one needs of the nodes. It holds no op that is `without`."""
        inside = set(nodes)
        made = [name for op in self.nodes if op in inside for name in self.results(op)]
        read_inside = {name for op in inside for name in self.reads(op)}
        needed = {name for op in self.nodes if op not in inside for name in self.reads(op)}
        ends = [name for name in made if name in needed or name in self.program.outputs or name not in read_inside]
        outputs = [*(name for name in self.program.outputs if name in ends), *ends]
        holes = {name for op in without for name in self.results(op)}
        given = {value for value, name in self.names.items() if name in holes}
        ops = [op for op in inside if op.kind != FETCH]
        return self.program.excerpt(ops, self.traceable(outputs), self.names, given)

    def describe(self) -> Description:
        program = self.program
        inputs: list[InputEntry] = [
            {
                "name": name,
                "dtype": program.dtype(value),
                "dims": [size if size >= 0 else {"symbol": f"?{at}"} for at, size in enumerate(program.dims(value))],
            }
            for name, value in program.inputs.items()
        ]
        nested = ", ".join(op.name for op in self.nodes if "regions" in op.raw)
        return {
            "inputs": inputs,
            "nodes": [self._node(op) for op in self.nodes],
            "outputs": list(program.outputs),
            "random": [op.name for op in self.nodes if op.is_random],
            "notes": [f"Each checked as one op, on the paths that the inputs take: {nested}."] if nested else [],
        }

    def _node(self, op: Op) -> NodeEntry:
        return {
            "name": op.name,
            "op": op.kind,
            "inputs": self.reads(op),
            "outputs": self.results(op),
            "module": str(op.attribute("struct_name") or "").strip("/").replace("/", "."),
            "condition": self.names[op.reads[0]] if op.kind == "pd_op.if" else "",
        }

    def _add(self, op: Op) -> None:
        if op.kind == "builtin.combine":
            self._items[op.results[0]] = [self.names[value] for value in op.reads]
        elif op.kind in GLUE:
            items = self._items[op.reads[0]]
            self.names |= zip(op.results, items[op.attribute("index") or 0 :], strict=False)
        elif op.kind in INPUTS:
            self.names[op.results[0]] = op.attribute("name")
        elif op.kind != FETCH:
            made = []
            for at, value in enumerate(op.results):
                self.names[value] = name = f"{op.name}.{at}"
                if (kind := self.program.types[value])["#"] == LIST:
                    self._items[value] = [f"{name}_{item}" for item in range(len(kind["D"]))]
                # An op's other results are often scratch space, which holds nothing.
                if value in self.program.used or not (at or self.program.used.intersection(op.results)):
                    made += self._items.get(value, [name])
            for value in op.filled:
                self.names[value] = f"{self.names[value].partition('@')[0]}@{op.name}"
                made.append(self.names[value])
            if op.kind != PARAMETER and not op.is_operand and made:
                self.nodes.append(op)
                self._made[op] = made

    def _name_outputs(self) -> None:
        """An output takes the name of its fetch. That is a node only where the tensor must keep another name."""
        made = {name for names in self._made.values() for name in names}
        renamed: dict[str, str] = {}
        for op in self.program.ops:
            if op.kind == FETCH:
                name = self.names[op.reads[0]]
                if name in made and name not in renamed:
                    renamed[name] = op.attribute("name")
                elif name != op.attribute("name"):
                    self.nodes.append(op)
                    self._made[op] = [op.attribute("name")]
        self.names = {value: renamed.get(name, name) for value, name in self.names.items()}
        for names in (*self._made.values(), *self._items.values(), *self._read.values()):
            names[:] = [renamed.get(name, name) for name in names]
