"""How images become the numbers that a model takes."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.limits import MAX_PIXELS, check_limit

if TYPE_CHECKING:  # The command line builds these options without loading NumPy.
    from normfold.runtime.graph.interface import TensorSpec


@dataclass(frozen=True)
class ImageOptions:
    """value = (pixel * scale - mean) / std, after resizing; `mean` and `std` go by channel.

    `resize` is a height and width, or one number for the shorter side; what then exceeds the
    model's size is cropped about the centre. Without it, images are stretched to the model's size.
    `scale` defaults to 1/255 for image files, and arrays are left as they are unless told.
    """

    resize: int | tuple[int, int] | None = None
    scale: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    bgr: bool = False

    def __post_init__(self) -> None:
        if self.resize is not None:
            sides = (self.resize,) * 2 if isinstance(self.resize, int) else self.resize
            if len(sides) != 2 or min(sides) < 1:
                raise NormfoldError("--resize takes one or two positive sizes: 256, or 224,224.")
            check_limit("The size given to --resize", math.prod(sides), "pixels", MAX_PIXELS)
        factors = (*(self.std or ()), 1.0 if self.scale is None else self.scale)
        if 0 in factors or not all(map(math.isfinite, (*factors, *(self.mean or ())))):
            raise NormfoldError(
                "--scale, --mean and --std must be finite, and only --mean may be 0."
            )

    @property
    def normalises(self) -> bool:
        return (self.scale, self.mean, self.std) != (None, None, None)

    def or_recorded(self, spec: "TensorSpec") -> "ImageOptions":
        """For pictures: the input's recipe fills in the resizing, and the scaling, if not given."""
        if (recipe := spec.recipe) is None:
            return self
        filled = replace(self, resize=self.resize or recipe.resize)
        if self.normalises or spec.image is not None:
            return filled
        return ImageOptions(
            filled.resize, recipe.scale, recipe.mean, recipe.std, self.bgr or recipe.bgr
        )
