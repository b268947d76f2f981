"""Each layer, as coremltools' builder writes it, against NumPy."""

import numpy as np
import pytest
from coreml_files import emulate, network, noise, save_spec
from numpy.lib.stride_tricks import sliding_window_view

X, OTHER, FLAT = noise(2, 4, 4, 6), noise(2, 4, 4, 6, seed=1), noise(2, 4)
VECTOR, PLANE = noise(4), noise(1, 4, 6)
COLUMN, SPACE = VECTOR[:, None, None], {"axis": (2, 3), "keepdims": True}
IO = {"input_name": "x", "output_name": "y"}


def pairs(*names):
    return {"input_names": list(names), "output_name": "y"}


def padded(x, top, bottom, left, right, **options):
    return np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)], **options)


def pool(kind, padding, size=3, stride=2, **options):
    return "pooling", IO | {
        "height": size,
        "width": size,
        "stride_height": stride,
        "stride_width": stride,
        "layer_type": kind,
        "padding_type": padding,
    } | options


def windows(x):
    return sliding_window_view(x, (3, 3), (2, 3))[:, :, ::2, ::2]


def activation(kind, params=None):
    return "activation", IO | {"non_linearity": kind, "params": params}


LEGACY = [
    (*pool("MAX", "VALID"), windows(X).max((4, 5))),
    (*pool("AVERAGE", "SAME", exclude_pad_area=False), windows(padded(X, 0, 1, 0, 1)).mean((4, 5))),
    (
        *pool("L2", "SAME", same_padding_asymmetry_mode="TOP_LEFT_HEAVY"),
        np.sqrt((windows(padded(X, 1, 0, 1, 0)) ** 2).sum((4, 5))),
    ),
    (
        *pool("AVERAGE", "INCLUDE_LAST_PIXEL"),
        np.nanmean(windows(padded(X, 0, 1, 0, 1, constant_values=np.nan)), (4, 5)),
    ),
    (*pool("MAX", "VALID", is_global=True), X.max((2, 3))),
    (*activation("LINEAR", [2, 1]), 2 * X + 1),
    (*activation("LEAKYRELU", [0.1]), np.maximum(X, 0.1 * X)),
    (*activation("PRELU", VECTOR), np.where(X > 0, X, COLUMN * X)),
    (*activation("SIGMOID_HARD", [0.3, 0.4]), np.clip(0.3 * X + 0.4, 0, 1)),
    (*activation("SCALED_TANH", [2, 3]), 2 * np.tanh(3 * X)),
    (*activation("ELU", 0.5), np.where(X > 0, X, 0.5 * np.expm1(X))),
    (*activation("THRESHOLDEDRELU", 0.5), X * (X >= 0.5)),
    (*activation("PARAMETRICSOFTPLUS", [VECTOR, -VECTOR]), COLUMN * np.log1p(np.exp(-COLUMN * X))),
    ("unary", IO | {"mode": "rsqrt", "scale": 2, "shift": 9, "epsilon": 1}, (2 * X + 10) ** -0.5),
    ("unary", IO | {"mode": "power", "alpha": 2}, X**2),
    ("unary", IO | {"mode": "threshold", "alpha": -1, "scale": -1}, np.maximum(-X, -1)),
    (
        "elementwise",
        pairs("x", "other", "flat") | {"mode": "ADD"},
        X + OTHER + FLAT[..., None, None],
    ),
    ("elementwise", pairs("flat") | {"mode": "MULTIPLY", "alpha": 3}, FLAT * 3),
    ("elementwise", pairs("x", "other") | {"mode": "AVE"}, (X + OTHER) / 2),
    ("elementwise", pairs("x", "other") | {"mode": "MAX"}, np.maximum(X, OTHER)),
    (
        "elementwise",
        pairs("x", "plane") | {"mode": "CONCAT"},
        np.concatenate([X, [PLANE, PLANE]], 1),
    ),
    ("elementwise", pairs("x", "other") | {"mode": "SEQUENCE_CONCAT"}, np.stack([X, OTHER], 1)),
    ("elementwise", pairs("flat", "flat") | {"mode": "DOT"}, (FLAT**2).sum(1, keepdims=True)),
    ("elementwise", pairs("flat", "flat") | {"mode": "COS"}, np.ones((2, 1))),
    (
        "scale",
        IO
        | {"W": VECTOR, "b": PLANE, "has_bias": True, "shape_scale": [4], "shape_bias": [1, 4, 6]},
        X * COLUMN + PLANE,
    ),
    (
        "bias",
        {"input_name": "flat", "output_name": "y", "b": VECTOR, "shape_bias": [4]},
        FLAT + VECTOR,
    ),
    ("softmax", IO, np.exp(X) / np.exp(X).sum(1, keepdims=True)),
    ("l2_normalize", IO | {"epsilon": 9}, X / np.sqrt((X**2).sum((1, 2, 3), keepdims=True) + 9)),
    (
        "mvn",
        IO | {"across_channels": False, "epsilon": 1},
        (X - X.mean(**SPACE)) / np.sqrt(X.var(**SPACE) + 1),
    ),
    ("mvn", IO | {"normalize_variance": False}, X - X.mean((1, 2, 3), keepdims=True)),
    ("reduce", IO | {"axis": "HW", "mode": "avg"}, X.mean((2, 3))),
    ("reduce", IO | {"axis": "C", "mode": "argmax"}, X.argmax(1, keepdims=True)),
    (
        "reduce",
        IO | {"axis": "W", "mode": "logsum", "epsilon": 9},
        np.log(X + 9).sum(3, keepdims=True),
    ),
    ("flatten", IO | {"mode": 1}, X.transpose(0, 2, 3, 1).reshape(2, -1)),
    (
        "reshape",
        IO | {"target_shape": (8, 2, 6), "mode": 1},
        X.transpose(0, 2, 3, 1).reshape(2, 2, 6, 8).transpose(0, 3, 1, 2),
    ),
    ("reshape", IO | {"target_shape": (3, 8, 2, 2), "mode": 0}, X.reshape(2, 3, 8, 2, 2)),
    ("permute", IO | {"dim": (0, 3, 1, 2)}, X.transpose(0, 3, 1, 2)),
    ("permute", IO | {"dim": (3, 1, 2, 0)}, X.transpose(0, 3, 1, 2)[..., None]),
    ("sequence_repeat", IO | {"nrep": 3}, np.stack([X] * 3, 1)),
    (
        "slice",
        IO | {"axis": "width", "start_index": 1, "end_index": -1, "stride": 2},
        X[..., 1:-1:2],
    ),
    (
        "crop",
        pairs("x") | {"left": 1, "right": 2, "top": 0, "bottom": 1, "offset": [0, 0]},
        X[..., :-1, 1:-2],
    ),
    (
        "padding",
        IO | {"left": 1, "top": 2, "padding_type": "reflection"},
        padded(X, 2, 0, 1, 0, mode="reflect"),
    ),
    ("padding", IO | {"right": 1, "value": 7}, padded(X, 0, 0, 0, 1, constant_values=7)),
    ("upsample", IO | {"scaling_factor_h": 2, "scaling_factor_w": 3}, X.repeat(2, 2).repeat(3, 3)),
    (
        "resize_bilinear",
        IO | {"target_height": 2, "target_width": 3, "mode": "UPSAMPLE_MODE"},
        X[..., ::2, ::2],
    ),
    (
        "reorganize_data",
        IO | {"block_size": 2},
        X.reshape(2, 4, 2, 2, 3, 2).transpose(0, 3, 5, 1, 2, 4).reshape(2, 16, 2, 3),
    ),
    (
        "embedding",
        {
            "input_name": "index",
            "output_name": "y",
            "W": PLANE[0],
            "b": VECTOR,
            "input_dim": 6,
            "output_channels": 4,
            "has_bias": True,
        },
        PLANE[0].T[[5, 2]] + VECTOR,
    ),
]

EXACT = [
    ("softmax", IO, np.exp(X) / np.exp(X).sum(1, keepdims=True)),
    (
        "inner_product",
        IO
        | {
            "W": noise(3, 96),
            "b": None,
            "input_channels": 96,
            "output_channels": 3,
            "has_bias": False,
        },
        (X.reshape(2, -1) @ noise(3, 96).T)[..., None, None],
    ),
    ("batched_mat_mul", pairs("x", "other") | {"transpose_b": True}, X @ OTHER.swapaxes(2, 3)),
    (
        "batched_mat_mul",
        pairs("x")
        | {"weight_matrix_rows": 6, "weight_matrix_columns": 4, "W": PLANE[0].T, "bias": VECTOR},
        X @ PLANE[0].T + VECTOR,
    ),
    ("subtract_broadcastable", pairs("x", "plane"), X - PLANE),
    ("greater_than", pairs("x") | {"alpha": 0.5}, X > 0.5),
    ("logical", pairs("x", "zero") | {"mode": "XOR"}, np.ones_like(X)),
    ("where_broadcastable", pairs("zero", "x", "other"), OTHER),
    ("clip", IO | {"min_value": -0.5, "max_value": 1}, X.clip(-0.5, 1)),
    ("reduce_sum", IO | {"reduce_all": True, "keepdims": False}, X.sum().reshape(1)),
    ("reduce_max", IO | {"axes": [0, -1], "keepdims": False}, X.max((0, -1))),
    ("argmin", IO | {"axis": 2, "keepdims": False}, X.argmin(2)),
    ("argsort", IO | {"axis": 1, "descending": True}, np.argsort(-X, 1)),
    ("cumsum", pairs("x") | {"axis": 1, "exclusive": True}, X.cumsum(1) - X),
    ("gather", pairs("x", "index") | {"axis": 3}, X[..., [[5], [2]]]),
    ("get_shape", IO, np.array(X.shape)),
    ("reshape_like", pairs("x", "other"), X),
    ("rank_preserving_reshape", IO | {"output_shape": (0, -1, 0, 2)}, X.reshape(2, 12, 4, 2)),
    ("squeeze", {"input_name": "plane", "output_name": "y", "squeeze_all": True}, PLANE[0]),
    ("stack", pairs("x", "other") | {"axis": -1}, np.stack([X, OTHER], -1)),
    ("tile", IO | {"reps": (2, 1)}, np.tile(X, (2, 1))),
    ("reverse", IO | {"reverse_dim": [0, 1, 0, 1]}, X[:, ::-1, :, ::-1]),
    ("broadcast_to_like", pairs("zero", "x"), np.zeros_like(X)),
    ("fill_like", IO | {"value": 3}, np.full_like(X, 3)),
    ("range_static", {"output_name": "y", "end": 7, "start": 1, "step": 2}, np.arange(1, 7, 2)),
    ("range_dynamic", pairs("nine", "one", "three"), np.arange(1, 9, 3)),
    (
        "split_nd",
        {"input_name": "x", "output_names": ["a", "y", "b", "c"], "axis": 3, "num_splits": 4},
        X[..., 2:4],
    ),
    (
        "batched_mat_mul",
        pairs("three") | {"weight_matrix_rows": 1, "weight_matrix_columns": 4, "W": VECTOR[None]},
        3 * VECTOR,
    ),
    (
        "constant_pad",
        pairs("x")
        | {"pad_to_given_output_size_mode": True, "pad_amounts": [0, 0, 0, 0, 6, 0, 0, 7]},
        padded(X, 2, 0, 0, 1),
    ),
    (
        "slice_static",
        IO
        | {
            "begin_ids": [1, 0, 0, 5],
            "end_ids": [2, 0, 3, 0],
            "strides": [1, 1, 2, -1],
            "begin_masks": [0] * 4,
            "end_masks": [0, 1, 0, 0],
        },
        X[1:, :, :3:2, 5:0:-1],
    ),
    ("upper_triangular", IO | {"k": 1}, np.triu(X, 1)),
]


@pytest.mark.parametrize(
    ("exact", "layer", "arguments", "expected"),
    [
        pytest.param(exact, *case, id=f"{'exact' if exact else 'legacy'}-{case[0]}")
        for exact, cases in ((False, LEGACY), (True, EXACT))
        for case in cases
    ],
)
def test_layers_compute_what_the_format_defines(tmp_path, exact, layer, arguments, expected):
    feeds = {"x": X, "other": OTHER, "flat": FLAT, "index": np.float32([[5], [2]])}
    builder = network({name: x.shape[not exact :] for name, x in feeds.items()}, exact=exact)
    load = builder.add_load_constant_nd if exact else builder.add_load_constant
    load("plane", "plane", PLANE, PLANE.shape)
    load("zero", "zero", np.zeros(1), (1, 1, 1))
    for name, number in {"one": 1, "three": 3, "nine": 9}.items() if exact else ():
        load(name, name, np.float32([number]), (1,))
    getattr(builder, f"add_{layer}")(name="layer", **arguments)

    (y,) = emulate(save_spec(tmp_path / "m.mlmodel", builder.spec), feeds)

    assert y.shape == expected.shape
    np.testing.assert_allclose(y, expected, 1e-5, 1e-5)


def test_image_layers_treat_all_leading_axes_as_batch(tmp_path):
    x = noise(2, 3, 4, 4, 6)
    builder = network({"x": x.shape}, exact=True)
    builder.add_pooling(name="pool", **pool("MAX", "VALID")[1])
    (y,) = emulate(save_spec(tmp_path / "m.mlmodel", builder.spec), {"x": x})
    np.testing.assert_array_equal(y, [windows(images).max((4, 5)) for images in x])


def test_an_lstm_runs_over_a_sequence_made_inside_the_network(tmp_path):
    """The shape of Turi Create's activity classifier: a window of readings, and a carried state."""
    x, start, cell = noise(2, 3, 1, 5), noise(2, 4), noise(2, 4, seed=1)
    forward, recurrent, bias, peep = noise(4, 4, 3), noise(4, 4, 4), noise(4, 4), noise(3, 4)
    builder = network({"x": (3, 1, 5), "h": (4,), "c": (4,)}, ["y", "h_out", "c_out"])
    builder.add_permute("steps", (3, 1, 2, 0), "x", "steps")
    names = ["steps", "h", "c"], ["every", "h_out", "c_out"]
    options = {
        "peep": peep,
        "output_all": True,
        "forget_bias": True,
        "inner_activation": "SIGMOID_HARD",
    }
    builder.add_unilstm("lstm", recurrent, forward, bias, 4, 3, *names, **options)
    builder.add_inner_product("dense", PLANE[0].T, None, 4, 6, False, "every", "y")

    path = save_spec(tmp_path / "m.mlmodel", builder.spec)
    y, h_out, c_out = emulate(path, {"x": x, "h": start, "c": cell})

    def hard(x):
        return np.clip(0.2 * x + 0.5, 0, 1)

    h, c = start, cell
    for step in range(5):
        i, f, o, z = (
            x[:, :, 0, step] @ forward[g].T + h @ recurrent[g].T + bias[g] for g in range(4)
        )
        c = c * hard(f + 1 + peep[1] * c) + hard(i + peep[0] * c) * np.tanh(z)
        h = np.tanh(c) * hard(o + peep[2] * c)
        np.testing.assert_allclose(y[:, step], h @ PLANE[0], atol=1e-5)
    np.testing.assert_allclose([h_out, c_out], [h, c], atol=1e-5)
