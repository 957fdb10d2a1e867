"""A TorchScript graph as nodes joined by named tensors.

Sizes, lists and attributes are left out: what reads one counts as reading the tensors that it was made from. A branch
that only sizes and settings decide is replaced by the side that the user's inputs take.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

Node = Any
Value = Any

CALLS = ("prim::CallMethod", "prim::CallFunction", "prim::ConstantChunk", "prim::fork", "prim::PythonOp")
PICKS = ("prim::ListUnpack", "prim::TupleUnpack", "prim::TupleIndex", "aten::__getitem__")
READS_VALUES = {
    *("aten::Bool", "aten::Int", "aten::Float", "aten::item", "aten::equal", "aten::allclose", "aten::is_nonzero"),
    *("aten::IntImplicit", "aten::FloatImplicit", "aten::ScalarImplicit", "prim::tolist"),
}


@dataclass(eq=False)
class Step:
    node: Node
    name: str
    reads: list[str]
    outputs: list[str] = field(default_factory=list)
    condition: str = ""


@dataclass(frozen=True)
class Tap:
    """Where a tensor can be read while the graph runs."""

    after: Node
    value: Value
    name: str


class Dataflow:
    def __init__(self, graph: Any, inputs: Mapping[Value, object], taken: Mapping[Node, bool]) -> None:
        """`inputs` gives an argument's name, or for a tuple its items' names. `taken` has the unanimous branches."""
        self.steps: list[Step] = []
        self.taps: list[Tap] = []
        self.fixed: dict[Node, bool] = {}
        """The branches that were replaced by one side."""
        self.same: dict[Value, Value] = {}
        self.names: dict[Value, str] = {}
        self.names_at: dict[Step, dict[Value, str]] = {}
        """What each step's operands were called when it read them."""
        self._taken = taken
        self._items: dict[Value, list[Value]] = {}
        self._made_from: dict[Value, list[str]] = {}
        self._root: dict[Value, Value] = {}
        self._views: dict[Value, list[Value]] = {}
        self._attributes: dict[tuple[Value, str], Value] = {}
        self._lists: dict[Value, Step] = {}
        self._from_data: set[Value] = set()
        self._counts = Counter[str]()
        for value, names in inputs.items():
            self._add_input(value, names)
        self._counts.update(list(self.names.values()))
        self._walk(graph)
        self.result = next(iter(graph.outputs()))

    def resolve(self, value: Value) -> Value:
        while value in self.same:
            value = self.same[value]
        return value

    def leaves(self, value: Value) -> list[Value]:
        """The items of a container that the graph spells out."""
        value = self.resolve(value)
        return [leaf for item in self._items[value] for leaf in self.leaves(item)] if value in self._items else [value]

    def reads(self, value: Value) -> list[str]:
        value = self.resolve(value)
        if value in self.names:
            return [self.names[value]]
        items = [name for item in self._items.get(value, ()) for name in self.reads(item)]
        return list(dict.fromkeys([*items, *self._made_from.get(value, ())]))

    def viewing(self, step: Step) -> list[Step]:
        """The steps that made the views through which this one overwrites other tensors."""
        values = [tap.value for tap in self.taps if tap.after is step.node and "@" in tap.name]
        values += [value for inner in nested(step.node) for value in _written(inner)] if values else []
        by_node, found = {each.node: each for each in self.steps}, []
        for value in map(self.resolve, values):
            if self._root_of(value) is not value:
                node = value.node()
                found.append(maker := by_node.get(node) or self._lists[self.resolve(node.inputsAt(0))])
                values.append(_viewed(maker.node))
        return found

    def fresh_name(self, stem: str) -> str:
        self._counts[stem] += 1
        name = stem if self._counts[stem] == 1 else f"{stem}_{self._counts[stem] - 1}"
        return name if name == stem or name not in self._counts else self.fresh_name(stem)

    def _add_input(self, value: Value, names: Any) -> None:
        if isinstance(names, str):
            self.names[value] = names
            self._from_data |= set() if holds_tensors(value) else {value}
        else:
            self._items[value] = [object() for _ in names]
            for item, name in zip(self._items[value], names, strict=True):
                self.names[item] = name

    def _walk(self, block: Any) -> None:
        for node in block.nodes():
            if node in self._taken and self.resolve(node.input()) not in self._from_data:
                self.fixed[node] = self._taken[node]
                side = list(node.blocks())[0 if self._taken[node] else 1]
                self._walk(side)
                self.same |= zip(node.outputs(), side.outputs(), strict=True)
            elif any(map(_computes, nested(node))):
                self._add_step(node)
            else:
                self._add_glue(node)

    def _add_step(self, node: Node) -> None:
        operands = list(captured(node))
        reads = list(dict.fromkeys(name for value in operands for name in self.reads(value)))
        step = Step(node, self.fresh_name(node.kind().partition("::")[2].strip("_").lower()), reads)
        self.steps.append(step)
        self.names_at[step] = self._behind(operands)
        if node.kind() == "prim::If":
            step.condition = f"{step.name}.condition"
            self.taps.append(Tap(node, node.input(), step.condition))
        for value in node.outputs():
            if is_tensor(value):
                self._name(step, node, value)
                self._root[value] = self._root_of(_viewed(node) or value)
                self._views.setdefault(self._root[value], []).append(value)
            else:
                self._stand_for(step, value)
        for inner in nested(node):
            for value in _written(inner):
                if value in operands:
                    self._overwrite(step, self.resolve(value))

    def _stand_for(self, step: Step, value: Value) -> None:
        """A list or a number is not traced, but must link the step to its readers."""
        self._lists[value] = step
        self._from_data.add(value)
        if not (value.uses() and all(use.user.kind() in PICKS for use in value.uses())):
            step.outputs.append(f"{step.name}.{len(step.outputs)}")
            self._made_from[value] = [step.outputs[-1]]

    def _name(self, step: Step, after: Node, value: Value, name: str = "") -> None:
        self.names[value] = name or (f"{step.name}.{len(step.outputs)}" if step.outputs else step.name)
        step.outputs.append(self.names[value])
        self.taps.append(Tap(after, value, self.names[value]))

    def _overwrite(self, step: Step, target: Value) -> None:
        """Each view of the target that is read later is a new tensor from here on."""
        if not is_tensor(target):
            self._items.pop(target, None)
            self._stand_for(step, target)
            return
        root, node = self._root_of(target), step.node
        for value in dict.fromkeys([root, *self._views.get(root, ())]):
            holder = self._holder_after(value, node)
            if holder is None or value.node() is node:
                continue
            if value is target and step.outputs and not list(node.blocks()):
                self.names[value] = step.outputs[0]
            else:
                self._name(step, node, holder, f"{self.names.get(value, 'attribute').partition('@')[0]}@{step.name}")
                self.names[value] = step.outputs[-1]

    def _holder_after(self, value: Value, node: Node) -> Value | None:
        """If the value may be read after the node: it, or one that stands for it, whichever exists at the node."""
        twins = [one for one in (value, *self.same) if self.resolve(one) is value and hasattr(one, "uses")]
        is_kept = value in self._attributes.values()
        if not (is_kept or any(use.user.isAfter(node) for one in twins for use in one.uses())):
            return None
        blocks = [node.owningBlock()]
        while (owner := blocks[-1].owningNode()) is not None:
            blocks.append(owner.owningBlock())
        return next((one for one in twins if one.node().owningBlock() in blocks and one.node().isBefore(node)), None)

    def _add_glue(self, node: Node) -> None:
        kind, operands, results = node.kind(), [self.resolve(v) for v in captured(node)], list(node.outputs())
        if kind in ("prim::TupleConstruct", "prim::ListConstruct", "prim::DictConstruct"):
            self._items[results[0]] = operands[1::2] if kind == "prim::DictConstruct" else operands
        elif kind == "prim::GetAttr":
            if (first := self._attributes.setdefault((operands[0], node.s("name")), results[0])) is not results[0]:
                self.same[results[0]] = first
        elif kind == "prim::SetAttr":
            self._attributes[operands[0], node.s("name")] = operands[1]
        elif kind in ("prim::unchecked_cast", "prim::data"):
            self.same[results[0]] = operands[0]
        elif kind in PICKS[:2] and len(self._items.get(operands[0], ())) == len(results):
            self.same |= zip(results, self._items[operands[0]], strict=True)
        elif kind == "prim::TupleIndex" and operands[0] in self._items and operands[1].toIValue() is not None:
            self.same[results[0]] = self._items[operands[0]][operands[1].toIValue()]
        elif kind in PICKS and operands[0] in self._lists:
            step = self._lists[operands[0]]
            for value in results:
                if is_tensor(value):
                    self._name(step, node, value)
                    self._root[value] = self._root_of(_viewed(step.node) or value)
                    self._views.setdefault(self._root[value], []).append(value)
                else:
                    self._stand_for(step, value)
        else:
            reads = list(dict.fromkeys(name for value in operands for name in self.reads(value)))
            written = [self.resolve(value) for inner in nested(node) for value in _written(inner)]
            for value in [*results, *written]:
                self._made_from[value] = reads
                self._items.pop(value, None)
        if any(map(_reads_values, nested(node))) or self._from_data.intersection(operands):
            self._from_data.update(value for value in results if not is_tensor(value))

    def _root_of(self, value: Value) -> Value:
        value = self.resolve(value)
        return self._root.get(value, value)

    def _behind(self, operands: list[Value]) -> dict[Value, str]:
        """The named tensors among the operands, and behind the lists and sizes among them."""
        found: dict[Value, str] = {}
        seen: set[Value] = set()
        while operands := [value for value in map(self.resolve, operands) if value not in seen]:
            seen.update(operands)
            found |= {value: self.names[value] for value in operands if value in self.names}
            operands = [each for value in operands if value not in self.names for each in captured(value.node())]
        return found


def nested(node: Node) -> Iterator[Node]:
    yield node
    for block in node.blocks():
        for inner in block.nodes():
            yield from nested(inner)


def captured(node: Node) -> Iterator[Value]:
    """What the node reads, with what its blocks take from outside."""
    blocks = [block for inner in nested(node) for block in inner.blocks()]
    own = {value for inner in nested(node) for value in inner.outputs()}
    own.update(value for block in blocks for value in block.inputs())
    read = [value for inner in nested(node) for value in inner.inputs()]
    read += [value for block in blocks for value in block.outputs()]
    return (value for value in read if value not in own)


def state_writers(graph: Any) -> list[tuple[str, Node]]:
    """Each attribute of the module that a run may change, with a node that computes its next value."""
    writers = []
    for node in (inner for outer in graph.nodes() for inner in nested(outer)):
        if node.kind() == "prim::SetAttr":
            writers.append((node.s("name"), node.inputsAt(1).node()))
        for value in _written(node):
            while (viewed := _viewed(value.node())) is not None:
                value = viewed
            if value.node().kind() == "prim::GetAttr":
                writers.append((value.node().s("name"), node))
    return writers


def is_tensor(value: Value) -> bool:
    return not hasattr(value, "type") or value.type().kind() == "TensorType"


def holds_tensors(value: Value) -> bool:
    return "Tensor" in value.type().annotation_str and value.type().kind() != "ClassType"


def _computes(node: Node) -> bool:
    kind = node.kind()
    if kind.startswith("prim::") or kind in PICKS:
        return kind in CALLS
    on_list = node.inputsSize() and node.inputsAt(0).type().kind() in ("ListType", "DictType")
    return any(map(holds_tensors, node.outputs())) and not (on_list and _written(node))


def _reads_values(node: Node) -> bool:
    return node.kind() in READS_VALUES and is_tensor(node.inputsAt(0))


def _schema(node: Node) -> Any:
    text = node.schema()
    return None if text == "(no schema)" or node.kind().startswith("prim::") else torch._C.parse_schema(text)


def _written(node: Node) -> list[Value]:
    arguments = schema.arguments if (schema := _schema(node)) else []
    pairs = zip(arguments, node.inputs(), strict=False)
    return [value for argument, value in pairs if argument.alias_info and argument.alias_info.is_write]


def _viewed(node: Node) -> Value | None:
    schema = _schema(node)
    is_view = schema and schema.arguments and schema.arguments[0].alias_info and is_tensor(node.inputsAt(0))
    return node.inputsAt(0) if is_view else None
