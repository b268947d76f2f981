import numpy as np
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from normfold.runtime.graph.builder import Builder, builder_after, builder_before


def two_nodes():
    return ir.from_onnx_text("""
        <ir_version: 10, opset_import: ["": 20]>
        g (double[2,3] x) => (double[2,3] y) { h = Relu(x)  y = Neg(h) }""")


def test_numbers_and_lists_become_constants_and_results_are_inferred():
    model = two_nodes()
    b = Builder(model.graph, "b", inferring=True)
    result = b.op("Reshape", b.op("Mul", model.graph.outputs[0], 0.1), [3, -1])
    model.graph.outputs[0] = result

    assert (result.dtype, result.shape) == (ir.DataType.DOUBLE, ir.Shape([3, 2]))
    x = np.arange(6.0).reshape(2, 3)
    (found,) = ReferenceEvaluator(ir.to_proto(model)).run(None, {"x": x})
    np.testing.assert_array_equal(found, (-x * 0.1).reshape(3, 2))


def test_nodes_stay_in_order_at_each_insertion_point():
    graph = two_nodes().graph
    relu, neg = graph
    x = graph.inputs[0]
    for b, ops in [
        (builder_after(x), ("Sin", "Cos")),
        (builder_after(relu.outputs[0]), ("Exp", "Log")),
        (builder_before(neg), ("Abs", "Erf")),
    ]:
        for op in ops:
            b.op(op, x)
    assert [node.op_type for node in graph] == "Sin Cos Relu Exp Log Abs Erf Neg".split()


def test_no_name_is_given_twice():
    graph = two_nodes().graph
    b = Builder(graph, taken=["h"])
    names = [b.op("Abs", graph.inputs[0], name="h").name for _ in range(3)]
    assert len({"h", *names}) == 4
