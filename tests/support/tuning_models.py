"""Small models for `adapt` and `train`, written as ONNX text with seeded weights."""

import re

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper


def save(path, text, opset=20, dtype=np.float32, **weights):
    """A weight is an array or a shape. `Norm(x, n)` is a norm of size n, with n.gamma etc."""
    rng = np.random.default_rng(0)
    arrays = {}
    for name, given in weights.items():
        if isinstance(given, int):
            arrays[f"{name}_gamma"] = rng.uniform(0.5, 1.5, given).astype(dtype)
            arrays[f"{name}_beta"] = rng.normal(0, 0.5, given).astype(dtype)
            arrays[f"{name}_mean"] = rng.normal(0, 0.5, given).astype(dtype)
            arrays[f"{name}_var"] = rng.uniform(0.5, 2, given).astype(dtype)
        elif isinstance(given, tuple):
            arrays[name] = rng.normal(0, 0.5, given).astype(dtype)
        else:
            arrays[name] = np.asarray(given)
    call = r"BatchNormalization(\1, \2_gamma, \2_beta, \2_mean, \2_var)"
    text = re.sub(r"\bNorm\((\w+), (\w+)\)", call, text)
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in arrays.items())
    onnx.save(model, path)
    return path


def cnn(path, batch="N", dtype=np.float32, head="y = Identity(logits)"):
    """Two norms and a residual, for images of 2x6x6 in 3 classes."""
    kind = {np.float16: "float16", np.float32: "float", np.float64: "double"}[dtype]
    text = f"""g ({kind}[{batch},2,6,6] x) => ({kind}[{batch},3] y) {{
        a = Conv<pads = [1,1,1,1]>(x, w1)
        b = Norm(a, n1)
        c = Relu(b)
        d = Conv<pads = [1,1,1,1]>(c, w2, b2)
        e = Norm(d, n2)
        f = Add(e, c)
        h = MaxPool<kernel_shape = [3,3], strides = [3,3]>(f)
        rows = Reshape(h, sizes)
        logits = Gemm<transB = 1>(rows, w3, b3)
        {head}
    }}"""
    weights = {"w1": (4, 2, 3, 3), "w2": (4, 4, 3, 3), "b2": (4,), "w3": (3, 16), "b3": (3,)}
    sizes = [-1, 16] if batch == "N" else [batch, 16]
    return save(path, text, dtype=dtype, n1=4, n2=4, sizes=sizes, **weights)


def images(count, seed=1):
    """Samples for `cnn`, sorted by class, in which the class shows."""
    labels = np.arange(count) * 3 // count
    x = np.random.default_rng(seed).normal(0.5, 1, (count, 2, 6, 6))
    x[:, 0] += (labels[:, None, None] - 1) * 2
    return {"x": x.astype(np.float32), "label": labels}


def weights_of(path):
    return {t.name: numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def norms_of(path):
    """(gamma, beta, mean, variance) of each norm, in the graph's order."""
    arrays = weights_of(path)
    nodes = [node for node in onnx.load(path).graph.node if node.op_type == "BatchNormalization"]
    return [[arrays[name] for name in node.input[1:]] for node in nodes]


def run(model, feeds, output=None):
    """ONNX Runtime with no optimisations; `output` may name any tensor."""
    model = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
    if output is not None:
        del model.graph.output[:]
        model.graph.output.add(name=output)
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {given.name: feeds[given.name] for given in session.get_inputs()})[0]
