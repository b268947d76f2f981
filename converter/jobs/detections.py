"""What `run` makes of a detector's outputs: a list, and a drawing."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from normfold.converter.jobs.pictures import colour
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.engines.session import Session
from normfold.runtime.graph.interface import TensorSpec
from normfold.runtime.samples.images import frame, upright
from normfold.runtime.samples.options import ImageOptions


@dataclass(frozen=True)
class Detection:
    """`box` is centre x, centre y, width and height, as fractions of the model's input."""

    sample: int
    file: str | None
    index: int
    name: str | None
    score: float
    box: tuple[float, ...]

    @property
    def label(self) -> str:
        return f"class {self.index}" if self.name is None else self.name


def list_detections(
    session: Session,
    outputs: Tensors,
    sample: int,
    file: str | None,
    names: Sequence[object] | None,
) -> list[Detection]:
    """Of one picture. Rows of zeros only fill up an output of fixed size."""
    scores, boxes = (outputs[spec.name] for spec in session.outputs[:2])
    if names and len(names) != scores.shape[1]:
        raise NormfoldError(
            f"There are {len(names)} class names, but the detector has {scores.shape[1]} classes."
        )
    return [
        Detection(
            sample,
            file,
            index := int(row.argmax()),
            str(names[index]) if names else None,
            float(row[index]),
            tuple(box.tolist()),
        )
        for row, box in zip(scores, boxes, strict=True)
        if row.any() or box.any()
    ]


def check_drawable(session: Session, samples: int, path: Path) -> None:
    if session.suppression is None or session.inputs[0].image is None:
        raise NormfoldError(f"Cannot draw {path}: the model is no detector of images. Use .npz.")
    if samples != 1:
        raise NormfoldError(f"{path} can show one picture, but there are {samples}. Give one.")


def drawn(
    detections: Sequence[Detection],
    fed: Array,
    spec: TensorSpec,
    file: Path | None,
    images: ImageOptions,
) -> Image.Image:
    """The boxes on the whole picture in `file` or, with none, on the pixels that were `fed`."""
    height, width = fed.shape[-2:]
    if file is None:
        planes = fed[0, ::-1] if spec.image is not None and spec.image.layout == "BGR" else fed[0]
        planes = np.broadcast_to(planes, (3, height, width)).clip(0, 255).round()
        picture = Image.fromarray(np.moveaxis(planes, 0, -1).astype(np.uint8))
        down, across, top, left = height, width, 0, 0
    else:
        picture = upright(file, 3)
        if picture.mode != "RGB":
            picture = picture.convert("RGB")
        down, across, top, left = frame(picture, height, width, images.or_recorded(spec).resize)
    zoom = np.array([picture.width / across, picture.height / down] * 2)
    pen, line = ImageDraw.Draw(picture), max(round(max(picture.size) / 400), 1)
    font = ImageFont.load_default(max(max(picture.size) / 45, 10))
    for found in reversed(detections):  # The best ends on top.
        centre, size = np.array(found.box[:2]), np.abs(found.box[2:])
        corners = np.concatenate([centre - size / 2, centre + size / 2]).clip(0, 1)
        x0, y0, x1, y1 = ((corners * ([width, height] * 2) + [left, top] * 2) * zoom).tolist()
        shade = colour(found.index)
        pen.rectangle((x0, y0, x1, y1), outline=shade, width=line)
        text = f"{' '.join(found.label.split())} {found.score:.2f}"
        *_, wide, tall = pen.textbbox((line, line), text, font)
        x, y = max(min(x0, picture.width - wide - line), 0), max(y0 - tall - line, 0)
        pen.rectangle((x, y, x + wide + line, y + tall + line), fill=shade)
        pen.text((x + line, y + line), text, "black", font)
    return picture
