"""Writing small ONNX graphs as Core ML packages, and looking at what was saved."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper

from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.interface.options import CoreMLOptions, SizeRange
from normfold.converter.targets.coreml.target import prepare
from normfold.converter.targets.coreml.write import write_package
from normfold.runtime.engines.ort import exact_runner
from normfold.runtime.formats.coreml.package import read_spec
from normfold.runtime.formats.coreml.read import read_coreml


def parse(text, opset=20):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> g {text}')


def with_weights(text, opset=20, **arrays):
    proto = parse(text, opset)
    proto.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in arrays.items()
    )
    return proto


def one_node(op, x_shape, *constants, outputs=1, opset=20, dtype=np.float32, **attributes):
    """op(x, *constants). A constant of None is left out, and a size of None is dynamic."""
    names = ["" if c is None else f"c{index}" for index, c in enumerate(constants)]
    results = [f"y{index}" for index in range(outputs)]
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        [helper.make_node(op, ["x", *names], results, name="it", **attributes)],
        "g",
        [helper.make_tensor_value_info("x", kind, x_shape)],
        [helper.make_tensor_value_info(name, kind, None) for name in results],
        [
            numpy_helper.from_array(np.asarray(c), n)
            for c, n in zip(constants, names, strict=True)
            if n
        ],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])


def write(proto, path, options=None):
    """Only the writer's part of a conversion: nothing is folded or narrowed."""
    model = ir.from_proto(proto)
    canonicalise(model)
    prepare(model, options or CoreMLOptions())
    write_package(model, path, options)
    return path


def emulate(path, feeds):
    return list(exact_runner(read_coreml(path), rounding=True)(feeds).values())


def oracle(proto, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(proto.SerializeToString(), options).run(None, feeds)


def operations(path):
    """The saved ops that are not constants."""
    main = read_spec(path).mlProgram.functions["main"]
    return [op for op in main.block_specializations[main.opset].operations if op.type != "const"]


def op_types(path):
    return [op.type for op in operations(path)]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def check(proto, *shapes, minimum_os="iOS16", tolerance=2e-5, reference=oracle):
    """Assert that one package agrees with ONNX Runtime at each shape of x, and list its ops."""
    axes = list(zip(*shapes, strict=True))
    ranges = {"x": [SizeRange(min(axis), max(axis)) for axis in axes]} if len(shapes) > 1 else {}
    with tempfile.TemporaryDirectory() as folder:
        options = CoreMLOptions(ranges=ranges, minimum_os=minimum_os)
        path = write(proto, Path(folder, "m.mlpackage"), options)
        run = exact_runner(read_coreml(path), rounding=True)
        for shape in shapes:
            feeds = {"x": noise(*shape)}
            for got, want in zip(run(feeds).values(), reference(proto, feeds), strict=True):
                assert (got.shape, got.dtype) == (want.shape, want.dtype)
                np.testing.assert_allclose(got, want, atol=tolerance * max(1, abs(want).max()))
        return op_types(path)
