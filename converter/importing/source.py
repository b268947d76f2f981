"""Whatever `convert` is given, as an IR model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from normfold.converter.importing.options import ImportOptions
from normfold.runtime.interface import Array, Tensors
from normfold.runtime.models import read_model


@dataclass(frozen=True)
class Source:
    """`reference` runs the source in its own framework, where it has one."""

    model: ir.Model
    notes: list[str] = field(default_factory=list)
    reference: Callable[[Tensors], dict[str, Array]] | None = None


def open_source(source: Any, options: ImportOptions, shapes: Mapping[str, Sequence[int]]) -> Source:
    return Source(read_model(Path(source)))
