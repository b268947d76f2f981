"""Small ONNX files for tests, and ways to run and spoil them that use none of our code."""

import numpy as np
import onnx
import onnxruntime
from fold_cases import Net
from onnx import numpy_helper


def save_text(path, text, opset=20):
    header = f'<ir_version: 10, opset_import: ["": {opset}]> g '
    onnx.save(onnx.parser.parse_model(header + text), path)
    return path


def oracle(path, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(str(path), options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def residual_net(path, seed="residual", batch=1):
    """Three convolutions conv0..conv2 with norms norm0..norm2, a shortcut, and a classifier."""
    n = Net(seed)
    x = shortcut = n.input([batch, 4, 10, 10])
    for index in range(3):
        x = n.conv(x, 4, 4, 3, 3, pads=[1] * 4, gain=0.5)
        n.nodes[-1].name = f"conv{index}"
        x = n.bn(x, 4)
        n.nodes[-1].name = f"norm{index}"
        x = n.op("Relu", n.op("Add", x, shortcut) if index == 1 else x)
    x = n.op("Flatten", n.op("GlobalAveragePool", x))
    n.output(n.op("Gemm", x, n.weight(5, 4), n.weight(5), transB=1, out="y"), [batch, 5])
    n.nodes[-1].name = "head"
    onnx.save(n.model(), path)
    return path


def spoil(source, path, node_name, slot, change):
    """A copy in which one parameter of one node has gone through `change`."""
    model = onnx.load(source)
    name = next(node for node in model.graph.node if node.name == node_name).input[slot]
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    array = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(change(array).astype(array.dtype), name))
    onnx.save(model, path)
    return path


def anonymise(path):
    """Rename every node and tensor, and drop the metadata, as another converter would."""
    model = onnx.load(path)
    names = {"": ""}

    def new(name):
        return names.setdefault(name, f"t{len(names)}")

    graph = model.graph
    for item in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        item.name = new(item.name)
    for node in graph.node:
        node.name = ""
        node.input[:], node.output[:] = list(map(new, node.input)), list(map(new, node.output))
    del model.metadata_props[:]
    onnx.save(model, path)
    return path
