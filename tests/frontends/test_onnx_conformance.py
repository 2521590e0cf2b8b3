"""ONNX's own operator tests. CI takes a share of them; --onnx-tests 1 takes all."""

import re
import warnings
import zlib

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import relayq
from tests.onnx_models import in_onnxruntime

TYPES = {getattr(onnx.TensorProto, x) for x in ("FLOAT", "FLOAT16", "INT8", "UINT8", "INT32", "INT64", "BOOL")}
NO_PART_OF_INFERENCE = "training|bernoulli|random|_expanded|ai_onnx_ml|adagrad|adam|momentum|gradient|sce_|nllloss"
REFUSED = "bitcast|dequantizepacked|det_|image_decoder|melweight|tfidf|unpool_export_4d|large_count.*1_ceil.*True"
# Their expected values in onnx 1.17 were corrected later, so ONNX Runtime judges them.
ONCE_WRONG = "qlinearmatmul_.._int8|unpool_export_with_output_shape|downsample_scales_.*align_corners"


def array(value):
    return np.asarray(numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value)


@pytest.fixture(scope="session")
def cases(request):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        everything = collect_testcases(None)
    step = request.config.getoption("--onnx-tests")
    return [
        case
        for case in everything
        if zlib.crc32(case.name.encode()) % step == 0
        and not re.search(NO_PART_OF_INFERENCE, case.name)
        and all(x.type.tensor_type.elem_type in TYPES for x in (*case.model.graph.input, *case.model.graph.output))
    ]


def check(case):
    """Exporters write all but the data as constants."""
    model, feed, (given, expected) = onnx.ModelProto(), {}, case.data_sets[0]
    model.CopyFrom(case.model)
    for position, (port, value) in enumerate(zip(case.model.graph.input, map(array, given), strict=True)):
        if not position or (value.ndim > 1 and value.dtype.kind == "f"):
            feed[port.name] = value
        else:
            model.graph.initializer.append(numpy_helper.from_array(value, port.name))
    if re.search(REFUSED, case.name):
        with pytest.raises(relayq.QuantizationError, match=rf"\({model.graph.node[0].op_type}, opset \d+\)"):
            relayq.from_onnx(model)
        return
    if re.search(ONCE_WRONG, case.name):
        model.ir_version = min(model.ir_version, 10)
        expected = in_onnxruntime(model)(feed)
    actual = relayq.build(relayq.from_onnx(model)[0], threads=1).run(feed)
    for ours, theirs in zip(actual, map(array, expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), case.name
        tolerance = {"float16": 1e-2, "float32": 1e-3}.get(str(theirs.dtype), 0)
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance / 10, err_msg=case.name)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*runs on TVM's virtual machine")
def test_onnxs_own_cases(cases):
    assert len(cases) > 30
    for case in cases:
        check(case)
