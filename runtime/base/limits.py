"""The largest input that normfold accepts. Each limit is far above any real model, so that a file
beyond one is damaged or hostile, and is refused before memory is set aside for it."""

import math
from collections.abc import Sequence

from normfold.runtime.base.errors import NormfoldError

MAX_ELEMENTS = 2**32
"""Numbers in one tensor."""

MAX_INPUT_ELEMENTS = 2**29
"""Numbers in one model input, which a check has to fill, or in one sample."""

MAX_CHANNELS = 2**24
"""Channels of one norm in a checkpoint."""

MAX_RANK = 32
"""Axes of one tensor."""

MAX_NODES = 1_000_000
"""Nodes in a model, counting subgraphs and every call of a function."""

MAX_NESTING = 24
"""Levels of subgraphs and function calls."""

MAX_PIXELS = 160_000_000
"""Pixels in one image."""

MAX_TEXT_BYTES = 2**26
"""Bytes in a class-name file, or in the JSON that describes a checkpoint."""


def check_limit(what: str, count: int, unit: str, limit: int) -> None:
    if count > limit:
        raise NormfoldError(f"{what} has {count:,} {unit}, beyond the limit of {limit:,}.")


def check_shape(what: str, shape: Sequence[object], limit: int = MAX_ELEMENTS) -> None:
    """Refuse a shape beyond the limits. Sizes that are not numbers count as 1."""
    check_limit(what, len(shape), "axes", MAX_RANK)
    sizes = [size for size in shape if isinstance(size, int)]
    if any(size < 0 for size in sizes):
        raise NormfoldError(f"{what} has a negative size: {sizes}.")
    check_limit(what, math.prod(max(size, 1) for size in sizes), "elements", limit)
