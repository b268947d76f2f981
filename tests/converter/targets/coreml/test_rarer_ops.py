"""Suppression, deformable convolution, random draws and padding at high ranks."""

import numpy as np
import pytest
from coreml_files import ct, mb, program
from written_packages import check, emulate, noise, one_node, oracle, with_weights, write

from normfold.converter.passes.interface.options import CoreMLOptions
from normfold.runtime.formats.coreml import apple


@pytest.mark.parametrize("minimum_os", ["iOS16", "iOS17"])
@pytest.mark.parametrize(
    ("centred", "most", "least"), [(0, 2**63 - 1, 0.3), (1, 3, None), (0, 5, 2.0)]
)
def test_suppression_keeps_the_same_boxes(tmp_path, minimum_os, centred, most, least):
    proto = with_weights(
        f"""(float[2,30,4] boxes, float[2,3,30] scores) => (int64[N,3] kept) {{
            kept = NonMaxSuppression<center_point_box={centred}>(
                boxes, scores, most, overlap {", least" * bool(least)})
        }}""",
        most=[most], overlap=np.float32([0.2]), least=np.float32([least or 0]),
    )  # fmt: skip
    path = write(proto, tmp_path / "m.mlpackage", CoreMLOptions(minimum_os=minimum_os))
    feeds = {"boxes": abs(noise(2, 30, 4)), "scores": np.tanh(noise(2, 3, 30, seed=1))}
    (got,), (want,) = emulate(path, feeds), oracle(proto, feeds)
    assert len(want) < 120 and (len(want) == 0) == (least == 2)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("by_class", "least", "indices"),
    [(False, 0.2, [2, 3, -1]), (True, 0.2, [2, 0, 3]), (False, 0.95, [2, -1, -1])],
)
def test_core_ml_s_suppression_is_read_as_apple_defines_it(tmp_path, by_class, least, indices):
    """The first three boxes overlap, and the first is of another class than the other two."""
    boxes = np.float32([[[0, 0, 4, 4], [0, 1, 4, 4], [1, 0, 4, 4], [9, 9, 2, 2], [20, 9, 2, 2]]])
    scores = np.float32([[[0.8, 0], [0, 0.7], [0.1, 0.9], [0.3, 0], [0.1, 0]]])

    def build(boxes, scores):
        return mb.non_maximum_suppression(
            boxes=boxes, scores=scores, iou_threshold=0.3, score_threshold=least, max_boxes=3,
            per_class_suppression=by_class,
        )  # fmt: skip

    source = program(build, {"boxes": (1, 5, 4), "scores": (1, 5, 2)}, "iOS16")
    with apple.quiet():
        options = {"compute_precision": ct.precision.FLOAT32}
        model = ct.convert(source, minimum_deployment_target=ct.target.iOS16, **options)
        model.save(str(path := tmp_path / "m.mlpackage"))
    kept, best, found, count = emulate(path, {"boxes": boxes, "scores": scores})
    valid = np.array(indices)[:, None] >= 0
    assert (found.tolist(), count.tolist()) == ([indices], [valid.sum()])
    np.testing.assert_array_equal(kept, boxes[:, indices] * valid)
    np.testing.assert_array_equal(best, scores[:, indices] * valid)


@pytest.mark.parametrize(
    ("window", "groups", "offset_groups", "masked"),
    [
        ("pads=[1,0,2,1], strides=[2,1]", 1, 1, True),
        ("dilations=[1,2]", 2, 2, True),
        ("strides=[1,2]", 2, 1, False),
    ],
)
def test_deformable_convolution(window, groups, offset_groups, masked):
    proto = with_weights(
        f"""(float[N,4,H,W] x) => (float[N,6,A,B] y) {{
            offset = Conv<{window}>(x, o)
            mask = Conv<{window}>(x, m)
            y = DeformConv<{window}, group={groups}, offset_group={offset_groups}>(
                x, w, offset {", b, mask" * masked})
        }}""",
        o=noise(12 * offset_groups, 4, 3, 2, seed=1) / 3, w=noise(6, 4 // groups, 3, 2, seed=2),
        m=noise(6 * offset_groups, 4, 3, 2, seed=3), b=noise(6),
    )  # fmt: skip
    check(proto, (1, 4, 6, 7), (2, 4, 9, 5), tolerance=1e-4)


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        ("y = RandomNormalLike<mean=3.0, scale=2.0>(x)", 3, 2),
        ("y = RandomNormalLike<mean=3.0, scale=0.0>(x)", 3, 0),
        ("y = RandomNormal<shape=[1,4000], seed=7.0>()", 0, 1),
        ("y = RandomUniformLike<low=-1.0, high=5.0>(x)", 2, 3**0.5),
        ("y = RandomUniform<shape=[1,4000]>()", 0.5, 12**-0.5),
        ("y = Bernoulli(x)", 0.2, 0.4),
        ("i = Multinomial<sample_size=4000>(logits) y = Cast<to=1>(i)", 0.8, 0.4),
    ],
)
def test_draws_follow_their_distribution(tmp_path, draw, mean, deviation):
    text = f"(float[1,4000] x) => (float[1,4000] y) {{ {draw} }}"
    path = write(with_weights(text, logits=np.log(np.float32([[1, 4]]))), tmp_path / "m.mlpackage")
    (y,) = emulate(path, {"x": np.full((1, 4000), 0.2, np.float32)})
    assert y.shape == (1, 4000)
    np.testing.assert_allclose([y.mean(), y.std()], [mean, deviation], atol=deviation / 8)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "wrap"])
def test_padding_at_rank_six(mode):
    proto = with_weights(
        f"""(float[6,4,6] x) => (float[N] y) {{
            r = Reshape(x, six)
            p = Pad<mode="{mode}">(r, pads, value)
            y = Reshape(p, flat)
        }}""",
        six=[2, 3, 2, 2, 2, 3], pads=[0, 2, 0, 1, 0, 0, 1, 0, 0, 1, 0, 2], flat=[-1],
        value=np.float32(1.5),
    )  # fmt: skip
    check(proto, (6, 4, 6))


@pytest.mark.parametrize(
    ("scales", "attributes"),
    [
        ([2, 2], {}),
        ([1.5, 0.7], {"cubic_coeff_a": -0.5, "exclude_outside": 1}),
        ([3, 1], {"coordinate_transformation_mode": "align_corners"}),
        ([2, 4], {"coordinate_transformation_mode": "asymmetric"}),
        ([0.4, 0.5], {"antialias": 1, "exclude_outside": 1}),
        ([0.4, 0.5], {"antialias": 1, "exclude_outside": 1, "mode": "linear"}),
    ],
)
def test_cubic_and_antialiased_resizing_at_flexible_sizes(scales, attributes):
    attributes = {"mode": "cubic"} | attributes
    proto = one_node("Resize", (1, 2, None, None), None, np.float32([1, 1, *scales]), **attributes)
    check(proto, (1, 2, 5, 12), (1, 2, 11, 7))
