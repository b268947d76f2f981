import numpy as np
import onnx
import onnx_ir as ir
import pytest
from folding import canonical, feeds_for, parse, run

from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.values import constant


def only(source, shapes=None, **options):
    model = ir.from_proto(source)
    canonicalise(model, shapes, **options)
    return model


def ops(model):
    return [node.op_type for node in model.graph.all_nodes()]


SQUEEZE_IF_ONE = """(float[N,4,W] x) => (float[?,?] y) {
    n = Shape(x)  w = Gather(n, two)  single = Equal(w, one)
    h = If(single) <
        then_branch = a () => (float[?,?] p) { p = Squeeze<axes=[2]>(x) },
        else_branch = b () => (float[?,?] q) <int64[2] flat = {0, -1}> {
            r = Relu(x)  q = Reshape(r, flat) }>
    y = Softmax(h) }"""


@pytest.mark.parametrize(("width", "left"), [(1, ["Squeeze"]), (3, ["Relu", "Reshape"])])
def test_pinned_shapes_fold_size_arithmetic_and_ifs_away(width, left):
    source = parse(SQUEEZE_IF_ONE, 11, one=1, two=2)
    feeds = {"x": np.random.default_rng(0).standard_normal((2, 4, width), np.float32)}
    assert "If" in canonical(source, feeds).ops
    result = canonical(source, feeds, {"": (2, 4, width)})
    assert result.ops == [*left, "Softmax"]
    assert result.model.graph.outputs[0].shape == [2, 4 * width]


def test_sizes_are_followed_through_a_dynamic_reshape():
    source = parse(
        """(float[N,6,2] x) => (float[?,?,?] y) { n = Shape(x)  b = Slice(n, zero, one)
           c = Slice(n, one, two)  s = Concat<axis=0>(b, rest, c)  y = Reshape(x, s) }""",
        zero=[0],
        one=[1],
        two=[2],
        rest=[-1],
    )
    assert canonical(source).model.graph.outputs[0].shape == ["N", 2, 6]


def test_stale_shapes_are_not_believed():
    source = parse(
        """(float[N,4] x) => (float[1,4] y) <float[1,4] h>
           { h = Relu(x)  n = Shape(h)  y = Reshape(h, n) }"""
    )
    model = only(source)
    assert "Shape" in ops(model)
    assert model.graph.outputs[0].shape == ["N", 4]


@pytest.mark.parametrize(
    "node",
    [
        "MaxPool<kernel_shape=[2,2], strides=[3,3], pads=[1,1,1,1], ceil_mode=1>(x)",
        'Resize(x, "", scales)',
    ],
)
def test_inferred_sizes_are_those_that_run(node):
    text = f"(float[N,1,10,8] x) => (int64[2] y) {{ h = {node}  y = Shape<start=2>(h) }}"
    assert canonical(parse(text, scales=[1, 1, 0.7, 1.0])).ops == ["Identity"]


@pytest.mark.parametrize(
    "node",
    [
        "Div(a, b)",
        "Mod(a, b)",
        "Slice(a, far, farther, zero, back)",
        "Gather(a, back)",
        "Tile(a, two)",
    ],
)
def test_constants_are_computed_as_onnx_runtime_would(node):
    source = parse(
        f"(int64[1] x) => (int64[?] y) {{ k = {node}  y = Add(x, k) }}",
        a=[7, -7, 5],
        b=[-2, 2, 5],
        far=[-10],
        farther=[-20],
        zero=[0],
        back=[-1],
        two=[2],
    )
    assert canonical(source).ops == ["Add"]


def test_random_ops_and_quantised_weights_are_not_folded():
    source = parse(
        """(float[2] x) => (float[2] y) { r = RandomNormal<shape=[2]>()  u = RandomUniformLike(k)
           d, mask = Dropout(k, half, on)  w = DequantizeLinear(codes, half)
           y = Sum(x, r, u, d, w) }""",
        k=[1.0, 2.0],
        half=0.5,
        on=True,
        codes=np.int8([1, 2]),
    )
    assert ops(only(source)) == [node.op_type for node in source.graph.node]


def test_a_large_table_is_only_computed_on_request():
    text = "(float[1] x) => (float[?,?] y) { k = Expand(one, size)  y = Add(x, k) }"
    source = parse(text, one=1.0, size=[500, 500])
    assert ops(only(source)) == ["Expand", "Add"]
    assert ops(only(source, growth=1 << 20)) == ["Add"]


def test_weights_are_never_read():
    def unreadable():
        raise AssertionError("the weights were read")

    model = ir.from_proto(
        parse(
            "(float[N,3] x) => (float[N,3] y) { h = MatMul(x, w)  y = Softmax(h) }", 9, w=np.eye(3)
        )
    )
    model.graph.initializers["w"].const_value = ir.LazyTensor(
        unreadable, ir.DataType.FLOAT, ir.Shape([3, 3])
    )
    canonicalise(model, {"x": (5, 3)})
    assert model.graph.outputs[0].shape == [5, 3]


def test_outputs_keep_their_names_whatever_they_copy():
    source = parse(
        """(float[2] x) => (float[2] a, float[2] b, float[2] c, float[2] d) { a = Identity(x)
           h = Relu(x)  b = Dropout(h)  c = Identity(h)
           d = Constant<value_floats=[1.0, 2.0]>() }"""
    )
    result = canonical(source)
    assert result.counts == {"Identity": 3, "Relu": 1}
    assert constant(result.model.graph.outputs[3].producer().inputs[0]).tolist() == [1, 2]


def test_sequences_of_known_length_become_tensors():
    source = parse(
        """(float[N,5] x) => (float[?,?,?] y) { s = SplitToSequence<axis=1>(x, two)
           a = SequenceAt(s, zero)  b = SequenceAt(s, back)  e = SequenceEmpty()
           f = SequenceInsert(e, b)  g = SequenceInsert(f, a)
           y = ConcatFromSequence<axis=0, new_axis=1>(g) }""",
        two=2,
        zero=0,
        back=-2,
    )
    assert canonical(source).ops == ["Split", "Unsqueeze", "Unsqueeze", "Concat"]


def test_custom_ops_pass_through_with_their_opset():
    source = parse("(float[2] x) => (float[2] y) { h = custom.Softmax<axis=7>(x)  y = Relu(h) }", 9)
    model = only(source)
    assert model.opset_imports == {"": 20, "custom": 1}
    assert (model.graph[0].domain, model.graph[0].attributes.get_int("axis")) == ("custom", 7)
    assert model.graph.outputs[0].shape == [2]


def test_unsorted_nodes_are_sorted():
    source = parse("(float[2] x) => (float[2] y) { y = Tanh(h)  h = Relu(x) }")
    assert ops(only(source)) == ["Relu", "Tanh"]


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"z": (1, 4)}, "no input 'z'"),
        ({"": (1, 4)}, "more inputs than one"),
        ({"x": (1, 5)}, r"\[N, 4\]"),
        ({"x": (2, 4), "k": (3, 4)}, r"\(Add\) cannot run"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, words):
    source = parse("(float[N,4] x, float[M,4] k) => (float[?,4] y) { y = Add(x, k) }")
    with pytest.raises(NormfoldError, match=words):
        only(source, shapes)


@pytest.mark.parametrize("node", ["Conv(x)", "Concat(x, x)", "Flatten<axis=1.5>(x)"])
def test_a_malformed_node_is_refused(node):
    with pytest.raises(NormfoldError, match="not a valid"):
        only(parse(f"(float[2,4] x) => (float[?,?] y) {{ y = {node} }}"))


@pytest.mark.parametrize("name", ["cls", "det", "rec"])
def test_paddle_models_become_static(paddle_models, name):
    from normfold.runtime.formats.onnx.read import read_onnx

    model = read_onnx(paddle_models[name])
    canonicalise(model, {"": (1, 3, 64 if name == "det" else 48, 192)})
    assert not {"Shape", "Constant", "Cast", "Identity"} & set(ops(model))
    assert all(value.shape.is_static() for node in model.graph for value in node.outputs)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)


def test_a_pad_names_no_axes():
    source = parse(
        "(float[2,3,4] x) => (float[3,3,9] y) { y = Pad(x, pads, , axes) }",
        pads=np.array([2, 0, 3, 1]),
        axes=np.array([-1, 0]),
    )
    [node] = only(source).graph
    assert [constant(value).tolist() for value in node.inputs[1:]] == [[0, 0, 2, 1, 0, 3]]


def test_a_misshapen_bias_is_dropped_only_if_it_is_zero():
    text = "(float[1,2,3,3,3] x) => (float[1,4,3,3,3] y) { y = Conv(x, w, b) }"
    w = np.ones((4, 2, 1, 1, 1), np.float32)

    [node] = only(parse(text, w=w, b=np.zeros((4, 2), np.float32))).graph

    assert len(node.inputs) == 2
    with pytest.raises(NormfoldError, match=r"4 filters, and a bias of shape \[4, 2\]"):
        only(parse(text, w=w, b=np.ones((4, 2), np.float32)))


@pytest.mark.parametrize("size", range(3, 9))
@pytest.mark.parametrize("kernel", [2, 3])
def test_ceil_mode_stays_only_where_it_adds_a_window(size, kernel):
    pool = f"MaxPool<kernel_shape=[{kernel}], strides=[2], pads=[1,1], ceil_mode=1>"
    source = parse(f"(float[1,2,{size}] x) => (float[1,2,W] y) {{ y = {pool}(x) }}")

    [node] = only(source).graph

    floor = (size + 2 - kernel) // 2 + 1
    assert node.outputs[0].shape[2] == run(source, feeds_for(source))["y"].shape[2]
    assert ("ceil_mode" in node.attributes) == (node.outputs[0].shape[2] > floor)
