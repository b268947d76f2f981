"""Image files as rows for a model input. Each is decoded when its row is read."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.file_kinds import check_file, parsing
from normfold.runtime.base.limits import MAX_PIXELS, check_limit
from normfold.runtime.base.types import Array
from normfold.runtime.graph.interface import ImageRecipe, TensorSpec
from normfold.runtime.samples.fitting import channel_axis, normalised, typed
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.rows import Indices, LazyRows, with_row_shape

Picture = Path | Image.Image

# Named, because some of Pillow's other decoders start a program (EPS starts Ghostscript).
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_QUARTER_TURNS = (5, 6, 7, 8)  # The EXIF orientations that swap height and width.
_LIGHT_INK = 224  # Of 255. Ink that is lighter on average would be all but lost on white.


@dataclass(frozen=True)
class _Target:
    channels: int
    height: int
    width: int
    interpolation: str


def image_rows(
    pictures: Sequence[Picture],
    names: Sequence[str] | None,
    spec: TensorSpec,
    options: ImageOptions,
    what: str,
) -> LazyRows:
    """The pictures as samples for `spec`. `names` are for the rows, and `what` for all of them."""
    options, interpolation = options.or_recorded(spec), (spec.recipe or ImageRecipe()).interpolation
    axis = channel_axis(spec)
    channels, height, width, planar = _wanted(spec, axis, what)
    target = _Target(channels, *_size(pictures, options.resize, height, width, what), interpolation)
    swap = spec.image.layout == "BGR" if spec.image else options.bgr
    order = [2, 1, 0, 3][:channels] if swap and channels >= 3 else slice(None)
    sides = (target.height, target.width)
    row_shape = (*sides, channels) if axis == -1 else (channels, *sides)

    def fetch(picked: Indices) -> Array:
        result = np.empty((len(picked), *row_shape), np.float32)
        for slot, row in enumerate(picked):
            pixels = _decode(pictures[row], target, options.resize)[..., order]
            result[slot] = np.moveaxis(pixels, -1, axis)
        return np.rint(result) if spec.dtype.kind in "iu" else result

    rows = LazyRows((len(pictures), *row_shape), np.dtype(np.float32), fetch, names, True)
    takes_pixels = spec.image is not None or spec.dtype.kind in "iu"
    if options.scale is None and not takes_pixels and max(options.mean or [0]) > 1:
        raise NormfoldError(
            "--mean is above 1, but pixels are first scaled to between 0 and 1; "
            "add --scale 1 if --mean and --std count from 0 to 255."
        )
    if options.normalises or not takes_pixels:
        rows = normalised(rows, spec, options, default_scale=1.0 if takes_pixels else 1 / 255)
    return typed(with_row_shape(rows, sides) if planar else rows, spec, what)


def _wanted(spec: TensorSpec, axis: int, what: str) -> tuple[int, int | None, int | None, bool]:
    """Channels, height and width (None if free), and whether the channel axis is left out."""
    sizes = [size if isinstance(size, int) else None for size in spec.shape or [None] * 4]
    if len(sizes) >= 3 and all(size == 1 for size in sizes[1:-3]):
        channels, (height, width) = sizes[axis], sizes[-3:-1] if axis == -1 else sizes[-2:]
        batched = len(sizes) == 3 and axis == -3 and channels in (None, 1)
        if batched and spec.image is None:
            return 1, height, width, True
        if channels is None or channels in _MODES:
            return channels or 3, height, width, False
    raise NormfoldError(
        f"{what} holds images, but the model takes {spec}, which is not an image of 1, 3 or 4 "
        "channels; give it arrays in a .npz file."
    )


def _size(
    pictures: Sequence[Picture],
    resize: int | tuple[int, int] | None,
    height: int | None,
    width: int | None,
    what: str,
) -> tuple[int, int]:
    """The one height and width that all the images end with."""
    if resize is not None:
        sides = (resize, resize) if isinstance(resize, int) else resize
        return height or sides[0], width or sides[1]
    if height and width:
        return height, width
    first_of_size: dict[tuple[int, int], str] = {}
    for index, picture in enumerate(pictures):
        name = f"'{picture.name}'" if isinstance(picture, Path) else f"number {index}"
        with _opened(picture) as image:
            turned = image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS
            # Pillow states the size of a TIFF as it will be once turned.
            h, w = image.size if turned and image.format != "TIFF" else image.size[::-1]
        zoom = (
            height / h if height else width / w if width else 1
        )  # One fixed side keeps the shape.
        first_of_size.setdefault((max(round(h * zoom), 1), max(round(w * zoom), 1)), name)
        if len(first_of_size) > 1:
            found = " and ".join(f"{n} is {s[0]}x{s[1]}" for s, n in first_of_size.items())
            raise NormfoldError(
                f"The images in {what} differ in size ({found}); choose one with --resize H,W."
            )
    return next(iter(first_of_size))


def _name(picture: Picture) -> str:
    return f"'{picture}'" if isinstance(picture, Path) else "an image"


@contextmanager
def _opened(path: Picture) -> Iterator[Image.Image]:
    if isinstance(path, Image.Image):
        yield path.copy()  # It may be turned in place.
        return
    check_file(path)
    with parsing(path, "an image", "image"), warnings.catch_warnings(action="ignore"):
        try:
            image = Image.open(path, formats=_FORMATS)
        except Image.DecompressionBombError as error:
            raise NormfoldError(
                f"'{path}' is beyond the limit of {MAX_PIXELS:,} pixels."
            ) from error
        with image:
            check_limit(f"'{path}'", image.width * image.height, "pixels", MAX_PIXELS)
            yield image


def upright(path: Picture, channels: int) -> Image.Image:
    """The whole picture, turned as its EXIF data say. Sixteen-bit grey has the mode F."""
    with _opened(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "F" or image.mode.startswith("I"):
            return _deep_grey(image, _name(path))
        if image.has_transparency_data and channels < 4:
            return _without_alpha(image.convert("RGBA")).convert(_MODES[channels])
        return image.convert(_MODES[channels])


def _decode(path: Picture, target: _Target, resize: int | tuple[int, int] | None) -> Array:
    """Pixels from 0 to 255, upright and channels last."""
    plain = upright(path, target.channels)
    pixels = np.atleast_3d(
        framed(plain, target.height, target.width, resize, target.interpolation, _name(path))
    )
    if pixels.shape[-1] < target.channels:
        pixels = pixels.repeat(target.channels, axis=-1)
        pixels[..., 3:] = 255
    return pixels


def _without_alpha(image: Image.Image) -> Image.Image:
    """Dropping alpha would lose a drawing, whose ink and ground often have the same colour."""
    grey, alpha = np.asarray(image.convert("L")), np.asarray(image.getchannel("A"))
    if not alpha.any() and grey.min() < grey.max():  # Its writer left the channel unused.
        return image
    ground = Image.new("RGBA", image.size, (*[_ground(grey, alpha)] * 3, 255))
    return Image.alpha_composite(ground, image)


def _ground(grey: Array, alpha: Array) -> int:
    """The shade to put behind a picture: white, or black behind white ink."""
    ink = np.einsum("ij,ij", grey, alpha, dtype=np.float64)
    return 0 if ink > _LIGHT_INK * alpha.sum(dtype=np.float64) else 255


def _deep_grey(image: Image.Image, what: str) -> Image.Image:
    """Sixteen bits as fractions of eight; Pillow's own conversion would clip them at 255."""
    values = np.asarray(image)
    if image.mode == "F" or values.min() < 0 or values.max() > 65535:
        raise NormfoldError(
            f"{what} has 32-bit pixels, whose range is unknown; save its values as a .npy array."
        )
    grey = values.astype(np.float32) / np.float32(257)
    if (key := image.info.get("transparency")) is not None:
        grey[values == key] = _ground(grey, values != key)
    return Image.fromarray(grey)


def frame(
    image: Image.Image, height: int, width: int, resize: int | tuple[int, int] | None
) -> tuple[int, int, int, int]:
    """The height and width that a picture is resized to, then the top and left of its crop."""
    if isinstance(resize, int):
        shorter = min(image.size)
        down, across = image.height * resize // shorter, image.width * resize // shorter
    else:
        down, across = resize or (height, width)
    return down, across, round((down - height) / 2), round((across - width) / 2)


def framed(
    image: Image.Image,
    height: int,
    width: int,
    resize: int | tuple[int, int] | None,
    interpolation: str,
    what: str,
) -> Array:
    """Resize, then crop `height` by `width` about the centre, rounding as torchvision does."""
    down, across, top, left = frame(image, height, width, resize)
    if down < height or across < width:
        raise NormfoldError(
            f"--resize makes {what} {down}x{across}, but the model takes {height}x{width}."
        )
    check_limit(f"{what}, once resized,", down * across, "pixels", MAX_PIXELS)
    resized = image.resize((across, down), Image.Resampling[interpolation.upper()])
    return np.asarray(resized.crop((left, top, left + width, top + height)))
