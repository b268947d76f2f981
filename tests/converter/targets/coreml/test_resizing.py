import itertools

import numpy as np
import pytest
from written_packages import check, one_node, parse

from normfold.converter.targets.coreml.ops import resizing

TRANSFORMS = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
SEEDS = range(24)


def resize(shape, scales=None, sizes=None, transform="half_pixel", **attributes):
    scales = None if scales is None else np.float32(scales)
    given = [scales] if sizes is None else [None, np.int64(sizes)]
    return one_node(
        "Resize", shape, None, *given, coordinate_transformation_mode=transform, **attributes
    )


def random_mode(rng, modes):
    mode = {"mode": rng.choice(modes), "transform": rng.choice(TRANSFORMS)}
    return mode | ({"nearest_mode": rng.choice(ROUNDINGS)} if mode["mode"] == "nearest" else {})


@pytest.mark.parametrize("seed", SEEDS)
def test_any_mode_at_fixed_sizes(seed):
    rng = np.random.default_rng(seed)
    count = int(rng.integers(1, 4))
    mode = random_mode(rng, ["nearest", "linear", "cubic"] if count == 2 else ["nearest", "linear"])
    if count == 1 and mode["mode"] == "linear":  # ONNX Runtime takes rank 3 for a volume.
        count = 2
    shape = (1, 2, *rng.integers(3, 9, count).tolist())
    if seed % 2:
        model = resize(shape, [1, 1, *rng.choice([0.5, 0.7, 1.5, 2, 3], count)], **mode)
    else:
        model = resize(shape, sizes=[1, 2, *rng.integers(1, 20, count)], **mode)
    check(model, shape)


@pytest.mark.parametrize("seed", SEEDS)
def test_any_mode_at_flexible_sizes(seed):
    rng = np.random.default_rng(seed)
    mode, declared = random_mode(rng, ["nearest", "linear"]), (1, 2, None, None)
    if seed % 2:
        model = resize(declared, [1, 1, *rng.choice([0.5, 1.5, 2, 3], 2)], **mode)
    else:
        model = resize(declared, sizes=[1, 2, *rng.integers(1, 20, 2)], **mode)
    check(model, (1, 2, 4, 9), (1, 2, 7, 5), (1, 2, 12, 6))


@pytest.mark.parametrize(
    ("mode", "transform", "size", "op"),
    [
        ("nearest", "asymmetric", [8, 15], "upsample_nearest_neighbor"),
        ("linear", "half_pixel", [8, 10], "upsample_bilinear"),
        ("linear", "align_corners", [8, 5], "upsample_bilinear"),
        ("linear", "pytorch_half_pixel", [7, 3], "resize_bilinear"),
        ("linear", "asymmetric", [8, 10], "resize_bilinear"),
    ],
)
def test_usual_resizes_are_one_op_of_core_ml(mode, transform, size, op):
    model = resize((1, 2, 4, 5), None, [1, 2, *size], transform, mode=mode, nearest_mode="floor")
    assert check(model, (1, 2, 4, 5)) == [op]


def test_a_whole_scale_stays_one_op_at_flexible_sizes():
    model = resize((1, 2, None, None), [1, 1, 2, 2], mode="linear")
    assert check(model, (1, 2, 4, 5), (1, 2, 9, 3)) == ["upsample_bilinear"]


def test_channels_last():
    ops = check(resize((1, 4, 5, 3), [1, 2, 2, 1], mode="linear"), (1, 4, 5, 3))
    assert ops == ["transpose", "upsample_bilinear", "transpose"]


def test_a_long_axis_is_gathered_rather_than_multiplied_by_a_huge_matrix(monkeypatch):
    monkeypatch.setattr(resizing, "_MAX_MATRIX_ELEMENTS", 10)
    ops = check(resize((1, 2, 6, 5), [1, 1, 1.7, 2], mode="cubic"), (1, 2, 6, 5))
    assert "gather" in ops and "matmul" not in ops


TO_OTHERS_SIZE = """(float[1,2,h,w] x) => (float[1,2,h,w] y) {{
    small = AveragePool<kernel_shape = [3, 3], strides = [3, 3]>(x)
    head = Shape<end = 2>(small)
    tail = Shape<start = 2>(x)
    sizes = Concat<axis = 0>(head, tail)
    y = Resize<mode = "{}">(small, , , sizes) }}"""


@pytest.mark.parametrize(
    ("mode", "os"), list(itertools.product(["linear", "nearest"], ["iOS15", "iOS17"]))
)
def test_resize_to_the_flexible_size_of_another_tensor(mode, os):
    check(parse(TO_OTHERS_SIZE.format(mode)), (1, 2, 9, 13), (1, 2, 17, 8), minimum_os=os)


def test_cubic_to_the_flexible_size_of_another_tensor():
    check(parse(TO_OTHERS_SIZE.format("cubic")), (1, 2, 9, 13), (1, 2, 17, 8))
