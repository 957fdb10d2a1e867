"""What the ONNX specification says about kinds of op, as far as checking them needs it."""


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


RESHAPING = _ops("Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Slice Split Concat")

MOVING = RESHAPING | _ops(
    """Gather GatherElements GatherND Compress Pad Trilu Where DepthToSpace SpaceToDepth ReverseSequence OneHot
    CenterCropPad Dropout MaxUnpool TensorScatter Unique Shape Size ConstantOfShape EyeLike SequenceAt
    SequenceConstruct SequenceInsert SequenceErase SequenceEmpty SequenceLength SplitToSequence ConcatFromSequence
    Optional OptionalGetElement OptionalHasElement ZipMap DictVectorizer ArrayFeatureExtractor"""
)

COPYING = RESHAPING | _ops("Gather GatherElements GatherND Pad Trilu DepthToSpace SpaceToDepth ReverseSequence")
"""Ops that only copy elements of their first input, or for Concat of all, to places that no value of it decides."""

CUTTING = _ops("Slice Split Range Pad ConstantOfShape Expand Tile Resize TopK")
"""Ops that can make an empty tensor of others that are not."""

DATA_SIZED = _ops("NonZero NonMaxSuppression Compress Unique StringSplit StringNormalizer ImageDecoder")
"""Ops whose results have a size that the values of their inputs decide."""

ELEMENTWISE = _ops(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu
    Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul
    Neg Not Or Pow PRelu Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh
    Where Xor"""
)

EXACT = MOVING | _ops(
    """Abs Neg Sign Relu Clip Max Min Floor Ceil Round Cast CastLike Equal Greater GreaterOrEqual Less LessOrEqual
    And Or Xor Not IsNaN IsInf NonZero ArgMax ArgMin TopK Hardmax ReduceMax ReduceMin MaxPool GlobalMaxPool
    ThresholdedRelu Mod Binarizer CastMap CategoryMapper FeatureVectorizer Imputer LabelEncoder OneHotEncoder"""
)
"""Ops with one right answer, to the bit."""

ROUNDED_ONCE = _ops("Add Sub Mul Div Sqrt Pow Reciprocal LeakyRelu PRelu QuantizeLinear DequantizeLinear")
"""Element-wise ops whose error is a few units in the last place of each element."""

ARITHMETIC = _ops("Add Sub Mul Div Sqrt Reciprocal")
"""Ops that IEEE 754 defines, so that on the same inputs no kernel has a reason to differ."""

SATURATING = _ops(
    "Sigmoid Tanh Erf Softplus Gelu Elu Selu Celu Mish Swish HardSigmoid HardSwish Sin Cos Log LogSoftmax Acos Acosh "
    "Asinh Atanh Sinh LSTM GRU RNN SoftmaxCrossEntropyLoss"
)
"""Ops that kernels approximate to an absolute error, however small the result."""

NORMALISING = _ops("LayerNormalization RMSNormalization")

MATRIX = _ops("MatMul Gemm Conv ConvTranspose Einsum Attention LSTM GRU RNN")
"""Ops that TF32 applies to."""

REQUANTISING = {
    "QLinearConcat": 0,
    **dict.fromkeys(_ops("QLinearSigmoid QLinearLeakyRelu QLinearSoftmax QLinearReduceMean"), 3),
    **dict.fromkeys(_ops("QLinearAveragePool QLinearGlobalAveragePool"), 3),
    **dict.fromkeys(_ops("QLinearConv QLinearMatMul QLinearAdd QLinearMul"), 6),
    **dict.fromkeys(_ops("QGemm QLinearWhere"), 7),
}
"""Ops from codes to codes, and which operand is the scale of the result. Its zero point is the next."""

QUANTISING = frozenset(REQUANTISING) | _ops(
    """QuantizeLinear DequantizeLinear DynamicQuantizeLinear MatMulInteger ConvInteger MatMulNBits
    DynamicQuantizeMatMul MatMulIntegerToFloat GatherBlockQuantized"""
)

STEPS = _ops("Floor Ceil Round Mod")
"""Ops whose result jumps at whole numbers."""

RANDOM = _ops("RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial")

READS_SHAPE_ONLY = _ops("Shape Size")

CASTS = _ops("Cast CastLike")

SHAPE_OPERANDS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(_ops("ConstantOfShape HannWindow HammingWindow BlackmanWindow"), (0,)),
    **dict.fromkeys(
        _ops(
            """Reshape Expand Tile Squeeze Unsqueeze Split SplitToSequence TopK CumSum CumProd Trilu Upsample OneHot
            CenterCropPad AffineGrid ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2
            ReduceLogSum ReduceLogSumExp ReduceSumSquare SequenceAt"""
        ),
        (1,),
    ),
    **dict.fromkeys(_ops("DFT Col2Im Dropout"), (1, 2)),
    "Range": (0, 1, 2),
    "Slice": (1, 2, 3, 4),
    "Resize": (1, 2, 3),
    "Pad": (1, 3),
    "STFT": (1, 3),
    "MaxUnpool": (2,),
    "NonMaxSuppression": (2,),
    "MelWeightMatrix": (0, 1),
}
"""The positions of the inputs that set an output's shape, or an axis. Compilers want them constant."""


def in_floats(op: str) -> str:
    """The op that a quantiser made this one of."""
    return op.removeprefix("QLinear").removeprefix("Q") if op in REQUANTISING else op
