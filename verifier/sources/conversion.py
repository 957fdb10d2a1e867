"""How one graph was made from another: by export, by the user's converter, or by lowering its precision."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from opblame.converters.sharing import Shared
from opblame.verifier.execution.deployment import Deployment
from opblame.verifier.graph import floats, ops
from opblame.verifier.graph.structure import Axis, Graph, Input, Node, with_inner
from opblame.verifier.numerics.arrangements import Arrangement, Batches, Shape, rebatching
from opblame.verifier.numerics.fidelity import Typical
from opblame.verifier.schema.errors import InputError
from opblame.verifier.schema.report import Stage
from opblame.verifier.sources import interface


@dataclass(eq=False)
class Conversion(Shared):
    stage: Stage
    source: Graph
    derived: Graph
    inputs: dict[str, str]
    """Each input of the derived graph, to the source's tensor that feeds it."""
    outputs: dict[str, str]
    """Likewise for outputs."""
    hints: dict[str, str] = field(default_factory=dict)
    """Likewise for inner tensors, as far as provenance or names tell."""
    origins: dict[Node, tuple[Node, ...]] = field(default_factory=dict)
    """The source nodes of a derived node, as far as the converter recorded them."""
    tf32: bool = False
    merged: set[Node] = field(default_factory=set)
    """The nodes of a program of which the exporter leaves no ONNX node of their own."""
    branching: set[Node] = field(default_factory=set)
    """Those whose choice of a branch is not known to be fixed by the declared shapes."""
    named_inputs: dict[str, str] = field(default_factory=dict)
    named_outputs: dict[str, str] = field(default_factory=dict)
    """How names and positions pair those of a user's file. Shapes and values may say otherwise."""
    orders: dict[str, Shape] = field(default_factory=dict)
    """For the derived inputs and outputs in another layout, the order in which they have the source's axes."""
    typical: dict[str, Typical] = field(default_factory=dict)
    """For each of the source's outputs, where a data set was run."""
    batches: Batches | None = None
    """Where the two graphs have other fixed batch sizes."""
    own_export: "Conversion | None" = None
    """Of a program that the user has converted. It holds the program's weights."""
    tables_compared: bool = False
    """Its lookup tables have been held against the source's, which one sample of a run does."""

    @classmethod
    def of_lowering(cls, lowered: Deployment, tf32: bool) -> "Conversion":
        """Tensors keep their names there."""
        assert lowered.source
        source, derived = lowered.source.graph, lowered.graph
        inputs, outputs = {value.name: value.name for value in source.inputs}, {name: name for name in source.outputs}
        hints = {name: name for name in derived.producer if name in source.producer}
        return cls("precision", source, derived, inputs, outputs, hints, dict(lowered.origins), tf32)

    def arrangement(self, name: str, shape: Shape, own: Shape | None = None) -> Arrangement | None:
        """What makes a derived input or output of the source's, which has this `shape`. `own` is an output's."""
        order, batch = self.orders.get(name), self.batch_of(name)
        if order and len(order) != len(shape):
            return None
        if self.batches and name not in self.inputs and own:
            if not order:
                return rebatching(shape, own, self.batches)
            batch = own[0] if (shape[0], own[0]) == self.batches else None
        return Arrangement.of_axes(shape, order, batch) if order or batch else None

    def batch_of(self, name: str) -> int | None:
        """The batch size of a derived input, if that is not the source's."""
        return self.batches[1] if self.batches and name in self._rebatched else None

    @cached_property
    def _rebatched(self) -> set[str]:
        ours = {value.name: value.dims for value in self.source.inputs}
        return {
            value.name
            for value in self.derived.inputs
            if value.dims and (own := ours.get(self.inputs[value.name])) and (own[0], value.dims[0]) == self.batches
        }

    @cached_property
    def rounded(self) -> bool:
        """The derived graph computes in a coarser float type than its source."""
        return self.tf32 or (self.stage != "export" and _count_halves(self.derived) > _count_halves(self.source))

    @property
    def closeness(self) -> float:
        """The relative noise up to which a derived tensor is taken for one of the source."""
        return 1e-2 if self.rounded or self.quantised else 1e-4

    @cached_property
    def quantised(self) -> bool:
        return any(node.op in ops.QUANTISING for node in with_inner(self.derived.nodes)) and not any(
            node.op in ops.QUANTISING or "quantize" in node.op for node in with_inner(self.source.nodes)
        )


def has_halves(graph: Graph) -> bool:
    return _count_halves(graph) > 0


def _count_halves(graph: Graph) -> int:
    return sum(map(floats.is_half, graph.dtypes))


def pair_converted(source: Graph, converted: Graph, name: str, labels: Mapping[str, str]) -> Conversion:
    """Inputs and outputs are paired by name, or where they were renamed, by position.

    `labels` are further names of the source's outputs.
    """
    inputs = _pair([value.name for value in converted.inputs], [value.name for value in source.inputs])
    if inputs is None:
        takes = ["; ".join(value.describe() for value in graph.inputs) for graph in (converted, source)]
        raise InputError(f"{name} takes other inputs than the model: {takes[0]}. The model takes {takes[1]}.")
    keyed = {output: label for output, label in labels.items() if label in converted.outputs}
    is_keyed = len(keyed) in (len(source.outputs), len(converted.outputs))
    outputs = keyed if is_keyed else _pair(source.outputs, converted.outputs)
    if outputs is None:
        outputs = {output: output for output in source.outputs if output in converted.outputs}
    if not outputs:
        gives = [", ".join(graph.outputs) for graph in (converted, source)]
        raise InputError(f"{name} gives other outputs than the model: {gives[0]}. The model gives {gives[1]}.")
    outputs = {new: old for old, new in outputs.items()}
    named_inputs, inputs = inputs, interface.pair_inputs(source.inputs, converted.inputs, inputs)
    ours = {value.name: value for value in source.inputs}
    pairs = [(ours[inputs[value.name]], value) for value in converted.inputs]
    conversion = Conversion("convert", source, converted, inputs, outputs, name_hints(source, converted))
    conversion.named_inputs, conversion.named_outputs = named_inputs, dict(outputs)
    conversion.orders = {
        theirs.name: order for own, theirs in pairs if (order := interface.declared_order(own, theirs))
    }
    conversion.batches = interface.declared_batches(pairs)
    return conversion


def name_hints(source: Graph, derived: Graph) -> dict[str, str]:
    """Tensors of one name, or else made by nodes of one name and op."""
    by_name = {node.name: node for node in source.nodes if node.proto.name}
    twins = ((node, twin) for node in derived.nodes if (twin := by_name.get(node.name)) and twin.op == node.op)
    hints = {new: old for node, twin in twins for new, old in zip(node.outputs, twin.outputs, strict=False)}
    # ONNX Runtime's quantiser names the codes of a tensor after it.
    codes = {f"{name}_quantized": name for name in source.producer}
    hints |= {
        new: old
        for new, old in codes.items()
        if new in derived.producer and derived.producer[new].op != "QuantizeLinear"
    }
    return hints | {name: name for name in derived.producer if name in source.producer}


def _pair(names: Sequence[str], others: Sequence[str]) -> dict[str, str] | None:
    if set(names) <= set(others):
        return {name: name for name in names}
    renamed, spare = [name for name in names if name not in others], [name for name in others if name not in names]
    if len(renamed) != len(spare):
        return None
    return {name: name for name in names} | dict(zip(renamed, spare, strict=True))


def narrowed_inputs(conversion: Conversion) -> list[Input]:
    """The source's inputs, with the sizes that the derived graph has fixed."""
    fixed: dict[str, int] = {}
    theirs = {conversion.inputs[value.name]: value for value in conversion.derived.inputs}
    for value in conversion.source.inputs:
        other = theirs[value.name].dims if value.name in theirs else None
        if other and (order := conversion.orders.get(theirs[value.name].name)):
            other = tuple(other[order.index(axis)] for axis in range(len(order)))
        for own, size in zip(value.dims or (), other or (), strict=False):
            if isinstance(own, Axis) and isinstance(size, int) and (own.scale, own.shift) == (1, 0):
                fixed[own.symbol] = size

    def narrow(dim: int | Axis) -> int | Axis:
        return dim.size(fixed[dim.symbol]) if isinstance(dim, Axis) and dim.symbol in fixed else dim

    return [replace(value, dims=value.dims and tuple(map(narrow, value.dims))) for value in conversion.source.inputs]


def derived_inputs(conversion: Conversion) -> list[Input]:
    """The source's inputs, with the axes that the derived graph declares for them."""
    dims = {}
    for value in conversion.derived.inputs:
        order = conversion.orders.get(value.name)
        turned = tuple(value.dims[order.index(at)] for at in range(len(order))) if value.dims and order else value.dims
        if turned and conversion.batches and conversion.batch_of(value.name):
            turned = (conversion.batches[0], *turned[1:])
        dims[conversion.inputs[value.name]] = turned
    return [
        replace(value, dims=theirs) if len(theirs := dims.get(value.name) or ()) == len(value.dims or ()) > 0 else value
        for value in conversion.source.inputs
    ]
