"""What kind of arithmetic an aten op does, said as the ONNX op whose allowance it shares."""

from opblame.verifier.graph.structure import Node

_LIKE = {
    "Identity": """abs absolute alias all amax amin aminmax any argmax argmin argsort as_strided atleast_1d atleast_2d
        atleast_3d broadcast_tensors broadcast_to cat ceil chunk clamp clamp_max clamp_min clip clone concat concatenate
        constant_pad_nd contiguous copy copysign detach diag diag_embed diagonal dropout embedding expand expand_as eye
        feature_dropout fill flatten flip floor full full_like gather hardshrink hardtanh hstack index index_copy
        index_fill index_select lift_fresh_copy masked_fill masked_scatter masked_select max max_pool1d max_pool2d
        max_pool2d_with_indices max_pool3d maximum min minimum moveaxis movedim nan_to_num narrow neg new_full new_ones
        new_zeros ones ones_like pad permute pixel_shuffle pixel_unshuffle relu relu6 repeat repeat_interleave reshape
        reshape_as roll scalar_tensor select select_scatter sign slice slice_scatter sort split split_with_sizes squeeze
        stack swapaxes t take take_along_dim tensor_split threshold tile to _to_copy topk transpose tril triu trunc
        type_as unbind unflatten unfold _unsafe_view unsqueeze upsample_nearest1d upsample_nearest2d upsample_nearest3d
        view view_as vstack where zero zeros zeros_like""",
    "Add": "add div leaky_relu mul prelu reciprocal rsqrt rsub sqrt square sub true_divide",
    "LayerNormalization": "layer_norm native_layer_norm rms_norm",
    "Sigmoid": """acos acosh asinh atanh celu cos cross_entropy_loss elu erf erfc expm1 gelu glu hardsigmoid hardswish
        log log10 log1p log2 log_sigmoid log_softmax _log_softmax logit mish selu sigmoid silu sin sinh softplus
        tanh""",
    "MatMul": """addbmm addmm addmv baddbmm bilinear bmm cdist conv1d conv2d conv3d conv_transpose1d conv_transpose2d
        conv_transpose3d convolution dot einsum linear matmul mm mv scaled_dot_product_attention tensordot
        _native_multi_head_attention _transformer_encoder_layer_fwd""",
    "LSTM": "gru gru_cell lstm lstm_cell rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell",
}
_KINDS = {name: kind for kind, names in _LIKE.items() for name in names.split()}
_UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}


def _name(node: Node) -> str:
    """`add` for `aten.add_.Tensor`."""
    space, _, rest = node.op.partition(".")
    return rest.partition(".")[0].rstrip("_") if space == "aten" else ""


def kind_of(node: Node) -> str:
    """A block of ops, or a custom one, may do anything. Any other op gets the room of a sum."""
    return _KINDS.get(_name(node), "ReduceSum") if _name(node) else "LSTM"


def is_uninitialised(node: Node) -> bool:
    return _name(node) in _UNINITIALISED
