"""Small ONNX models, and ONNX Runtime as an independent judge of them."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper


class OnnxNet:
    def __init__(self, *shape):
        self.shape, self.nodes, self.constants, self.rng = shape, [], [], np.random.default_rng(0)

    def op(self, kind, *inputs, name="", results=1, **attrs):
        """Arrays and lists among `inputs` become constants."""
        names = [x if isinstance(x, str) else self._constant(np.asarray(x)) for x in inputs]
        outputs = [f"value{len(self.nodes)}_{index}" for index in range(results)]
        self.nodes.append(helper.make_node(kind, names, outputs, name or f"{kind}{len(self.nodes)}", **attrs))
        return outputs if results > 1 else outputs[0]

    def _constant(self, array):
        array = array.astype("float32") if array.dtype == "float64" else array
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape):
        return self.rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)

    def conv(self, x, inputs=8, outputs=8, **attrs):
        bias = self.rng.normal(0, 0.1, outputs)
        return self.op("Conv", x, self.weights(outputs, inputs, 3, 3), bias, kernel_shape=[3, 3], pads=[1] * 4, **attrs)

    def model(self, *outputs):
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        data = helper.make_tensor_value_info("x", TensorProto.FLOAT, self.shape)
        graph = helper.make_graph(self.nodes, "net", [data], results, self.constants)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)], ir_version=8
        )


def classifier(batch=1, height=16, width=16, classes=10):
    net = OnnxNet(batch, 3, height, width)
    stem = net.op("MaxPool", net.op("Relu", net.conv("x", 3, name="/stem/Conv")), kernel_shape=[2, 2], strides=[2, 2])
    block = net.op("Relu", net.op("Add", net.conv(stem, name="/block/Conv"), stem))
    pooled = net.op("Flatten", net.op("GlobalAveragePool", block))
    return net.model(net.op("Gemm", pooled, net.weights(classes, 8), np.zeros(classes), name="/fc/Gemm", transB=1))


def with_a_default():
    """It divides by its input `temperature`, which is 2 unless it is given."""
    net = OnnxNet(1, 4)
    net.constants.append(numpy_helper.from_array(np.array(2, "float32"), "temperature"))
    model = net.model(net.op("Div", "x", "temperature"))
    model.graph.input.append(helper.make_tensor_value_info("temperature", TensorProto.FLOAT, ()))
    return model


def in_onnxruntime(model):
    """Unoptimized, since its fused int8 kernels saturate on some CPUs."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda feed: session.run(None, feed)
