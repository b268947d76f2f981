import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.interface import ImageSpec, TensorSpec
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.read import read_labels, read_samples, row_names

RGB = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
GREY = RGB[..., 0]
PLANES = RGB.transpose(2, 0, 1)


def read(path, shape=("n", 3, "h", "w"), image=None, dtype=np.float32, **options):
    spec = TensorSpec("x", np.dtype(dtype), shape, image=image)
    return read_samples(path, [spec], ImageOptions(**options))["x"][...]


def write(path, pixels=RGB, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def palette_image():
    image = Image.frombytes("P", (6, 4), bytes(range(24)))
    image.putpalette(RGB.tobytes())
    return image


@pytest.mark.parametrize(
    ("name", "pixels", "expected"),
    [
        ("rgb.PNG", RGB, PLANES),
        ("rgb.bmp", RGB, PLANES),
        ("rgba.png", np.dstack([RGB, GREY | 255]), PLANES),
        ("unused_alpha.png", np.dstack([RGB, GREY & 0]), PLANES),
        ("palette.png", palette_image(), PLANES),
        ("palette.gif", palette_image(), PLANES),
        ("grey.png", GREY, [GREY] * 3),
        ("grey_alpha.png", np.dstack([GREY, GREY | 255]), [GREY] * 3),
        ("bits.png", GREY > 127, [(GREY > 127) * 255] * 3),
        ("deep.png", GREY * np.uint16(251), [GREY * 251.0 / 257] * 3),
        ("deep.tiff", GREY * np.uint16(251), [GREY * 251.0 / 257] * 3),
        ("deep.pgm", GREY * np.uint16(251), [GREY * 251.0 / 257] * 3),
        ("cmyk.tif", Image.fromarray(RGB).convert("CMYK"), PLANES),
    ],
)
def test_every_kind_of_pixel_becomes_rgb_from_0_to_1(tmp_path, name, pixels, expected):
    result = read(write(tmp_path / name, pixels))
    np.testing.assert_allclose(result, np.array([expected]) / 255, atol=1e-6)


INK = GREY > 127


def drawing(kind, shade):
    """The image and how to save it. Its hidden ground is of the ink's shade, or next to it."""
    alpha, near = INK * np.uint8(255), abs(shade - 1)
    if kind in ("RGBA", "LA"):
        return np.dstack([np.full_like(GREY, shade)] * (len(kind) - 1) + [alpha]), {}
    if kind == "P":
        image = Image.frombytes("P", (6, 4), INK.tobytes())
        image.putpalette([near] * 3 + [shade] * 3)
        return image, {"transparency": 0}
    grey = np.where(INK, shade, near).astype(np.uint8)
    if kind == "RGB":
        return np.dstack([grey] * 3), {"transparency": (near,) * 3}
    factor = 257 if kind == "I;16" else 1
    return grey * (np.uint16(257) if kind == "I;16" else 1), {"transparency": near * factor}


@pytest.mark.parametrize("shade", [0, 255])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "name", ["RGBA.png", "RGBA.tiff", "LA.png", "P.png", "P.gif", "RGB.png", "L.png", "I;16.png"]
)
def test_ink_stands_out_from_a_transparent_ground(tmp_path, name, channels, shade):
    pixels, options = drawing(name.partition(".")[0], shade)
    result = read(write(tmp_path / name, pixels, **options), (1, channels, 4, 6), scale=1)
    np.testing.assert_array_equal(result[0], [np.where(INK, shade, 255 - shade)] * channels)


def test_alpha_blends_with_white_unless_the_model_takes_it(tmp_path):
    path, alpha = write(tmp_path / "a.png", np.dstack([RGB, GREY])), GREY / 255
    np.testing.assert_allclose(
        read(path, scale=1)[0], PLANES * alpha + 255 * (1 - alpha), atol=0.51
    )
    np.testing.assert_array_equal(read(path, (1, 4, 4, 6), scale=1)[0], [*PLANES, GREY])


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint16, np.int32, np.int64])
def test_pixels_in_any_integer_type_need_a_scale(dtype):
    pixels = np.stack([0 * PLANES, PLANES]).astype(dtype)
    with pytest.raises(NormfoldError, match="--scale 1/255"):
        read(pixels)
    np.testing.assert_allclose(read(pixels, scale=1 / 255), pixels / 255, atol=1e-6)


@pytest.mark.parametrize("values", [PLANES > 127, PLANES - np.int16(128), PLANES * np.int32(9)])
def test_other_integers_are_taken_as_they_are(values):
    np.testing.assert_array_equal(read(values.astype(np.int64)), [values])


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, -1)])
def test_exif_rotation_is_undone(tmp_path, suffix, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = write(tmp_path / f"a.{suffix}", np.rot90(RGB, turns), exif=exif, lossless=True)

    np.testing.assert_allclose(read(path, scale=1), [PLANES])


def test_a_rotated_jpeg_joins_upright_ones(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    ramp = np.tile(np.arange(0, 240, 10, dtype=np.uint8), (16, 1))
    write(tmp_path / "a.jpg", ramp, quality=100)
    write(tmp_path / "b.JPEG", np.rot90(ramp), quality=100, exif=exif)

    np.testing.assert_allclose(
        read(tmp_path, scale=1), np.broadcast_to(ramp, (2, 3, 16, 24)), atol=2
    )


def test_the_layout_follows_the_input(tmp_path):
    path = write(tmp_path / "a.png")
    luma = RGB @ [0.299, 0.587, 0.114]

    np.testing.assert_allclose(read(path, (1, 4, 6, 3), scale=1), [RGB])
    np.testing.assert_allclose(read(path, (3, 4, 6), scale=1), [PLANES])
    np.testing.assert_allclose(read(path, (1, 1, 4, 6), scale=1), [[luma]], atol=0.51)
    np.testing.assert_allclose(read(path, ("n", 4, 6), scale=1), [luma], atol=0.51)
    np.testing.assert_allclose(read(path, scale=1, bgr=True), [PLANES[::-1]])
    np.testing.assert_array_equal(read(path, dtype=np.uint8), PLANES[None], strict=True)


def test_an_image_input_takes_plain_pixels_in_its_own_order(tmp_path):
    path, bgr = write(tmp_path / "a.png"), ImageSpec("BGR", (1 / 255,) * 3, (0,) * 3)

    np.testing.assert_array_equal(read(path, image=bgr), [PLANES[::-1]])
    with pytest.raises(NormfoldError, match="scales them inside the model"):
        read(path, image=bgr, mean=(0.5,))


def test_mean_and_std_go_by_channel(tmp_path):
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    expected = (RGB / 255 - mean) / std
    path = write(tmp_path / "a.png")

    result = read(path, mean=mean, std=std)
    np.testing.assert_allclose(result[0], expected.transpose(2, 0, 1), atol=1e-6)
    np.testing.assert_allclose(read(path, (1, 4, 6, 3), mean=mean, std=std)[0], expected, atol=1e-6)


def test_resizing_stretches_unless_a_shorter_side_is_given(tmp_path):
    thirds = np.repeat(np.array([[0, 100, 200]], np.uint8), 40, axis=1).repeat(20, axis=0)
    path = write(tmp_path / "a.png", thirds)

    stretched = read(path, (1, 3, 10, 30), scale=1)[0, 0]
    assert stretched.shape == (10, 30) and stretched[5, [0, 15, 29]].tolist() == [0, 100, 200]
    np.testing.assert_array_equal(read(path, (1, 3, 8, 8), scale=1, resize=10), 100)
    assert read(path, resize=10).shape == (1, 3, 10, 10)
    assert read(path, resize=(5, 7)).shape == (1, 3, 5, 7)
    assert read(path, (1, 3, 10, "w")).shape == (1, 3, 10, 60)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, r"differ in size \('a.png' is 4x6 and 'b.png' is 2x6\).*--resize"),
        ({"shape": (1, 3, 8, 8), "resize": 4}, "model takes 8x8"),
        ({"resize": 4, "mean": (0.5, 0.5)}, "--mean has 2 values"),
        ({"resize": 4, "mean": (123.7, 116.3, 103.5)}, "--scale 1"),
        ({"std": (0.0,)}, "only --mean may be 0"),
        ({"resize": 10**6}, "beyond the limit"),
        ({"shape": (1, 24)}, "not an image"),
    ],
)
def test_settings_that_cannot_work_are_refused(tmp_path, arguments, cause):
    write(tmp_path / "a.png")
    write(tmp_path / "b.png", RGB[:2])
    with pytest.raises(NormfoldError, match=cause):
        read(tmp_path, **arguments)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_a_truncated_image_is_named(tmp_path, suffix):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    path = write(tmp_path / f"cut.{suffix}", noise)
    path.write_bytes(path.read_bytes()[:1500])

    with pytest.raises(NormfoldError, match=rf"cut\.{suffix}.*truncated"):
        read(tmp_path)


@pytest.mark.parametrize("side", [13_000, 60_000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side):
    png = bytearray(write(tmp_path / "a.png").read_bytes())
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    (tmp_path / "a.png").write_bytes(png)
    jpeg = bytearray(write(tmp_path / "a.jpg").read_bytes())
    frame = jpeg.index(b"\xff\xc0")
    jpeg[frame + 5 : frame + 9] = struct.pack(">HH", side, side)
    (tmp_path / "a.jpg").write_bytes(jpeg)

    for name in ("a.png", "a.jpg"):
        with pytest.raises(NormfoldError, match="beyond the limit of 160,000,000"):
            read(tmp_path / name, (1, 3, 4, 6))


def test_class_folders_give_labels_and_strays_are_passed_over(tmp_path):
    for shade, name in enumerate(["cat/1.PNG", "cat/more/2.png", "fox/0.png"]):
        write(tmp_path / name, np.full((2, 2), shade, np.uint8))
    (tmp_path / "dog").mkdir()
    write(tmp_path / ".ipynb_checkpoints" / "a.png")
    write(tmp_path / "__MACOSX" / "a.png")
    for stray in ("cat/._1.PNG", "cat/Thumbs.db", ".DS_Store", "README.txt", "labels.npy"):
        (tmp_path / stray).write_bytes(b"\0\5\26\7")
    (tmp_path / "fox" / "loop").symlink_to(tmp_path)

    samples = read_samples(tmp_path, [TensorSpec("x", np.dtype(np.uint8), ("n", 1, 2, 2))])
    labels, folders = read_labels(tmp_path, None)

    assert row_names(samples) == ["cat/1.PNG", "cat/more/2.png", "fox/0.png"]
    assert samples["x"][np.array([2, 0, 1])][:, 0, 0, 0].tolist() == [2, 0, 1]
    assert (labels.tolist(), folders.outputs) == ([0, 0, 2], {"cat": 0, "dog": 1, "fox": 2})
    assert read_labels(tmp_path, None, ["fox", "hen", "cat"])[0].tolist() == [2, 2, 0]
    with pytest.raises(NormfoldError, match=r"'fox' .* not one of the classes"):
        read_labels(tmp_path, None, ["cat", "hen"])
    with pytest.raises(NormfoldError, match="More than one class is named 'fox'"):
        read_labels(tmp_path, None, ["fox", "cat", "fox"])


def test_numbered_folders_are_their_numbers(tmp_path):
    for name in ("10/a.png", "2/a.png"):
        write(tmp_path / name)
    assert read_labels(tmp_path, None)[0].tolist() == [10, 2]


def test_folders_that_would_lose_samples_are_refused(tmp_path):
    with pytest.raises(NormfoldError, match="holds no images"):
        read(tmp_path)
    write(tmp_path / "cat" / "a.png")
    write(tmp_path / "loose.png")
    with pytest.raises(NormfoldError, match=r"loose\.png' has no label"):
        read_labels(tmp_path, None)
    (tmp_path / "IMG_1.HEIC").write_bytes(b"photo")
    with pytest.raises(NormfoldError, match=r"IMG_1\.HEIC.*JPEG"):
        read(tmp_path)
