"""Type aliases that all folders use."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

REAL = (int, float, np.integer, np.floating)
"""What `isinstance` accepts as a number in a setting."""

Array = NDArray[Any]
Tensors = Mapping[str, Array]

Runner = Callable[[Tensors], dict[str, Array]]
"""One run of a model: named inputs to named outputs."""

Progress = Callable[[int, int], None]
"""Called with the samples done and their total."""


class Rows(Protocol):
    """Samples stacked on the first axis, which may still be on disk. An array is one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Any, /) -> Any:
        """An array of the rows picked by a slice or an array of indices; `...` picks all."""


Samples = Mapping[str, Rows]
