"""Changes that cure a fault. Each is tried before it is offered."""

import time
from collections.abc import Sequence

from opblame.converters.process.runtime import Run
from opblame.converters.process.tensors import Values
from opblame.verifier.blame.search import shrink
from opblame.verifier.execution.runner import Runner, has_all
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.graph import floats
from opblame.verifier.graph.structure import Graph, Node, in_order
from opblame.verifier.judging.comparator import Scales
from opblame.verifier.numerics.compare import relative_noise
from opblame.verifier.results.findings import Evidence
from opblame.verifier.rewrites.lowering import lower
from opblame.verifier.schema.options import Precision

# ONNX Runtime has no call that lists its passes. It ignores the names that it does not know.
ORT_PASSES = """
    AttentionFusion Avx2WeightS8ToU8Transformer BiasDropoutFusion BiasGeluFusion BiasSkipLayerNormFusion
    BiasSoftmaxFusion CastChainElimination CastElimination ClipQuantRewrite CommonSubexpressionElimination
    ConstantFolding ConstantSharing ConvActivationFusion ConvAddActivationFusion ConvAddFusion ConvBNFusion
    ConvMulFusion DQMatMulNBitsFusion DivMulFusion DoubleQDQPairsRemover DynamicQuantizeMatMulFusion EliminateDropout
    EliminateIdentity EliminateSlice EmbedLayerNormFusion ExpandElimination FastGeluFusion FuseReluClip
    GatherSliceToSplitFusion GatherToSliceFusion GeluFusion GeluFusionL1 GeluFusionL2 GemmActivationFusion GemmSumFusion
    GemmTransposeFusion GroupQueryAttentionFusion LabelEncoderFusion LayerNormFusion LayerNormFusionL1 LayerNormFusionL2
    MatMulActivationFusion MatMulAddFusion MatMulIntegerToFloatFusion MatMulNBitsFusion MatMulScaleFusion
    MatMul_BatchNormalization_Fusion MatmulTransposeFusion NchwcTransformer NhwcTransformer NoopElimination
    NotWhereFusion Pad_Fusion PreShapeNodeElimination QDQFinalCleanupTransformer QDQPropagationTransformer
    QDQS8ToU8Transformer QDQSelectorActionTransformer QuickGeluFusion ReluQuantRewrite ReshapeFusion
    SimplifiedLayerNormFusion SkipLayerNormFusion SliceConcatToSpaceToDepthFusion SwiGluFusion TransposeOptimizer
    TransposeOptimizer_CPUExecutionProvider UnsqueezeElimination
""".split()  # noqa: SIM905
CURED_NOISE = {"fp16": 0.02, "bf16": 0.1}
GROWTH_STEPS = 4
SHRINK_SECONDS = 30


def for_onnxruntime(evidence: Evidence, scales: Scales) -> str:
    def cures(**settings: object) -> bool:
        outcome = evidence.runner.using(**settings).run_piece(evidence.piece, scales.feeds)
        if not has_all(outcome, evidence.piece):
            return False
        return scales.weigh(evidence.piece, scales.feeds, outcome.outputs).agrees

    if cures(disabled=ORT_PASSES):
        passes = shrink(ORT_PASSES, lambda names: cures(disabled=list(names)))
        return f"onnxruntime.InferenceSession(..., disabled_optimizers={passes})"
    level = next((level for level in ("ENABLE_EXTENDED", "ENABLE_BASIC", "DISABLE_ALL") if cures(level=level)), "")
    return level and f"options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_{level}"


def nodes_to_keep(
    space: Workspace, graph: Graph, precision: Precision, values: Values, blamed: Sequence[Node]
) -> tuple[Node, ...]:
    """A small set of nodes that, left in float32, make the outputs right again. Empty if none was found."""
    feeds = {value.name: values[value.name] for value in graph.inputs}
    outputs = [name for name in graph.outputs if name in graph.producer and name in values]

    def cures(nodes: Sequence[Node]) -> bool:
        lowered = lower(space, graph, precision, {node.name for node in nodes})[0].derived
        outcome = Runner(space, space.runtime("onnxruntime-plain"), lowered, wide=True).run_untouched(feeds)
        return isinstance(outcome, Run) and all(
            name in outcome.outputs
            and outcome.outputs[name].shape == values[name].shape
            and relative_noise(values[name], outcome.outputs[name]) <= CURED_NOISE[precision]
            for name in outputs
        )

    # What follows a tensor that is too large must also stay, until the values are back in range.
    too_large = {name for name, tensor in values.items() if floats.exceeds(tensor.array(), floats.HALVES[precision])}
    kept = {*blamed, *(node for node in graph.nodes if not too_large.isdisjoint((*node.inputs, *node.outputs)))}
    for _ in range(GROWTH_STEPS):
        if cures(in_order(kept)):
            deadline = time.monotonic() + SHRINK_SECONDS
            return in_order(shrink(in_order(kept), lambda nodes: time.monotonic() < deadline and cures(nodes)))  # noqa: B023
        after = {other for node in kept for name in node.outputs for other in graph.consumers[name]}
        kept |= after | {graph.producer[name] for node in kept for name in node.inputs if name in graph.producer}
    return ()
