"""Versioned JSON: the form of everything that normfold stores in a file's metadata."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from normfold.runtime.base.errors import NormfoldError

T = TypeVar("T")


@dataclass(frozen=True)
class Record:
    """One stored format. `version` is the one that is written; all up to it are read."""

    key: str
    version: int

    def dump(self, fields: Mapping[str, Any]) -> dict[str, str]:
        """The entry to add to the metadata."""
        return {self.key: json.dumps({"version": self.version, **fields}, separators=(",", ":"))}

    def load(self, metadata: Mapping[str, str], build: Callable[[dict[str, Any]], T]) -> T | None:
        """What `build` makes of the fields, `version` among them; None if there is no record.

        Whatever `build` trips over counts as damage.
        """
        if (text := metadata.get(self.key)) is None:
            return None
        try:
            fields = json.loads(text)
            if fields["version"] > self.version:
                raise NormfoldError(
                    f"A newer normfold wrote the '{self.key}' metadata; upgrade to read it."
                )
            return build(fields)
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise NormfoldError(f"The '{self.key}' metadata is damaged.") from error
