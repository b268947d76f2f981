"""What an app knows of a model's inputs and outputs beyond their tensors.

A Core ML file states these facts in its description. In the IR they travel in the model's metadata,
by tensor name, so that a new package can offer an app the same interface.
"""

from dataclasses import asdict, dataclass, field
from typing import Literal

import onnx_ir as ir

from normfold.runtime.base.record import Record

FEATURES = Record("normfold.features", 1)

PixelLayout = Literal["RGB", "BGR", "GRAYSCALE"]


@dataclass(frozen=True)
class AppFeature:
    """An input, output or state under the name and of the `kind` that an app's code sees."""

    name: str
    role: str
    kind: str
    optional: bool


@dataclass
class Features:
    defaults: dict[str, float] = field(default_factory=dict)
    """The optional inputs, and the number that fills each when it is left out."""
    pictures: dict[str, PixelLayout] = field(default_factory=dict)
    """The outputs that are images, with pixels from 0 to 255."""
    masks: list[str] = field(default_factory=list)
    """The outputs that hold a class's number for each pixel."""
    halves: list[str] = field(default_factory=list)
    """What an app passes or gets as float16."""
    doubles: list[str] = field(default_factory=list)
    unbatched: list[str] = field(default_factory=list)
    """The arrays whose first axis an app does not see."""
    label: str | None = None
    dictionary: str | None = None
    """A classifier's two outputs. The second may be the only name that its scores have."""
    label_text: str = ""
    """What Xcode shows beside the label."""


def read_features(model: ir.Model) -> Features:
    found = FEATURES.load(
        model.metadata_props,
        lambda fields: Features(**{key: v for key, v in fields.items() if key != "version"}),
    )
    return found or Features()


def mark_features(model: ir.Model, features: Features) -> None:
    model.metadata_props.pop(FEATURES.key, None)
    if features != Features():
        model.metadata_props.update(FEATURES.dump(asdict(features)))
