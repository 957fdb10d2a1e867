"""On x86 without VNNI, ONNX Runtime's product of uint8 and int8 saturates. Names that cause, or foresees it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from opblame.converters.backend import Array
from opblame.converters.integer_products import PRODUCTS
from opblame.verifier.blame.subject import STATIC, Mismatch
from opblame.verifier.execution.runner import has_all
from opblame.verifier.graph import ops
from opblame.verifier.graph.grids import Grid
from opblame.verifier.graph.structure import Node, Piece
from opblame.verifier.graph.weights import weight_array
from opblame.verifier.judging.references import References
from opblame.verifier.numerics import saturation
from opblame.verifier.results.findings import Finding
from opblame.verifier.rewrites.quantising import ExactProducts
from opblame.verifier.rewrites.rewrite import Rewrite
from opblame.verifier.schema.reasons import Caveat
from opblame.verifier.stages.runtime_subject import RuntimeSubject

HARMLESS_DB = 40
"""About what rounding to 8 bits costs anyway."""
CAUSE = "ONNX Runtime's product of uint8 and int8 saturates on an x86 CPU without VNNI"


Cures = Callable[[Finding, Rewrite], bool]


def explain(finding: Finding, cures: Cures) -> bool:
    """Whether that is the cause. All such findings then become one."""
    is_quantised = any(node.op in ops.QUANTISING for node in finding.nodes)
    if not (is_quantised and finding.caveat in (None, Caveat.DISPUTED) and cures(finding, rewrite := ExactProducts())):
        return False
    finding.message = f"{CAUSE}, such as this one. {finding.message}"
    finding.remedy, finding.topic = rewrite.remedy, Caveat.SATURATES
    finding.caveat = None  # OpenVINO may have backed the result, since it saturates alike.
    return True


def foreseen(subject: RuntimeSubject, known: Collection[Finding], cures: Cures) -> list[Finding]:
    """On the products that would saturate on this sample. It is an error if the worst does so here."""
    if any(finding.topic == Caveat.SATURATES and not finding.caveat for finding in known):
        return []
    products = [_Product(subject.references, node) for node in subject.graph.nodes if node in subject.graph.live]
    left = {each: db for each in products if (db := each.db()) is not None and db < HARMLESS_DB}
    if not left:
        return []
    worst = min(left, key=left.__getitem__)
    nodes, piece = tuple(each.node for each in left), worst.piece()
    if has_all(run := subject.together(piece, STATIC, subject.values), piece):
        difference = subject.compare(piece, run).difference
        shown = None if difference.agrees else subject.accuse(piece, Mismatch(run, difference), STATIC)
        if shown and explain(shown, cures):
            return [replace(shown, nodes=nodes)]
    message = (
        f"{CAUSE}. On these values, that alone would leave {worst.node.path} a signal to noise ratio of {left[worst]} "
        "dB. To deploy on such a CPU, set session.x64quantprecision=1, or quantise the weights to uint8 or to 7 bits"
    )
    return [Finding("execute", "values", nodes, message, caveat=Caveat.SATURATES, topic=Caveat.SATURATES)]


@dataclass(eq=False)
class _Product:
    references: References
    node: Node

    def db(self) -> float | None:
        """None where that kernel does not run it."""
        node, op = self.node, ops.in_floats(self.node.op)
        codes, zero, weights = self._stated() if node.op in PRODUCTS else self._fused()
        if codes is None or weights is None or codes.dtype != np.uint8 or weights.dtype != np.int8:
            return None
        if not (codes.size and weights.size):
            return None
        if op == "Conv":
            is_depthwise = node.attribute("group", 1) > 1 and weights.shape[1] == 1
            return None if is_depthwise else saturation.convolution_db(codes, zero, weights)
        if weights.ndim < 2:
            return None
        codes, weights = (
            codes.T if node.attribute("transA") else codes,
            weights.T if node.attribute("transB") else weights,
        )
        rows = codes[(0,) * (weights.ndim - 2)] if codes.ndim == weights.ndim else codes
        return saturation.product_db(rows.reshape(-1, codes.shape[-1]), zero, weights[(0,) * (weights.ndim - 2)])

    def piece(self) -> Piece:
        """From its codes to those of its result, where it has such."""
        graph, last = self.references.graph, self.node
        is_requantised = self.node.op not in PRODUCTS and self._is_requantised(last)
        while is_requantised and last.op != "QuantizeLinear":
            last = graph.consumers[last.outputs[0]][0]
        makers = (graph.producer[name] for name in self.node.inputs if name in graph.producer)
        inner = {node.outputs[0] for node in makers if node.op == "DequantizeLinear"}
        return graph.closure(last.outputs, self.references.values.keys() - inner - graph.tainted([self.node]))

    def _stated(self) -> tuple[Array | None, int, Array | None]:
        at = PRODUCTS[self.node.op]
        codes, weights = (self._array(self.node.operand(position)) for position in (0, at.weights))
        if at.zero is not None:
            return codes, self._zero(self.node, at.zero), weights
        if codes is None or not np.isfinite(codes).all() or not codes.any():
            return None, 0, None
        low, high = float(codes.min(initial=0)), float(codes.max(initial=0))
        grid = Grid((high - low) / 255, round(-255 * low / (high - low)), np.dtype(np.uint8))
        return grid.quantise(codes), grid.zero, weights

    def _fused(self) -> tuple[Array | None, int, Array | None]:
        """The optimiser makes such a product of one between dequantisers, and turns int8 activations into uint8."""
        graph = self.references.graph
        first, second = (graph.producer.get(self.node.operand(position)) for position in (0, 1))
        is_product = self.node.op in ("MatMul", "Gemm") or (self.node.op == "Conv" and self._is_requantised(self.node))
        if not (is_product and first and second and first.op == second.op == "DequantizeLinear"):
            return None, 0, None
        codes, zero = self._array(first.operand(0)), self._zero(first, 2)
        if codes is not None and codes.dtype == np.int8:
            codes, zero = codes.view(np.uint8) ^ np.uint8(128), zero + 128
        return codes, zero, self._array(second.operand(0)) if second.operand(0) in graph.constant else None

    def _is_requantised(self, node: Node) -> bool:
        """An activation may lie between, if the quantiser's range does its work."""
        readers = self.references.graph.consumers[node.outputs[0]]
        if len(readers) != 1:
            return False
        if readers[0].op in ("Relu", "Clip"):
            return self._is_requantised(readers[0])
        zero = self._array(readers[0].operand(2)) if readers[0].op == "QuantizeLinear" else None
        is_whole = zero is not None and zero.dtype.kind in "iu"
        return is_whole and zero is not None and (node is self.node or zero.max() == np.iinfo(zero.dtype).min)

    def _zero(self, node: Node, position: int) -> int:
        zero = self._array(node.operand(position))
        return int(zero.flat[0]) if zero is not None and zero.size and zero.dtype.kind in "iu" else 0

    def _array(self, name: str) -> Array | None:
        references = self.references
        if weight := references.graph.weights.get(name):
            return weight_array(weight, references.space.folder)
        return references.values[name].array() if name in references.values else None
