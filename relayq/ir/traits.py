"""Declares the traits of TVM's ops, for those that have no record in `ir.ops` and so are read as opaque nodes.

Each set holds exact names: Relay's, or Relax's without the prefix `relax.`. An op has no trait that isn't listed.
"""

from __future__ import annotations


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Convolutions and matrix products.
LAYERS = _names("""
    einsum matmul nn.batch_matmul nn.dense nn.matmul
    nn.conv1d nn.conv2d nn.conv3d nn.conv1d_transpose nn.conv2d_transpose nn.conv3d_transpose
    nn.bitserial_conv2d nn.bitserial_dense nn.conv2d_backward_weight nn.deformable_conv2d
    nn.contrib_conv2d_NCHWc nn.contrib_dense_pack nn.contrib_depthwise_conv2d_NCHWc
    nn.contrib_conv2d_gemm_without_weight_transform nn.contrib_conv2d_winograd_without_weight_transform
    nn.contrib_conv3d_winograd_without_weight_transform
    nn.internal.sparse_dense_padded nn.sparse_conv2d nn.sparse_dense
    qnn.batch_matmul qnn.contrib_dense_pack qnn.conv2d qnn.conv2d_transpose qnn.dense
""")
# Relay's QNN ops, which read their scales while they compile.
QNN = _names("""
    qnn.abs qnn.add qnn.avg_pool2d qnn.batch_matmul qnn.concatenate qnn.contrib_dense_pack qnn.conv2d
    qnn.conv2d_transpose qnn.dense qnn.dequantize qnn.erf qnn.exp qnn.hardswish qnn.leaky_relu qnn.log qnn.mul
    qnn.quantize qnn.requantize qnn.rsqrt qnn.sigmoid qnn.simulated_dequantize qnn.simulated_quantize qnn.softmax
    qnn.sqrt qnn.subtract qnn.tanh
""")
# Ops that only a model that is already quantized has.
QUANTIZED = QNN | _names("quantize dequantize relay.op.annotation.simulated_quantize")
# Relay's ops that take as operands what their static twins have as attributes.
DYNAMIC = _names("""
    dyn.broadcast_to dyn.expand_dims dyn.full dyn.image.resize2d dyn.nn.pad dyn.nn.upsampling dyn.nn.upsampling3d
    dyn.one_hot dyn.ones dyn.reshape dyn.sparse_to_dense dyn.squeeze dyn.strided_slice dyn.tile dyn.topk dyn.zeros
""")
# Ops whose result can jump when their input barely moves.
DISCRETE = _names("""
    argmax argmin argsort argwhere dyn.topk nonzero searchsorted sort topk unique
    vision.all_class_non_max_suppression vision.get_valid_counts vision.non_max_suppression
    vision.regular_non_max_suppression
""")
# No dimension of these ops' results exceeds the number of elements in their first operand.
SELECTING = _names("argwhere dyn.strided_slice dynamic_strided_slice nonzero strided_slice unique")
# Elementwise ops on two operands, which broadcast.
BROADCASTING = _names("""
    atan2 bitwise_and bitwise_or bitwise_xor floor_divide floor_mod left_shift log_add_exp logical_and logical_or
    logical_xor mod power right_shift trunc_divide trunc_mod
""")
RANDOM = _names("""
    multinomial_from_uniform random.multinomial random.normal random.threefry_generate random.threefry_split
    random.uniform
""")
# Calls of a TIR function in the module, and of a function outside it.
TIR_CALLS = _names("call_tir call_tir_inplace call_tir_with_grad")
EXTERNAL_CALLS = _names("""
    call_builtin_with_ctx call_dps_packed call_inplace_packed call_lowered call_pure_packed call_py_func
""")
# Ops that may use an integer operand as an address, which TVM's kernels don't check.
INDEXING = TIR_CALLS | _names("""
    adv_index gather gather_elements gather_nd grad.take_backward index_put index_tensor scatter scatter_elements
    scatter_nd slice_scatter take unravel_index
""")
