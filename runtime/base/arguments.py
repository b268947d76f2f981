"""Checks of the arguments that Python callers give."""

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import REAL


def require_whole(least: int, **settings: object) -> None:
    for name, value in settings.items():
        if not isinstance(value, int | np.integer) or int(value) < least:
            raise NormfoldError(
                f"{name} must be a whole number of at least {least}, got {value!r}."
            )


def require_fraction(**settings: float) -> None:
    for name, value in settings.items():
        if not (isinstance(value, REAL) and 0 <= value < 1):
            raise NormfoldError(f"{name} must be at least 0 and below 1, got {value!r}.")


def require_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise NormfoldError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}.")
