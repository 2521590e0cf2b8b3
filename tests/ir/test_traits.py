"""The table of traits names real ops, and leaves none of a family out."""

import re

import pytest
import tvm

from relayq.compat import HAS_RELAY
from relayq.dialects import dialect  # noqa: F401  It registers the dialect's ops.
from relayq.ir import TensorType, ops, traits

TRAITS = {name: value for name, value in vars(traits).items() if name.isupper()}
REGISTERED = {str(name).removeprefix("relax.") for name in tvm.ir.Op.list_op_names()}
# TVM 0.19 has both dialects, but not these later ops of Relax.
ONLY_IN_APACHE_TVM = {"atan2", "call_py_func", "index_put", "index_tensor", "log_add_exp", "slice_scatter"}


def test_each_declared_name_is_an_op_of_one_tvm():
    declared = set().union(*TRAITS.values())
    if HAS_RELAY:
        assert declared - REGISTERED == ONLY_IN_APACHE_TVM
    else:
        assert REGISTERED & declared >= ONLY_IN_APACHE_TVM


@pytest.mark.parametrize(
    ("trait", "family"),
    [
        ("LAYERS", r"(?!.*(to_dense|(?<!without)_weight_transform)).*(conv\dd|dense|matmul|einsum).*"),
        ("QUANTIZED", r"qnn\..*|.*quantize"),
        ("DYNAMIC", r"dyn\..*"),
        ("DISCRETE", r".*(non_max|valid_counts|sort|topk|argm|argwhere|unique|nonzero).*"),
        ("RANDOM", r"random\..*|multinomial.*"),
    ],
)
def test_no_op_of_a_family_is_left_out(trait, family):
    named = {name for name in REGISTERED if re.fullmatch(family, name) and not re.match(r"(s_)?tirx?\.", name)}
    assert named == TRAITS[trait] & REGISTERED


@pytest.mark.parametrize(
    ("name", "is_layer"),
    [("nn.contrib_conv2d_NCHWc", True), ("sparse_to_dense", False), ("nn.contrib_conv2d_gemm_weight_transform", False)],
)
def test_a_name_that_resembles_a_layers_is_not_one(name, is_layer):
    assert ops.is_layer(ops.Opaque((), callee=name, write=None, declared=TensorType((), "float32"))) == is_layer
