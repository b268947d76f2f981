"""`train --params head`: give a model a last layer for new classes, and fit it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from normfold.converter.jobs.head_pictures import settle_preprocessing
from normfold.converter.jobs.tuning import Tuning
from normfold.converter.passes.interface.results import RESULTS
from normfold.converter.targets.coreml.app_features import PREVIEW_PARAMETERS, PREVIEW_TYPE
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Progress
from normfold.runtime.graph.features import mark_features, read_features
from normfold.runtime.graph.interface import (
    class_names,
    mark_classes,
)
from normfold.runtime.graph.suppression import suppression_of
from normfold.runtime.graph.values import label
from normfold.runtime.graph.walk import values_of
from normfold.runtime.samples.folders import ClassFolders
from normfold.runtime.training.dataset import Dataset
from normfold.runtime.training.features import OverflowingError, compute_rows
from normfold.runtime.training.head import Cut, NewHead, find_cut, replace_head
from normfold.runtime.training.objective import find_classes, find_target
from normfold.runtime.training.recipe import Recipe
from normfold.runtime.training.regression import LinearFit, fit_classes
from normfold.runtime.training.tape import shape

_TRIAL_CLASSES, _TRIAL_SAMPLES = 12, 96
_HOPELESS = 1e6  # A loss that can still be subtracted.

_CLASS_LISTS = ("class_names", "classes", "id2label", "labels", "names")
"""Metadata in which other tools name the classes."""


@dataclass(frozen=True)
class HeadClass:
    """Of a class's `samples`, `tested` were held out in turn, and `right` of those recognised."""

    name: str | int
    samples: int
    tested: int
    right: int


@dataclass(frozen=True)
class HeadReport:
    """`replaced` names the old layer, and is None if the model had none.

    `accuracy` is cross-validated, and lies in `interval` with 95% confidence. Both are None if no
    class has a sample to spare. `preprocessing` has the flags that were chosen for pictures, if
    neither the user nor the model named any.
    """

    output: str
    replaced: str | None
    features: int
    classes: list[HeadClass]
    penalty: float
    accuracy: float | None
    interval: tuple[float, float] | None
    validation_accuracy: float | None
    preprocessing: str | None


class HeadFitting:
    """Changes the job's model at once, so that all can be refused before `fit` does the work."""

    def __init__(
        self, job: Tuning, labels: str | ArrayLike | None, target: str | None, recipe: Recipe
    ) -> None:
        app, model = job.settings.app, job.model
        if app.detector is not None or suppression_of(model) is not None:
            raise NormfoldError("--params head makes a classifier, and cannot teach a detector.")
        self.folders: ClassFolders | None
        self.labels, self._names, self.folders = find_classes(
            job.inputs, labels, job.given_classes, job.data
        )
        cut = _choose_cut(model, target)
        sizes = [
            job.data.shapes.get(name) or shape(job.working_copy({}, [name]).graph.outputs[0])
            for name in (str(value.name) for value in cut.features)
        ]
        self._job, self._recipe = job, recipe
        self._replaced = label(cut.layers[0].node) if cut.layers else None
        self.head: NewHead = replace_head(model, cut, sizes, job.data, len(self._names))
        _rename_classes(model, self._names, self.head.output)
        self._training, self._held_out = recipe.split(job.data.count)
        if not (
            samples := np.bincount(self.labels[self._training], minlength=len(self._names))
        ).all():
            raise NormfoldError(
                f"--validation leaves class '{self._names[int(samples.argmin())]}' no sample to "
                "learn from. Leave it out: a new head is cross-validated anyway."
            )
        self._preprocessing = settle_preprocessing(job, self._trial_losses)

    def _features(self, data: Dataset, indices: Array, progress: Progress | None = None) -> Array:
        model = self._job.working_copy({}, [self.head.features])
        return compute_rows(model, data, indices, self._recipe.batch_size, progress)

    def _trial_losses(self, data: Dataset) -> Array:
        """The cross-validated losses of a head for a few samples of a few classes."""
        labels, samples = self.labels[self._training], self._training
        classes = np.argsort(-np.bincount(labels), kind="stable")[:_TRIAL_CLASSES]
        groups = [samples[labels == number][: _TRIAL_SAMPLES // len(classes)] for number in classes]
        numbers = np.repeat(np.arange(len(groups)), list(map(len, groups)))
        try:
            x = self._features(data, np.concatenate(groups))
        except OverflowingError:
            return np.full(len(numbers), _HOPELESS)
        return fit_classes(x, numbers, len(groups), self._recipe.seed).losses

    def fit(self, progress: Progress | None) -> HeadReport:
        job, head, labels = self._job, self.head, self.labels
        training, held_out = self._training, self._held_out
        x = self._features(job.data, np.arange(job.data.count), progress)
        fit = fit_classes(x[training], labels[training], len(self._names), self._recipe.seed)
        job.store({head.weight: fit.weight.T.copy(), head.bias: fit.bias})

        hits = (x[held_out] @ fit.weight + fit.bias).argmax(1) == labels[held_out]
        classes = _score_classes(self._names, labels[training], fit)
        right, tested = sum(c.right for c in classes), len(fit.tested)
        interval = _wilson_interval(right, tested) if tested else None
        if interval is not None and interval[0] <= max(c.tested for c in classes) / tested:
            job.warnings.append(
                "The new head is not shown to beat always giving the commonest class. Give more "
                "samples, check their labels and preprocessing, or try another model."
            )
        return HeadReport(
            head.output,
            self._replaced,
            x.shape[1],
            classes,
            fit.penalty,
            right / tested if tested else None,
            interval,
            float(hits.mean()) if len(hits) else None,
            self._preprocessing,
        )


def _choose_cut(model: ir.Model, target: str | None) -> Cut:
    """Among several outputs, those that come from one last layer need no --target."""
    floats = [v for v in model.graph.outputs if v.dtype and v.dtype.is_floating_point()]
    cuts = {cut.layers[0].node: cut for cut in map(find_cut, floats[::-1]) if cut.layers}
    if target is None and len(cuts) == 1:
        return cuts.popitem()[1]
    name = find_target(model, target, None)
    return find_cut(next(value for value in values_of(model.graph) if value.name == name))


def _rename_classes(model: ir.Model, names: Sequence[str] | Sequence[int], output: str) -> None:
    """Nothing that described the old scores stays."""
    old, metadata = class_names(model) or [], model.metadata_props
    for key, text in list(metadata.items()):
        listed = len(old) > 1 and all(isinstance(name, str) and name in text for name in old)
        named = key.lower() in _CLASS_LISTS or key in (PREVIEW_TYPE, PREVIEW_PARAMETERS)
        if key == RESULTS.key or (not key.startswith("normfold.") and (named or listed)):
            del metadata[key]
    mark_classes(model, names)
    features, kept = read_features(model), {v.name for v in model.graph.outputs} - {output}
    pictures = {name: layout for name, layout in features.pictures.items() if name in kept}
    masks = [name for name in features.masks if name in kept]
    mark_features(model, replace(features, pictures=pictures, masks=masks))


def _score_classes(
    names: Sequence[str] | Sequence[int], labels: Array, fit: LinearFit
) -> list[HeadClass]:
    truth = labels[fit.tested]
    groups = labels, truth, truth[truth == fit.predicted]
    counts = (np.bincount(group, minlength=len(names)).tolist() for group in groups)
    return [HeadClass(*row) for row in zip(names, *counts, strict=True)]


def _wilson_interval(right: int, count: int, z: float = 1.96) -> tuple[float, float]:
    middle, reach = right + z**2 / 2, z * math.sqrt(right * (count - right) / count + z**2 / 4)
    return max((middle - reach) / (count + z**2), 0), min((middle + reach) / (count + z**2), 1)
