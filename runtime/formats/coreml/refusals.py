"""Collects everything in a model that cannot be read, so that one error names it all."""

import contextlib
from collections.abc import Iterator

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.formats.coreml.builder import Unreadable

_NAMES_SHOWN = 3

_MALFORMED = (ArithmeticError, LookupError, NormfoldError, TypeError, ValueError)
"""What a reading raises when a file's parameters contradict each other."""


class Refusals:
    def __init__(self) -> None:
        self._names: dict[str, list[str]] = {}

    def add(self, what: str, name: str) -> None:
        self._names.setdefault(what, []).append(name)

    @contextlib.contextmanager
    def reading(self, kind: str, name: str) -> Iterator[None]:
        """Note an unsupported op and carry on; stop at one that contradicts itself."""
        try:
            yield
        except Unreadable as error:
            self.add(f"{kind} {error}".rstrip(), name)
        except _MALFORMED as error:
            self.check()  # An op that was skipped may be the cause.
            reason = " ".join(str(error).split()).rstrip(".")
            raise NormfoldError(f"Its {kind} '{name}' is invalid: {reason}.") from error

    def check(self) -> None:
        if not self._names:
            return
        lines = []
        for what, names in self._names.items():
            shown = ", ".join(f"'{name}'" for name in names[:_NAMES_SHOWN])
            more = len(names) - _NAMES_SHOWN
            lines.append(f"  {what}: {shown}" + (f" and {more} more" if more > 0 else ""))
        raise NormfoldError(
            "These parts are not supported:\n"
            + "\n".join(lines)
            + "\nStart from the model that this file was converted from, if you have it."
        )
