"""What a user asks of compression, and what a format can store."""

import numbers
import re
from dataclasses import dataclass

from normfold.runtime.base.errors import NormfoldError

WIDTHS = (2, 3, 4, 6, 8)
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@dataclass(frozen=True)
class Compression:
    """`max_size` is in bytes, and is for the whole file or package."""

    bits: int | None = None
    max_size: int | None = None
    int8: bool = False

    def __post_init__(self) -> None:
        if self.bits is not None and not (
            isinstance(self.bits, numbers.Integral) and self.bits in WIDTHS
        ):
            raise NormfoldError(f"--bits is 2, 3, 4, 6 or 8, not {self.bits!r}.")
        if len(self.flags) > 1:
            first, second = self.flags[:2]
            raise NormfoldError(f"{first} and {second} both set the weights' widths; give one.")

    @property
    def flags(self) -> list[str]:
        given = {"--bits": self.bits, "--max-size": self.max_size, "--int8": self.int8}
        return [flag for flag, value in given.items() if value]


@dataclass(frozen=True)
class Packing:
    """What a file can hold."""

    widths: tuple[int, ...] = WIDTHS
    layer_bytes: int = 0
    """About what the description of a layer's palette takes. That of 8-bit codes takes half."""
    integer_biases: bool = False
    """Whether a layer that computes in integers wants its bias as int32."""


def size_in_bytes(size: int | str) -> int:
    """Of a number of bytes, or of text such as "5MB" or "1.5 MiB"."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d*)?|\.\d+) *((?:[kmg]i?)?)b?", str(size).strip().lower())
    if found is None or (count := int(float(found[1]) * _UNITS[found[2]])) < 1:
        raise NormfoldError(f"--max-size is a size such as 5MB or 800kB, not {size!r}.")
    return count
