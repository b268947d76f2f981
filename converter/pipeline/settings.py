"""All that a user can say about a job's outputs, as one value from the command line to the writer.

A new flag is a field here, and an option in `cli/options/outputs.py`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Literal, TypedDict, TypeVar

from numpy.typing import ArrayLike

from normfold.converter.parity.comparison import Tolerance
from normfold.converter.passes.compress.options import Compression, size_in_bytes
from normfold.converter.passes.interface.options import CoreMLOptions, SizeRange
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.graph.shapes import ShapeArgument
from normfold.runtime.samples.options import ImageOptions

Precision = Literal["fp32", "fp16"]
ImageOutputs = Sequence[str] | Mapping[str, tuple[float, float] | None]
"""Outputs by name, perhaps each with its numbers for black and white."""

F = TypeVar("F", bound=Callable[..., object])


class Keywords(TypedDict, total=False):
    """The fields of `Settings`, as `convert`, `adapt` and `train` take them."""

    shape: ShapeArgument | None
    precision: Precision | None
    keep_norms: bool
    check: bool
    strict: bool
    tolerance: Tolerance | None
    coreml: CoreMLOptions | None
    images: ImageOptions | None
    pin: Mapping[str, ArrayLike] | None
    size: Mapping[str, int | SizeRange] | None
    rename: Mapping[str, str] | None
    meta: Mapping[str, str] | None
    softmax: bool
    image_outputs: ImageOutputs | None
    bits: int | None
    max_size: int | str | None
    int8: bool


@dataclass(frozen=True)
class Settings:
    shape: ShapeArgument | None = None
    precision: Precision | None = None
    keep_norms: bool = False
    check: bool = True
    strict: bool = False
    tolerance: Tolerance | None = None
    coreml: CoreMLOptions | None = None
    images: ImageOptions | None = None
    pin: Mapping[str, ArrayLike] | None = None
    size: Mapping[str, int | SizeRange] | None = None
    rename: Mapping[str, str] | None = None
    meta: Mapping[str, str] | None = None
    softmax: bool = False
    image_outputs: ImageOutputs | None = None
    bits: int | None = None
    max_size: int | str | None = None
    int8: bool = False

    def __post_init__(self) -> None:
        if self.precision not in (None, "fp32", "fp16"):
            raise NormfoldError(f"The precision is fp32 or fp16, not '{self.precision}'.")
        if self.strict and not self.check:
            raise NormfoldError("--strict is about the check, so it cannot go with --no-check.")
        _ = self.compression  # Refuses what is wrong with its flags.

    @property
    def compression(self) -> Compression | None:
        size = None if self.max_size is None else size_in_bytes(self.max_size)
        asked = Compression(self.bits, size, self.int8)
        return asked if asked.flags else None

    @property
    def app(self) -> CoreMLOptions:
        return self.coreml or CoreMLOptions()


def takes_settings(job: F) -> F:
    """Spell out a job's `**keywords` in its signature, for `help` and for completion."""
    signature = inspect.signature(job)
    *own, _ = signature.parameters.values()
    kind = inspect.Parameter.KEYWORD_ONLY
    shared = [
        inspect.Parameter(field.name, kind, default=field.default, annotation=field.type)
        for field in fields(Settings)
    ]
    vars(job)["__signature__"] = signature.replace(parameters=own + shared)
    return job
