"""Turns off ONNX Runtime's optimiser, or part of it."""

from dataclasses import dataclass, replace

from opblame.verifier.execution.deployment import Deployment, Level
from opblame.verifier.execution.workspace import Workspace
from opblame.verifier.schema.reasons import Remedy

# ONNX Runtime has no call that lists its passes. It ignores the names that it does not know.
PASSES = """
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


@dataclass(frozen=True)
class DisablePasses:
    names: tuple[str, ...]

    @property
    def remedy(self) -> Remedy:
        return Remedy(action="disable_optimizers", values=self.names)

    def apply(self, space: Workspace, deployment: Deployment) -> Deployment:
        return Deployment(deployment.graph, replace(deployment.settings, disabled=self.names), deployment)


@dataclass(frozen=True)
class OptimiseLess:
    level: Level

    @property
    def remedy(self) -> Remedy:
        return Remedy(action="optimization_level", values=(self.level,))

    def apply(self, space: Workspace, deployment: Deployment) -> Deployment:
        return Deployment(deployment.graph, replace(deployment.settings, level=self.level), deployment)
