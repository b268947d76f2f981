"""What a run is trained towards: the labels, the tensor that they describe, and the loss."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Rows
from normfold.runtime.graph.interface import output_specs
from normfold.runtime.samples.folders import ClassFolders
from normfold.runtime.samples.read import SampleSource, read_labels
from normfold.runtime.training.dataset import Dataset, batches
from normfold.runtime.training.losses import Head, Loss, LossName, choose_loss, expose_logits
from normfold.runtime.training.tape import shape


def find_labels(
    inputs: SampleSource,
    labels: str | ArrayLike | None,
    classes: Sequence[str] | Sequence[int] | None,
    count: int,
) -> tuple[Rows, ClassFolders | None]:
    """One label for each of `count` samples, and the class folders that gave them, if any did."""
    if labels is None and not (isinstance(inputs, str | os.PathLike) and Path(inputs).is_dir()):
        raise NormfoldError("Name the array of --inputs that holds the labels, with --labels.")
    if labels is None or isinstance(labels, str):
        rows, folders = read_labels(inputs, labels, classes)
    else:
        rows, folders = read_labels({"labels": labels}, "labels")
    if rows.shape[0] != count:
        raise NormfoldError(f"There are {count} samples but {rows.shape[0]} labels.")
    return rows, folders


def find_classes(
    inputs: SampleSource,
    labels: str | ArrayLike | None,
    given: Sequence[str] | Sequence[int] | None,
    data: Dataset,
) -> tuple[Array, Sequence[str] | Sequence[int], ClassFolders | None]:
    """For a new head: the class of each sample, the classes' names, and any class folders.

    Unless names are `given`, the classes are the folders, or else the numbers among the labels.
    """
    rows, folders = find_labels(inputs, labels, given, data.count)
    found = np.asarray(rows[:]).reshape(data.count, -1).astype(np.float64)
    if found.shape[1] > 1:
        if not (np.isin(found, (0, 1)).all() and (found.sum(1) == 1).all()):
            raise NormfoldError("A new head needs one class a sample: a number, or a one-hot row.")
        given, found = given or list(range(found.shape[1])), found.argmax(1)
    numbers: Array = found.ravel()
    most = len(given) - 1 if given else 2**31 - 1
    if (bad := ~((numbers >= 0) & (numbers <= most) & (numbers == np.floor(numbers)))).any():
        raise NormfoldError(
            f"The label of {data.name(int(bad.argmax()))} is {numbers[bad][0]:g}, but the classes "
            f"are whole numbers from 0{f' to {most}' if given else ''}."
        )
    numbers, names = numbers.astype(np.int64), given
    if not names:
        distinct = np.unique([*numbers, *(folders.outputs.values() if folders else ())])
        numbers, names = distinct.searchsorted(numbers), distinct.tolist()
        if folders is not None:
            names = sorted(folders.outputs, key=folders.outputs.__getitem__)
            if len(names) > len(distinct):
                raise NormfoldError("Two class folders are named by the same number; join them.")
            folders = ClassFolders({name: place for place, name in enumerate(names)}, "name")
    if len(names) < 2:
        raise NormfoldError(f"A classifier needs two classes, but all samples are '{names[0]}'.")
    if not (counts := np.bincount(numbers, minlength=len(names))).all():
        raise NormfoldError(
            f"Class '{names[int(counts.argmin())]}' has no samples. Add some, or remove it."
        )
    return numbers, names, folders


def find_target(model: ir.Model, given: str | None, labels: object) -> str:
    """The tensor to train: the one given, the only float output, or one named like the labels."""
    pairs = zip(model.graph.outputs, output_specs(model), strict=True)
    specs = [s for v, s in pairs if v.producer() and _is_float(v)]
    if given is None and len(specs) == 1:
        return specs[0].name
    wanted = given or (labels if isinstance(labels, str) else "")
    if found := [spec.name for spec in specs if wanted in (spec.name, spec.alias)]:
        return found[0]
    inner = [v.name for node in model.graph for v in node.outputs if _is_float(v)]
    if given is not None and given in inner:
        return given
    names = ", ".join(f"'{name}'" for name in [spec.name for spec in specs] or inner[-3:])
    what = "output" if specs else "tensor"
    raise NormfoldError(f"Say which {what} to train with --target, such as {names}.")


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def attach_loss(
    model: ir.Model, data: Dataset, labels: Rows, name: LossName, weight: float
) -> Loss:
    """The loss of the model's one output. For cross-entropy, that output becomes the logits."""
    output = model.graph.outputs[0]
    sizes = shape(output)
    if sizes[:1] == (data.per_run,):
        sizes = sizes[1:]
    elif data.per_run > 1:
        raise NormfoldError(f"Output '{output.name}' does not have the samples on its first axis.")
    head = expose_logits(output) if name == "cross-entropy" else Head()
    return choose_loss(name, weight, head, sizes, np.asarray(labels[:1]))


def check_samples(data: Dataset, labels: Rows, loss: Loss, size: int) -> str:
    """Read all samples and labels, so that a bad one is found before training; return a digest."""
    digests = [hashlib.sha256() for _ in range(len(data.rows) + 1)]
    for batch in batches(np.arange(data.count), size):
        indices = batch.indices[: batch.fresh]
        targets = np.asarray(labels[indices])
        if (fault := loss.fault(targets)) is not None:
            raise NormfoldError(f"The label of {data.name(indices[fault[0]])} {fault[1]}.")
        for digest, array in zip(digests, (*data.read(indices).values(), targets), strict=True):
            digest.update(array.tobytes())
    digests += [hashlib.sha256(array.tobytes()) for array in data.common.values()]
    return " ".join(digest.hexdigest() for digest in digests)
