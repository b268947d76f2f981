"""The account of where an axis goes, against what ONNX Runtime does to one changed slice."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from half_models import noise, parse, plain_session

from normfold.runtime.graph.channels import follow_axis, follow_reshape, part_ranges

SHAPE = (2, 4, 1, 6)
CASES = {
    # node: (constants, the axes that must be followed)
    "Relu(x)": ("", [0, 1, 2, 3]),
    "MaxPool<kernel_shape=[1,2]>(x)": ("", [0, 1]),
    "GlobalAveragePool(x)": ("", [0, 1]),
    "DepthToSpace<blocksize=2>(x)": ("", [0]),
    "Conv(x, c)": ("float[1,4,1,1] c = {1,2,3,4}", [0]),
    "Transpose(x)": ("", [0, 1, 2, 3]),
    "Transpose<perm=[0,2,3,1]>(x)": ("", [0, 1, 2, 3]),
    "ReduceSum<keepdims=0>(x, c)": ("int64[2] c = {0,-2}", [1, 3]),
    "ReduceMean(x, c)": ("int64[1] c = {1}", [0, 2, 3]),
    "ReduceMean(x)": ("", []),
    "Squeeze(x, c)": ("int64[1] c = {2}", [0, 1, 3]),
    "Unsqueeze(x, c)": ("int64[2] c = {1,-1}", [0, 1, 2, 3]),
    "Gather<axis=1>(x, c)": ("int64 c = {3}", [0, 2, 3]),
    "Gather<axis=1>(x, d)": ("int64[1,2] d = {3,0}", [0, 2, 3]),
    "Pad(x, c)": ("int64[8] c = {0,1,0,0,0,-1,0,0}", [0, 2, 3]),
    "Pad(x, c, , d)": ("int64[2] c = {1,0}, int64[1] d = {-1}", [0, 1, 2]),
    "Resize(x, , c)": ("float[4] c = {1,1,2,1.1}", [0, 1]),
    "Resize(x, , , c)": ("int64[4] c = {2,4,1,3}", [0, 1, 2]),
    "Slice(x, c, d)": ("int64[1] c = {1}, int64[1] d = {2}", [1, 2, 3]),
    "Slice(x, c, d, c)": ("int64[1] c = {1}, int64[1] d = {3}", [0, 2, 3]),
    "Softmax<axis=1>(x)": ("", [0, 2, 3]),
    "LayerNormalization<axis=2>(x, c)": ("float[1,6] c = {1,2,3,4,5,6}", [0, 1]),
    "Concat<axis=-1>(x, x)": ("", [0, 1, 2]),
}


@pytest.mark.parametrize("text", CASES)
def test_a_change_to_one_slice_stays_in_that_slice_of_the_followed_axis(text):
    constants, expected = CASES[text]
    proto = parse(f"g (float[2,4,1,6] x) => (y) <{constants}> {{ y = {text} }}")
    proto = onnx.shape_inference.infer_shapes(proto, strict_mode=True)
    session, (node,), x = plain_session(proto), ir.from_proto(proto).graph, noise(*SHAPE)
    (y,) = session.run(None, {"x": x})

    followed = {axis: to for axis in range(4) if (to := follow_axis(node, axis - 4)) is not None}

    assert list(followed) == expected
    for axis, to in followed.items():
        assert y.shape[to] == SHAPE[axis]
        for index in range(SHAPE[axis]):
            other = x.copy()
            np.moveaxis(other, axis, 0)[index] *= -2
            changed = np.moveaxis(session.run(None, {"x": other})[0] != y, to, 0)
            assert np.flatnonzero(changed.reshape(len(changed), -1).any(1)).tolist() == [index]


@pytest.mark.parametrize("new", [(2, 24), (8, 6), (2, 2, 2, 6), (2, 8, 3), (48,), (3, 16)])
def test_each_element_of_a_reshaped_tensor_is_given_its_channel(new):
    channels = np.broadcast_to(np.arange(4)[:, None], (2, 4, 6))

    index = follow_reshape([2], 4, [6], new)

    np.testing.assert_array_equal(np.broadcast_to(index, new), channels.reshape(new))


def test_a_reshape_is_followed_from_the_front_where_the_last_sizes_are_free():
    height, width, area = map(ir.SymbolicDim, ("h", "w", "area"))
    assert follow_reshape([1], 3, [height, width], [1, 3, area]).tolist() == [[[0], [1], [2]]]
    assert follow_reshape([1], 3, [height, width], [1, area]) is None


def test_parts_lie_end_to_end():
    assert part_ranges([2, 0, 3]) == [range(2), range(2, 2), range(2, 5)]
    assert part_ranges([2, None]) is None
