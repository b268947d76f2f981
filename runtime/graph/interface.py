"""What a model takes and returns, whatever format it was read from.

Facts that ONNX has no field for (image inputs, class names, a second name) travel in the
metadata of the IR model, so that they survive every pass.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.record import Record
from normfold.runtime.graph.features import PixelLayout, read_features

IMAGE_KEY = "normfold.image"
ALIAS_KEY = "normfold.alias"
FORMER_KEY = "normfold.former"  # The name before --rename, which is not saved.
CLASSES_KEY = "normfold.classes"
RECIPE = Record("normfold.recipe", 1)

INTERPOLATIONS = ("bilinear", "bicubic", "lanczos", "nearest")


@dataclass(frozen=True)
class ImageSpec:
    """An input that takes pixels from 0 to 255, channels first, in the order of `layout`.

    The model itself computes `pixels * scale + bias`, with one scale and bias a channel.
    """

    layout: PixelLayout
    scale: tuple[float, ...]
    bias: tuple[float, ...]


@dataclass(frozen=True)
class ImageRecipe:
    """How a picture of any size becomes a model's input, as the model's file records it.

    The fields mean what those of `ImageOptions` do. An image input scales its own pixels.
    """

    resize: int | tuple[int, int] | None = None
    interpolation: str = "bilinear"
    scale: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool = False

    def zoomed(self, down: float, across: float) -> "ImageRecipe":
        """For an input that is larger by these factors."""
        if isinstance(self.resize, tuple):
            return replace(
                self, resize=(round(self.resize[0] * down), round(self.resize[1] * across))
            )
        return replace(self, resize=self.resize and round(self.resize * max(down, across)))


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. A size is a number, a name or None; a shape of None has no known rank.

    `alias` is the name in the saved file, where the format forbade the original one. An input
    with a `default` is optional, and is filled with that number if it is left out.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None
    alias: str | None = None
    image: ImageSpec | None = None
    recipe: ImageRecipe | None = None
    default: float | None = None

    @property
    def is_static(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype} {format_shape(self.shape)}"


def format_shape(shape: Sequence[int | str | None] | None) -> str:
    if shape is None:
        return "(any shape)"
    return "[" + ", ".join("?" if size is None else str(size) for size in shape) + "]"


def shape_fits(shape: Sequence[int], wanted: Sequence[int | str | None] | None) -> bool:
    """Whether a shape has the wanted rank and fixed sizes. None wants any shape."""
    if wanted is None:
        return True
    return len(shape) == len(wanted) and all(
        size == want for size, want in zip(shape, wanted, strict=True) if isinstance(want, int)
    )


def describe(value: ir.Value) -> TensorSpec:
    assert value.name is not None
    if not isinstance(value.type, ir.TensorType):
        raise NormfoldError(f"'{value.name}' is not a tensor; models must take and return tensors.")
    shape = None if value.shape is None else tuple(_size(dim) for dim in value.shape)
    image = None
    if (text := value.metadata_props.get(IMAGE_KEY)) is not None:
        facts = json.loads(text)
        image = ImageSpec(facts["layout"], tuple(facts["scale"]), tuple(facts["bias"]))
    alias = value.metadata_props.get(ALIAS_KEY, value.metadata_props.get(FORMER_KEY))
    return TensorSpec(value.name, value.type.dtype.numpy(), shape, alias, image)


def _size(dim: int | ir.SymbolicDim) -> int | str | None:
    if isinstance(dim, int):
        return dim if dim >= 0 else None  # Paddle writes -1 for a dynamic size.
    return dim.value if dim.value not in ("", "?") else None


def input_specs(model: ir.Model) -> list[TensorSpec]:
    """The inputs that must be fed."""
    specs = [describe(value) for value in model.graph.inputs if not value.is_initializer()]
    defaults = read_features(model).defaults
    specs = [replace(spec, default=defaults.get(spec.name)) for spec in specs]
    if len(specs) == 1:
        return [replace(specs[0], recipe=RECIPE.load(model.metadata_props, _recipe))]
    return specs


def _recipe(fields: dict[str, Any]) -> ImageRecipe:
    resize, scale = fields["resize"], fields["scale"]
    mean, std = (fields[key] and tuple(map(float, fields[key])) for key in ("mean", "std"))
    return ImageRecipe(
        (int(resize[0]), int(resize[1])) if isinstance(resize, list) else resize and int(resize),
        INTERPOLATIONS[INTERPOLATIONS.index(fields["interpolation"])],
        scale and float(scale),
        mean,
        std,
        bool(fields["bgr"]),
    )


def mark_recipe(model: ir.Model, recipe: ImageRecipe) -> None:
    model.metadata_props.update(RECIPE.dump(asdict(recipe)))


def output_specs(model: ir.Model) -> list[TensorSpec]:
    """An image output has pixels from 0 to 255."""
    specs = [describe(value) for value in model.graph.outputs]
    for name, layout in read_features(model).pictures.items():
        channels = 1 if layout == "GRAYSCALE" else 3
        image = ImageSpec(layout, (1.0,) * channels, (0.0,) * channels)
        specs = [replace(spec, image=image) if spec.name == name else spec for spec in specs]
    return specs


def mark_image(value: ir.Value, image: ImageSpec) -> None:
    value.metadata_props[IMAGE_KEY] = json.dumps(asdict(image))


def class_names(model: ir.Model) -> list[str] | list[int] | None:
    text = model.metadata_props.get(CLASSES_KEY)
    return None if text is None else list(json.loads(text))


def mark_classes(model: ir.Model, names: Sequence[str] | Sequence[int]) -> None:
    model.metadata_props[CLASSES_KEY] = json.dumps(list(names))
