"""Each MIL op, built and saved by coremltools, against a result that shares no code with ours.

Where coremltools can evaluate an op on constants, that is the oracle; otherwise it is NumPy.
"""

import numpy as np
import pytest
from coreml_files import ct, emulate, mb, noise, op_types, program, save_program

from normfold.runtime.formats.coreml.mil.table import READINGS

X, Y, IMAGE = noise(2, 3, 4), noise(3, 1, seed=1), noise(2, 4, 6, 4)
UNIT, POSITIVE = np.tanh(X), np.abs(X) + 0.1
WHOLE = np.round(X * 3)
INTS = np.int32([[-7, 7, -8], [5, 0, 9]])
MASK, OTHER_MASK = X > 0, noise(2, 3, 4, seed=2) > 0
PICKS = np.int32([[2, 0], [1, 1]])
VECTOR = noise(4, seed=3)


def case(op, inputs, expected=None, **constants):
    return op, inputs if isinstance(inputs, dict) else {"x": inputs}, constants, expected


def each(ops, inputs, **constants):
    return [case(op, inputs, **constants) for op in ops.split()]


def scattered(function, index, updates):
    result = X.copy()
    function.at(result, index, updates)
    return result


def updated(index, update):
    result = X.copy()
    result[index] = update
    return result


BLOCKS = IMAGE.reshape(2, 4, 3, 2, 2, 2)
BY_BATCH = BLOCKS.transpose(3, 5, 0, 1, 2, 4).reshape(8, 4, 3, 2)
ALONG = np.argsort(noise(2, 3, 4, seed=4), axis=1).astype(np.int32)
SLICE = {"begin": [1, 0, -1], "end": [0, 2, 0], "stride": [1, 1, -2]}

CASES = {
    "elementwise": [
        *each("abs atan ceil cos cosh erf exp exp2 floor identity relu sigmoid sign sin sinh", X),
        *each("softplus softsign square tan tanh", X),
        *each("acos asin atanh", UNIT),
        *each("inverse log rsqrt", POSITIVE, epsilon=0.5),
        *each(
            "clamped_relu clip linear_activation scaled_tanh sigmoid_hard", X, alpha=0.3, beta=0.8
        ),
        *each("elu leaky_relu threshold", X, alpha=0.3),
        *[
            case("gelu", X, mode=m)
            for m in ("EXACT", "TANH_APPROXIMATION", "SIGMOID_APPROXIMATION")
        ],
        case("sqrt", POSITIVE),
        case("round", np.float32([-1.5, -0.5, 0.5, 1.5, 2.5, 2.6])),
        case("relu6", X * 5),
        case("silu", X, X / (1 + np.exp(-X))),
        case("thresholded_relu", WHOLE, np.where(WHOLE >= 1, WHOLE, 0), alpha=1.0),
        case("prelu", IMAGE, alpha=VECTOR),
        case("softplus_parametric", IMAGE, alpha=VECTOR, beta=VECTOR[::-1].copy()),
        case("cast", X * 3, dtype="int32"),
    ],
    "binary": [
        *each("add floor_div maximum minimum mod mul real_div sub", {"x": X, "y": Y}),
        *each("floor_div mod", {"x": INTS, "y": np.int32([2, -3, 4])}),
        *each("equal greater greater_equal less less_equal not_equal", WHOLE, y=1.0),
        *each("logical_and logical_or logical_xor", {"x": MASK, "y": OTHER_MASK}),
        case("logical_not", MASK),
        case("pow", {"x": POSITIVE, "y": Y}),
        case("select", {"cond": MASK, "a": X, "b": Y}),
        case("select", {"cond": MASK, "a": OTHER_MASK, "b": X > 1}),
        case("quantize", {"input": X}, scale=0.01, zero_point=np.int8(3), output_dtype="int8"),
        case(
            "dequantize",
            {"input": INTS.astype(np.int8)},
            INTS * VECTOR[:3],
            scale=VECTOR[:3],
            axis=1,
        ),
    ],
    "reductions": [
        *each("reduce_l1_norm reduce_l2_norm reduce_log_sum_exp reduce_max", X, axes=[0, -1]),
        *each("reduce_min reduce_prod reduce_sum reduce_sum_square", X, axes=[1], keep_dims=True),
        *each("reduce_argmax reduce_argmin", X, axis=1),
        case("reduce_log_sum", POSITIVE, axes=[2]),
        case("reduce_mean", IMAGE, axes=[-2, -1], keep_dims=True),
        case("reduce_mean", X),
        case("cumsum", X, axis=1, reverse=True),
        case("cumsum", X, np.cumsum(X, 2) - X, axis=2, exclusive=True),
        case("softmax", X, axis=1),
        case("l2_norm", IMAGE, epsilon=3.0),
        case("layer_norm", IMAGE, axes=[1, 3], gamma=noise(4, 4), beta=noise(4, 4, seed=1)),
        case("layer_norm", X, axes=[-1], epsilon=0.5),
    ],
    "products": [
        case("linear", X, weight=noise(5, 4), bias=noise(5)),
        case("linear", X[0], weight=noise(5, 4)),
        case("matmul", {"x": X, "y": noise(5, 3)}, transpose_x=True, transpose_y=True),
        case(
            "einsum",
            {"values": (X, noise(4, 3, 5))},
            np.einsum("chw,whr->chr", X, noise(4, 3, 5)),
            equation="chw,whr->chr",
        ),
        case("scaled_dot_product_attention", {"query": X, "key": UNIT, "value": POSITIVE}),
        case(
            "scaled_dot_product_attention",
            {"query": X, "key": UNIT, "value": POSITIVE, "attn_mask": np.tri(3, dtype=bool)},
        ),
    ],
    "layout": [
        case("shape", X),
        case("reshape", X, shape=[1, 0, -1, 0]),
        case(
            "reshape_like",
            {"x": X, "ref_tensors": (IMAGE,)},
            X.reshape(6, 4),
            begins=(2,),
            ends=(0,),
            end_masks=(True,),
        ),
        case("flatten2d", X, axis=-1),
        case("transpose", X, perm=[-1, 0, 1]),
        case("expand_dims", X, axes=[0, -1]),
        case("squeeze", X[:1], X[0], axes=[0, 1]),
        case("concat", {"values": (X, UNIT)}, axis=-2),
        case(
            "concat",
            {"values": (X[0], X[1])},
            X.swapaxes(0, 1).reshape(6, 4),
            axis=0,
            interleave=True,
        ),
        case("stack", {"values": (X, UNIT)}, axis=-1),
        case("split", X, split_sizes=[1, 3], axis=-1),
        case("split", X, num_splits=3, axis=1),
        case("tile", X, reps=[1, 2, 3]),
        case("reverse", X, axes=[0, -1]),
        *[case("pad", X, pad=[1, 2, 0, 3], mode=mode) for mode in ("reflect", "replicate")],
        case("pad", {"x": X, "pad": np.int32([1, 0, 0, 2, 3, 1])}, constant_val=2.0),
        case("crop", X, X[:, 1:, :-2], crop_height=[1, 0], crop_width=[0, 2]),
        case(
            "space_to_depth",
            IMAGE,
            BLOCKS.transpose(0, 3, 5, 1, 2, 4).reshape(2, 16, 3, 2),
            block_size=2,
        ),
        case(
            "depth_to_space",
            BLOCKS.transpose(0, 3, 5, 1, 2, 4).reshape(2, 16, 3, 2),
            IMAGE,
            block_size=2,
        ),
        case(
            "pixel_shuffle",
            BLOCKS.transpose(0, 1, 3, 5, 2, 4).reshape(2, 16, 3, 2),
            IMAGE,
            upscale_factor=2,
        ),
        case(
            "pixel_unshuffle",
            IMAGE,
            BLOCKS.transpose(0, 1, 3, 5, 2, 4).reshape(2, 16, 3, 2),
            downscale_factor=np.uint32(2),
        ),
        case("space_to_batch", IMAGE, BY_BATCH, block_shape=[2, 2], paddings=[[0, 0], [0, 0]]),
        case(
            "batch_to_space",
            BY_BATCH,
            IMAGE[..., 1:, :-1],
            block_shape=[2, 2],
            crops=[[1, 0], [0, 1]],
        ),
        case("fill", {"shape": np.int32([2, 3])}, value=1.5),
        case("fill_like", {"ref_tensor": X}, value=7),
        case("range_1d", {}, start=1, end=7, step=2),
        case("band_part", X, np.triu(np.tril(X, 1)), lower=0, upper=1),
    ],
    "indexing": [
        case(
            "slice_by_index",
            X,
            X[1, :2, ::-2],
            **SLICE,
            end_mask=[False, False, True],
            squeeze_mask=[True, False, False],
        ),
        case(
            "slice_by_index",
            X,
            X[:, :2, -1],
            **SLICE,
            begin_mask=[True, False, False],
            end_mask=[True, False, False],
            squeeze_mask=[False, False, True],
        ),
        case(
            "slice_by_index",
            {"x": X, "begin": np.int32([1, 1, -3]), "end": np.int32([2, 0, -1])},
            X[1:, 1:, 1:3],
            end_mask=[False, True, False],
        ),
        case("slice_by_size", X, begin=[1, 0, 1], size=[1, -1, 2]),
        case("slice_by_size", {"x": X, "begin": np.int32([1, 0, 1])}, size=[1, -1, 2]),
        case(
            "slice_update",
            {"x": X, "update": UNIT[:1, 1:]},
            updated(np.s_[1:, :2], UNIT[:1, 1:]),
            begin=[1, 0, 0],
            end=[2, 2, 4],
        ),
        case("gather", {"x": X, "indices": PICKS}, axis=1),
        case(
            "gather",
            {"x": X, "indices": PICKS},
            np.stack([X[i][:, PICKS[i]] for i in (0, 1)]),
            axis=2,
            batch_dims=1,
        ),
        case("gather_along_axis", {"x": X, "indices": ALONG}, axis=1),
        case("gather_nd", {"x": X, "indices": PICKS % 2}, X[[0, 1], [0, 1]]),
        case(
            "scatter",
            {"data": X, "indices": np.int32([1, 1]), "updates": UNIT[:, :2]},
            scattered(np.subtract, np.s_[:, [1, 1]], UNIT[:, :2]),
            axis=1,
            mode="sub",
        ),
        case(
            "scatter_along_axis",
            {"data": X, "indices": ALONG, "updates": UNIT},
            axis=1,
            mode="update",
        ),
        case(
            "scatter_nd",
            {"data": X, "indices": PICKS % 2, "updates": UNIT[0, :2]},
            scattered(np.maximum, ([0, 1], [0, 1]), UNIT[0, :2]),
            mode="max",
        ),
        case("sliding_windows", X, np.stack([X[..., :2], X[..., 2:]], 2), axis=2, size=2, stride=2),
        case("topk", X, k=2, axis=1, ascending=True),
        case("argsort", X, axis=1),
        case("non_zero", WHOLE),
        case(
            "one_hot",
            {"indices": PICKS[0]},
            np.float32([[-1, 5], [-1, -1], [5, -1]]),
            one_hot_vector_size=3,
            axis=0,
            on_value=5.0,
            off_value=-1.0,
        ),
    ],
}

# Tested in test_windows.py and test_resizing.py, or against PyTorch.
ELSEWHERE = {
    "affine", "avg_pool", "batch_norm", "conv", "conv_transpose", "gru", "instance_norm", "l2_pool",
    "local_response_norm", "lstm", "max_pool", "resample", "resize", "resize_bilinear",
    "resize_nearest_neighbor", "rnn", "upsample_bilinear", "upsample_nearest_neighbor",
    "non_maximum_suppression", "random_bernoulli", "random_categorical", "random_normal",
    "random_uniform",
}  # fmt: skip


def outputs_of(op, **arguments):
    result = getattr(mb, op)(**arguments)
    return list(result) if isinstance(result, list | tuple) else [result]


def evaluated(op, arguments):
    """By coremltools, with every input a constant."""
    values = []

    def build(unused):
        values.extend(np.array(var.val) for var in outputs_of(op, **arguments))
        return unused

    program(build, {"unused": (1,)}, "iOS18")
    return values


@pytest.mark.parametrize("family", CASES)
def test_ops_compute_what_coremltools_defines(tmp_path, family):
    """One program holds a whole family, since saving one takes a while."""
    feeds, labels, expected = {}, [], []
    for number, (op, inputs, constants, result) in enumerate(CASES[family]):
        for name, given in inputs.items():
            for i, array in enumerate(given if isinstance(given, tuple) else [given]):
                feeds[f"{name}_{number}_{i}"] = (
                    array.astype(np.int32) if array.itemsize == 1 else array
                )
        results = evaluated(op, inputs | constants) if result is None else [result]
        labels += [f"{op} {list(constants)}"] * len(results)
        expected += results

    def build(**variables):
        def fed(name, array):
            kind = {"b": "bool", "i": "int8"}.get(array.dtype.kind)
            return (
                mb.cast(x=variables[name], dtype=kind) if array.itemsize == 1 else variables[name]
            )

        outputs = []
        for number, (op, inputs, constants, _) in enumerate(CASES[family]):
            arguments = {
                name: tuple(fed(f"{name}_{number}_{i}", a) for i, a in enumerate(given))
                if isinstance(given, tuple)
                else fed(f"{name}_{number}_0", given)
                for name, given in inputs.items()
            }
            outputs += outputs_of(op, **arguments, **constants)
        return [mb.cast(x=y, dtype="fp32") for y in outputs]

    path = save_program(tmp_path / "m.mlpackage", build, feeds, "iOS18")

    for label, got, wanted in zip(labels, emulate(path, feeds), expected, strict=True):
        assert got.shape == wanted.shape, label
        np.testing.assert_allclose(got, wanted.astype(np.float32), 1e-5, 1e-5, err_msg=label)


def test_every_reading_has_a_case():
    tested = {op for family in CASES.values() for op, *_ in family} | ELSEWHERE
    assert {op for op in READINGS if not op.startswith("constexpr_")} == tested


def test_float16_is_kept_and_overflows_as_it_would(tmp_path):
    def build(x):
        return mb.mul(x=mb.mul(x=x, y=300.0), y=0.01)

    passes = ct.PassPipeline(
        [
            "common::add_fp16_cast",
            "common::const_elimination",
            "common::cast_optimization",
            "common::dead_code_elimination",
        ]
    )
    options = {"compute_precision": ct.precision.FLOAT16, "pass_pipeline": passes}
    path = save_program(tmp_path / "m.mlpackage", build, {"x": (2,)}, **options)

    assert op_types(path) == ["Cast", "Mul", "Mul", "Cast"]
    (y,) = emulate(path, {"x": np.float32([1.001, 300])})
    half = np.float16
    assert y.tolist() == [half(1.001) * half(300) * half(0.01), np.inf]
