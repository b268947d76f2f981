"""Finding the boxes and scores among a network's outputs.

Shapes propose layouts, and the values on a picture decide. A detector has boxes all over any
picture, also one with nothing to find, so their form and unit show without samples.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from normfold.converter.passes.interface.decoding import Columns, Decoding, decode
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.graph import ops
from normfold.runtime.graph.interface import format_shape
from normfold.runtime.graph.values import maker, op, origin

_ROUNDING = 5e-3  # How far float16 may take a probability, or a sum of them, past its bounds.
_NEARLY_ALL = 0.95
_OVERHANG = 0.25  # Of the picture: how far outside it the centre of a decoded box may lie.
_LEAST_REACH = 0.25  # Of the picture. Centres that end before this count cells, and not pixels.
_LEAST_SPREAD = 0.2  # Centres that cover the picture evenly have a deviation of 0.29.
_BACKGROUND = 0.9  # A column's median score, above which it can only stand for "nothing here".
_NOTHING, _SOMETHING = 1e-3, 0.05  # Median scores: training drives an empty box below the first.
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_BACKGROUND_NAMES = ("background", "__background__", "_background_", "bg", "???")
_MOVES = ops.MOVES_DATA - {"Concat"} | {"Cast"}
_DECODE = "Export it with its box decoding, and without suppression."


@dataclass(frozen=True)
class Probe:
    """A network's outputs on one picture of this size."""

    model: ir.Model
    outputs: Tensors
    height: int
    width: int

    def __str__(self) -> str:
        return ", ".join(f"'{n}' is {format_shape(a.shape)}" for n, a in self.outputs.items())


def find_decoding(probe: Probe, family: str, classes: Sequence[object]) -> Decoding:
    """The one way in which the outputs are a detector of this family, or the cause why none is."""
    _refuse_finished(probe)
    found, errors = [], []
    for layout in _layouts(probe, family, len(classes)):
        try:
            found.append(_with_box_form(probe, _with_scores(probe, layout, classes)))
        except NormfoldError as error:
            errors.append(error)
    if not found:
        raise errors[0] if errors else NormfoldError(_why_none_fits(probe, family, len(classes)))
    ranks = [_evidence(probe, decoding) for decoding in found]
    if ranks.count(max(ranks)) > 1:
        raise NormfoldError(
            f"The boxes cannot be told from the scores: {probe}. Name the outputs 'boxes' and "
            "'scores' when you export the model."
        )
    decoding = found[ranks.index(max(ranks))]
    _refuse_other_results(probe, decoding)
    return decoding


def _tables(probe: Probe) -> list[tuple[Columns, int]]:
    """Each way to see an output as a row for each box, and the rows. The longer way comes first."""
    tables = []
    for name, array in probe.outputs.items():
        sides = [size for size in array.shape if size != 1]
        if array.dtype.kind != "f" or not 0 < len(sides) <= 2 or not array.size:
            continue
        rows, width = [*sides, 1][:2]
        tables.append((Columns(name, width, False, 0, width), rows))
        if len(sides) == 2:
            tables.append((Columns(name, rows, True, 0, rows), width))
    return sorted(tables, key=lambda table: -table[1])


def _layouts(probe: Probe, family: str, count: int) -> Iterator[Decoding]:
    """Those that the shapes allow. The scores still include an SSD's background."""
    tables = _tables(probe)
    widths = {"yolov5": [count + 1], "yolov8": [count], "ssd": [count + 1, count]}[family]
    pairs = []
    for table, _ in tables:
        if table.width - 4 in widths:
            pairs.append((replace(table, stop=4), replace(table, start=4)))
            if family == "ssd":
                last = table.width - 4
                pairs.append((replace(table, start=last), replace(table, stop=last)))
    for (boxes, rows), (scores, others) in itertools.permutations(tables, 2):
        if boxes.width != 4 or rows != others or boxes.output == scores.output:
            continue
        if scores.width in widths:
            pairs.append((boxes, scores))
        elif family == "yolov5" and scores.width == count:
            lone = (t for t, n in tables if (t.width, n) == (1, rows) and t.output != scores.output)
            # With one class, the two are multiplied whichever is which.
            yield from (
                Decoding(family, boxes, scores, t)
                for t in lone
                if count > 1 or t.output < scores.output
            )
    for boxes, scores in pairs:
        if family == "yolov5":
            first = scores.start + 1
            yield Decoding(family, boxes, replace(scores, start=first), replace(scores, stop=first))
        else:
            yield Decoding(family, boxes, scores)


def _are_probabilities(array: Array) -> bool:
    return bool(array.min() >= -_ROUNDING and array.max() <= 1 + _ROUNDING)


def _sum_to_one(scores: Array) -> bool:
    return scores.shape[1] > 1 and bool(abs(scores.sum(axis=1) - 1).max() < _ROUNDING)


def _with_scores(probe: Probe, layout: Decoding, classes: Sequence[object]) -> Decoding:
    """Check the scores, and leave out the background."""
    for part in layout.parts[1:]:
        if not _are_probabilities(array := part.of(probe.outputs)):
            raise NormfoldError(
                f"The scores in '{part.output}' run from {array.min():.3g} to {array.max():.3g}, "
                "so they are raw logits, or hold masks or keypoints too. A detector needs scores "
                "from 0 to 1: export it with its final sigmoid or softmax."
            )
    _refuse_other_family(probe, layout, len(classes))
    part, scores = layout.scores, layout.scores.of(probe.outputs)
    usual, exclusive = np.median(scores, axis=0), _sum_to_one(scores)
    if layout.family == "ssd" and len(usual) > len(classes):
        if usual[-1] > _BACKGROUND:
            return replace(layout, scores=replace(part, stop=part.stop - 1))
        return replace(layout, scores=replace(part, start=part.start + 1))
    if layout.family == "ssd" and (exclusive or str(classes[0]).lower() in _BACKGROUND_NAMES):
        raise NormfoldError(
            f"There are {len(classes)} class names, but one of the {len(usual)} scores in "
            f"'{part.output}' is the background. Give {len(usual) - 1}, without it."
        )
    if layout.family == "yolov8" and exclusive and usual.max() > _BACKGROUND:
        raise NormfoldError(
            f"Score {usual.argmax()} in '{part.output}' is a background, which yolov8 does not "
            "have. Use --detector ssd, and leave the background out of the class names."
        )
    return layout


def _refuse_other_family(probe: Probe, layout: Decoding, count: int) -> None:
    """An objectness, a background and one more class all have the same shape.

    Most boxes hold nothing. There, an objectness is near 0, but the scores beside it are not: they
    say what the object would be. Scores that stand alone are near 0 themselves.
    """
    table = np.hstack([part.of(probe.outputs) for part in reversed(layout.parts[1:])])
    if table.shape[1] < 2:
        return
    first, rest = np.median(table[:, 0]), np.median(table[:, 1:].max(axis=1))
    conditional = first < _NOTHING and rest > _SOMETHING
    if layout.family == "yolov5":
        other = "ssd" if _sum_to_one(table) else "yolov8" if rest < _NOTHING else None
    elif layout.family == "ssd" and table.shape[1] > count:
        joined = layout.boxes.output == layout.scores.output
        likely = "yolov8" if rest < _NOTHING else "yolov5"
        other = likely if (conditional or joined) and not _sum_to_one(table) else None
    else:
        other = "yolov5" if conditional and not _sum_to_one(table) else None
    if other is not None:
        sign = {"ssd": "sum to 1", "yolov8": "stand alone", "yolov5": "have an objectness"}
        raise NormfoldError(
            f"The scores in '{layout.scores.output}' {sign[other]}, as {other}'s do. Use "
            f"--detector {other}, with {table.shape[1] - (other != 'yolov8')} class names."
        )


def _with_box_form(probe: Probe, layout: Decoding) -> Decoding:
    boxes, name = layout.boxes.of(probe.outputs), layout.boxes.output
    # A size passes its own centre only near the top left of the picture.
    corners = bool((boxes[:, 2:] >= boxes[:, :2]).all(axis=1).mean() >= _NEARLY_ALL)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2 if corners else boxes[:, :2]
    pixels = bool(np.quantile(abs(centres), _NEARLY_ALL) > 1 + _OVERHANG)
    # Boxes are listed row by row, so x starts over many times for each time that y does.
    first, second = (np.diff(centres, axis=0) < -np.ptp(centres, axis=0) / 2).sum(axis=0)
    y_first = bool(layout.family == "ssd" and second >= 3 * max(first, 1))
    decoding = replace(layout, corners=corners, pixels=pixels, y_first=y_first)

    _, decoded = decode(probe.outputs, decoding, probe.height, probe.width).values()
    centres, sizes = decoded[:, :2], decoded[:, 2:]
    inside = (abs(centres - 0.5) <= 0.5 + _OVERHANG).all(axis=1) & (sizes >= 0).all(axis=1)
    spread = np.quantile(centres, _NEARLY_ALL, axis=0).min() >= _LEAST_REACH
    if inside.mean() < _NEARLY_ALL or not spread or _lacks_its_grid(probe, centres, pixels):
        raise NormfoldError(
            f"The boxes in '{name}' are not decoded: their numbers, from {boxes.min():.3g} to "
            f"{boxes.max():.3g}, do not cover a picture of {probe.width}x{probe.height} as corners "
            f"or as centres and sizes. They may be offsets from anchors or a grid. {_DECODE}"
        )
    return decoding


def _lacks_its_grid(probe: Probe, centres: Array, pixels: bool) -> bool:
    """Whether there are boxes for each cell of YOLO's grids, but they do not lie at the cells.

    Offsets that have been through a sigmoid look like fractions in every other way. Distances
    from a cell to a box's sides look like pixels, but most of them are small.
    """
    cells = (sum((probe.height // s) * (probe.width // s) for s in steps) for steps in _STRIDES)
    if all(len(centres) not in (count, 3 * count) for count in cells):
        return False
    if pixels:
        return bool(np.median(centres, axis=0).min() < _LEAST_REACH)
    return bool(centres.std(axis=0).min() < _LEAST_SPREAD or not _in_order(centres))


def _in_order(centres: Array) -> bool:
    """Neighbours in the list share a row of the grid, so they differ far less than all boxes do."""
    steps = np.median(abs(np.diff(centres, axis=0)), axis=0)
    return bool((4 * steps < centres.std(axis=0)).any())


def _evidence(probe: Probe, decoding: Decoding) -> tuple[bool, ...]:
    """What speaks for one of several layouts, as where there are four scores. Strongest first."""
    boxes, scores = decoding.boxes, decoding.scores
    start, stop = (4, scores.width) if boxes.start == 0 else (0, boxes.start)
    whole = replace(scores, start=start * (boxes.output == scores.output), stop=stop)
    value = next(value for value in probe.model.graph.outputs if value.name == scores.output)
    return (
        _sum_to_one(whole.of(probe.outputs)),
        any(word in boxes.output.lower() for word in ("box", "coord", "loc")),
        any(word in scores.output.lower() for word in ("score", "conf", "prob", "cl")),
        op(maker(origin(value, _MOVES))) in ("Sigmoid", "Softmax"),
        boxes.start == 0,
    )


def _refuse_finished(probe: Probe) -> None:
    """A network that picks its own boxes returns class numbers where scores are expected."""
    kinds = {op(node) for node in probe.model.graph.all_nodes()}
    lists = (table.of(probe.outputs) for table, _ in _tables(probe) if table.width == 6)
    if "NonMaxSuppression" in kinds or (
        "TopK" in kinds and any((rows[:, 5] % 1 == 0).all() for rows in lists)
    ):
        raise NormfoldError(
            "The network already picks its boxes, so it has no score for each class to give to "
            f"Vision. {_DECODE} Or leave --detector out."
        )


def _refuse_other_results(probe: Probe, decoding: Decoding) -> None:
    """Older exports also return each head before decoding, and those can go."""
    graph, used = probe.model.graph, {part.output for part in decoding.parts}
    needed = {value for value in graph.outputs if value.name in used}
    for node in reversed(graph):
        if not needed.isdisjoint(node.outputs):
            needed.update(value for value in node.inputs if value is not None)
    for value in graph.outputs:
        if value not in needed and origin(value, _MOVES) not in needed:
            shape = format_shape(probe.outputs[str(value.name)].shape)
            raise NormfoldError(
                f"Output '{value.name}' {shape} is neither boxes nor scores. Core ML's suppression "
                "cannot carry masks or keypoints: export the model without it, or leave "
                "--detector out."
            )


def _why_none_fits(probe: Probe, family: str, count: int) -> str:
    tables = _tables(probe)
    longest = [table for table, rows in tables if rows == tables[0][1]]
    separate = [table for table in longest if table.width != 4] or longest[1:]
    if len(longest) > 1 and any(table.width == 4 for table in longest):
        scores = separate[0]
    elif len(longest) == 1 and longest[0].width > 4:
        scores = replace(longest[0], start=4)
    else:
        return (
            f"No output has a row for each box, with its 4 coordinates and its scores: {probe}. "
            f"These may be the heads before decoding. {_DECODE}"
        )
    array, extra = scores.of(probe.outputs), family != "yolov8"
    found, where = array.shape[1], f"'{scores.output}'"
    own, rest = array[:, : count + extra], array[:, count + extra :]
    if rest.size and _are_probabilities(own) and not _are_probabilities(rest):
        return (
            f"Each box in {where} has {rest.shape[1]} more numbers after its scores, such as masks "
            "or keypoints, which Core ML's suppression cannot carry. Leave --detector out."
        )
    besides = {"yolov5": ", besides the objectness", "ssd": ", besides the background"}
    others = {count + 1: "yolov5 or ssd", count: "yolov8"}
    hint = f" The count would fit --detector {others[found]}." if found in others else ""
    return (
        f"There are {count} class names, but as {family}, {where} has scores for {found - extra} "
        f"classes{besides.get(family, '')} ({probe}).{hint}"
    )
