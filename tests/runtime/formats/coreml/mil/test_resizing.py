"""Sampling grids against the worked examples and formulas in Apple's op definitions."""

import numpy as np
import pytest
from coreml_files import emulate, mb, noise, save_program

RAMP = np.float32([[[[0, 1]]]])
LINEAR = {
    "DEFAULT": [0, 0.4, 0.8, 1, 1],
    "STRICT_ALIGN_CORNERS": [0, 0.25, 0.5, 0.75, 1],
    "ALIGN_CORNERS": [0, 0.25, 0.5, 0.75, 1],
    "OFFSET_CORNERS": [0.1, 0.3, 0.5, 0.7, 0.9],
    "UNALIGN_CORNERS": [0, 0.1, 0.5, 0.9, 1],
}


def results(tmp_path, build, x, **others):
    feeds = {"x": x, **others}
    return [y.ravel() for y in emulate(save_program(tmp_path / "m.mlpackage", build, feeds), feeds)]


def test_bilinear_grids(tmp_path):
    def build(x, shape):
        wider = {"x": x, "scale_factor_height": 1.0, "scale_factor_width": 2.7}  # 5.4 becomes 5.
        return [
            *(mb.resize_bilinear(x=x, target_size_width=5, sampling_mode=m) for m in LINEAR),
            mb.resize_bilinear(x=x, sampling_mode="ALIGN_CORNERS"),
            mb.resize_bilinear(x=x, sampling_mode="STRICT_ALIGN_CORNERS"),
            mb.resize(x=x, shape=shape, resized_dims=np.uint32(2)),
            mb.upsample_bilinear(**wider),
            mb.upsample_bilinear(**wider, align_corners=False),
            mb.upsample_bilinear(**wider, align_corners=False, half_pixel_centers=False),
        ]

    others = ["DEFAULT", "ALIGN_CORNERS", "UNALIGN_CORNERS", "DEFAULT"]
    expected = [*LINEAR.values(), [0.5], [0], *(LINEAR[mode] for mode in others)]
    for got, wanted in zip(
        results(tmp_path, build, RAMP, shape=np.int32([9, 0, 5])), expected, strict=True
    ):
        np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_the_two_nearest_rules(tmp_path):
    def build(x):
        return [
            mb.upsample_nearest_neighbor(x=x, scale_factor_height=1.0, scale_factor_width=1.5),
            mb.resize_nearest_neighbor(x=x, target_size_height=1, target_size_width=3),
        ]

    assert [y.tolist() for y in results(tmp_path, build, RAMP)] == [[0, 0, 1], [0, 1, 1]]


@pytest.mark.parametrize(
    ("padding", "expected"),
    [
        ("constant", [9, 9, 1, 2, 3, 9, 9]),
        ("border", [1, 1, 1, 2, 3, 3, 3]),
        ("reflection", [3, 2, 1, 2, 3, 2, 1]),
        ("symmetric", [2, 1, 1, 2, 3, 3, 2]),
    ],
)
def test_resample_outside_the_image(tmp_path, padding, expected):
    pixels = np.stack([np.arange(-2, 5), np.zeros(7)], -1).astype(np.float32)[None, None]
    forms = {
        "unnormalized": pixels,
        "normalized_zero_to_one": pixels / np.float32([2, 1]),
        "normalized_minus_one_to_one": pixels - 1,
    }

    def build(x):
        options = {"sampling_mode": "bilinear", "padding_mode": padding, "padding_value": 9.0}
        return [
            mb.resample(x=x, coordinates=grid, coordinates_mode=mode, align_corners=True, **options)
            for mode, grid in forms.items()
        ]

    for got in results(tmp_path, build, np.float32([[[[1, 2, 3], [4, 5, 6]]]])):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_affine_can_mirror_and_transpose(tmp_path):
    def build(x):
        return mb.affine(
            x=x,
            transform_matrix=np.float32([[0, -1, 0, 1, 0, 0]]),
            output_height=4,
            output_width=3,
            sampling_mode="bilinear",
            padding_mode="constant",
            padding_value=0.0,
            coordinates_mode="normalized_minus_one_to_one",
            align_corners=True,
        )

    x = noise(2, 2, 3, 4)
    np.testing.assert_allclose(
        results(tmp_path, build, x)[0], np.rot90(x, axes=(2, 3)).ravel(), atol=1e-5
    )
