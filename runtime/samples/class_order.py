"""Whether class folders can stand for a model's outputs in the order that they were given.

Sorted order is right only if the model was trained from the same folders. Its own predictions show
when it was not: the samples of a folder then agree on another output.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Sized

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array
from normfold.runtime.samples.folders import ClassFolders

_ADVICE = (
    "Give the model's class names in the order of its outputs with --classes, or name each folder "
    "by the number of its output."
)
_PER_FOLDER = 32  # Enough to tell a majority from chance.
_FEWEST_PER_FOLDER, _IN_ALL = 4, 1024  # A model with many classes gets fewer of each.


def check_class_count(folders: ClassFolders, names: Sized | None, classes: int) -> None:
    """`classes` is how many the model's output has, and `names` are those given for them."""
    if folders.matched_by == "name" and names is not None and len(names) != classes:
        raise NormfoldError(
            f"There are {len(names)} class names, but the model has {classes} classes. Give one "
            "name for each output, in their order, with --classes."
        )
    if folders.matched_by == "order" and len(folders.outputs) != classes:
        raise NormfoldError(
            f"There are {len(folders.outputs)} class folders, but the model has {classes} classes, "
            f"so their sorted order cannot say which is which. {_ADVICE}"
        )


def samples_to_predict(labels: Array) -> Array:
    """The numbers of enough samples of each class for `check_class_order`, shuffled."""
    order = np.random.default_rng(0).permutation(len(labels))
    classes = np.unique(labels)
    each = min(max(_IN_ALL // len(classes), _FEWEST_PER_FOLDER), _PER_FOLDER)
    picked = [order[labels[order] == label][:each] for label in classes]
    return np.random.default_rng(0).permutation(np.concatenate(picked))


def check_class_order(folders: ClassFolders, labels: Array, predictions: Sequence[Array]) -> None:
    """Refuse an order if the predicted classes fit another one much better.

    `predictions` has an array for each way in which the model was run. The way that best tells
    the folders apart decides. A model that is merely wrong tells them apart in no order.
    """
    tables = [Counter(zip(labels.tolist(), found.tolist(), strict=True)) for found in predictions]
    sizes = Counter(labels.tolist())
    fits = [(table, _best_outputs(table, sizes, len(folders.outputs))) for table in tables]
    table, best = max(fits, key=lambda fit: sum(fit[0][pair] for pair in fit[1].items()))
    names = {output: name for name, output in folders.outputs.items()}
    for moved in _exchanges(best):
        moved = [label for label in moved if sizes[label] > 1]
        if moved and _fit_better(moved, best, table, sizes):
            moved.sort(key=lambda label: -table[label, best[label]])
            shown = "; ".join(
                f"'{names[label]}' would be output {label}, but {table[label, best[label]]} of "
                f"{sizes[label]} samples give {best[label]}"
                for label in moved[:3]
            )
            raise NormfoldError(
                f"The model's predictions contradict the sorted order of the class folders: "
                f"{shown}. {_ADVICE}"
            )


def _best_outputs(
    table: Counter[tuple[int, int]], sizes: Counter[int], classes: int
) -> dict[int, int]:
    """One output for each label, taking the pairs that hold most of a label's samples first."""
    pairs = sorted(table, key=lambda pair: (-table[pair] / sizes[pair[0]], pair[0] != pair[1]))
    best: dict[int, int] = {}
    free = set(range(classes))
    for label, output in (*pairs, *((label, label) for label in range(classes))):
        if label not in best and output in free:
            best[label] = output
            free.remove(output)
    rest = [label for label in range(classes) if label not in best]
    return best | dict(zip(rest, sorted(free), strict=True))


def _exchanges(best: Mapping[int, int]) -> Iterator[list[int]]:
    """All the labels that move, and then each cycle of labels that take each other's outputs."""
    moves = {label: output for label, output in best.items() if label != output}
    yield list(moves)
    while moves:
        cycle = [next(iter(moves))]
        while (output := moves.pop(cycle[-1])) in moves:
            cycle.append(output)
        yield cycle


def _fit_better(
    labels: list[int], best: Mapping[int, int], table: Counter[tuple[int, int]], sizes: Counter[int]
) -> bool:
    """Whether these labels are mostly right at their best outputs, and seldom at their own.

    One sample of each is not counted, since any one prediction can be made right. Each label
    weighs the same, so that a model which always gives one answer gains nothing by a large folder.
    """
    new = np.array([max(table[label, best[label]] - 1, 0) for label in labels])
    old = np.array([table[label, label] for label in labels])
    counts = np.array([sizes[label] for label in labels])
    beyond_chance = new.sum() - old.sum() > 2 * math.sqrt(new.sum() + old.sum())
    return bool(beyond_chance and np.mean(new / (counts - 1)) > max(0.5, 3 * np.mean(old / counts)))
