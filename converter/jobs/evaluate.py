"""`evaluate`: the size, accuracy and agreement of several models, on the same samples."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from normfold.converter.jobs.predictions import NO_ANSWER, Answers, logit_outputs, predict
from normfold.converter.jobs.shared_samples import read_for
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.files import StrPath
from normfold.runtime.base.types import Array, Progress, Rows, Samples
from normfold.runtime.engines.preprocessing import check_image_files
from normfold.runtime.engines.session import Session, plan_runs
from normfold.runtime.engines.table import engine_for, load_for_use
from normfold.runtime.formats.onnx.read import data_files
from normfold.runtime.formats.table import read_model
from normfold.runtime.graph.dynamic_quantisation import is_dynamically_quantised
from normfold.runtime.graph.interface import format_shape
from normfold.runtime.samples.batching import Plan, plan
from normfold.runtime.samples.class_names import plain_name, read_class_names
from normfold.runtime.samples.class_order import check_class_count, check_class_order
from normfold.runtime.samples.folders import ClassFolders
from normfold.runtime.samples.options import ImageOptions
from normfold.runtime.samples.read import SampleSource, row_names
from normfold.runtime.training.objective import find_labels

_STEP, _STEP_VALUES = 16, 1 << 18  # Samples that are scored at a time, and labels in them.
_CHECKED_VALUES = 1 << 20

ClassNames = Sequence[str] | Sequence[int]


@dataclass(frozen=True)
class ModelScore:
    """`size` is in bytes. `top1` is the share of samples whose best class is their label, or None
    without labels. `agreement` is the share whose best class is the first model's."""

    path: Path
    size: int
    top1: float | None
    agreement: float
    output: str
    engine: str
    emulated: bool


@dataclass(frozen=True)
class Evaluation:
    models: list[ModelScore]
    samples: int
    class_folders: ClassFolders | None
    warnings: list[str]


def evaluate(
    *models: StrPath | Sequence[StrPath],
    inputs: SampleSource,
    labels: str | ArrayLike | None = None,
    classes: StrPath | ClassNames | None = None,
    target: str | None = None,
    images: ImageOptions | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> Evaluation:
    """Run saved classifiers on the same samples, and score them side by side.

    `labels` is an array or its key in `inputs`; a folder of class folders needs neither. `classes`
    are the names of the classes, and `target` is the output to score where several could be.
    """
    groups = ([item] if isinstance(item, str | os.PathLike) else item for item in models)
    if not (paths := [Path(path) for group in groups for path in group]):
        raise NormfoldError("Name a model to evaluate.")
    names = read_class_names(Path(classes)) if isinstance(classes, str | os.PathLike) else classes
    entrants = [_Entrant(path, device) for path in paths]
    sessions = [entrant.session for entrant in entrants]
    warnings = [w for e in entrants for w in e.read(sessions, inputs, images or ImageOptions())]
    given = names is not None
    names = names or next((session.classes for session in sessions if session.classes), None)
    count, files = entrants[0].runs.count, row_names(entrants[0].runs.samples)
    rows, folders = None, None
    if labels is not None or any("/" in name for name in files or ()):
        rows, folders = find_labels(inputs, labels, names, count)
    shape = None if rows is None else tuple(size for size in rows.shape[1:] if size != 1)
    for entrant in entrants:
        entrant.start(target, labels, shape, names)
    answers = _common_answers(entrants)
    if folders is not None and answers.classes is not None:
        check_class_count(folders, names, answers.classes)
    elif given and names is not None and answers.classes not in (None, len(names)):
        raise NormfoldError(
            f"There are {len(names)} class names, but the model has {answers.classes} classes."
        )
    truth = None if rows is None else _Truth(rows, answers, None if folders else names, files)

    right, agreeing = np.zeros((2, len(entrants)))
    step = int(np.clip(_STEP_VALUES // math.prod(answers.places), 1, _STEP))
    guessed = folders is not None and folders.matched_by == "order"
    kept = []
    for start in range(0, count, step):
        picked = np.stack([entrant.next_answers(step) for entrant in entrants])
        flat = picked.reshape(*picked.shape[:2], -1)
        agreeing += ((flat == flat[0]) & (flat != NO_ANSWER)).mean(2).sum(1)
        if truth is not None:
            right += (flat == truth.read(start, start + step)).mean(2).sum(1)
        if guessed:
            kept.append(flat[..., 0])
        if progress is not None:
            progress(min(start + step, count), count)
    if folders is not None and guessed:
        check_class_order(folders, np.asarray(rows), list(np.concatenate(kept, axis=1)))
    scores = [
        entrant.score(None if truth is None else float(hits / count), float(same / count))
        for entrant, hits, same in zip(entrants, right, agreeing, strict=True)
    ]
    return Evaluation(scores, count, folders, list(dict.fromkeys(warnings)))


class _Entrant:
    """One of the models. Its graph is held only until its samples are read."""

    def __init__(self, path: Path, device: str) -> None:
        engine, model = engine_for(path, device), read_model(path)
        self.path, self.session = path, load_for_use(engine, path, model, device, 0)
        if self.session.suppression is not None:
            raise NormfoldError(f"'{path}' is a detector; compare those with `normfold verify`.")
        files = path.rglob("*") if path.is_dir() else [path, *data_files(model)]
        self.size = sum(file.stat().st_size for file in files if file.is_file())
        self._logits, self._graphs = logit_outputs(model), [model]
        self._order: Array | None = None

    @contextmanager
    def _named(self) -> Iterator[None]:
        try:
            yield
        except NormfoldError as error:
            raise NormfoldError(f"With '{self.path}': {error}") from error

    def read(self, everyone: list[Session], inputs: SampleSource, flags: ImageOptions) -> list[str]:
        """Returns warnings."""
        with self._named():
            model = self._graphs.pop()
            samples, flags = read_for(self.session, everyone, inputs, flags)
            self.runs = _plan(self.session, model, samples)
            return check_image_files(model, samples, flags, check=False)

    def start(
        self,
        target: str | None,
        key: object,
        label: tuple[int, ...] | None,
        names: ClassNames | None,
    ) -> None:
        """An output that is named like the labels' array is the one that they describe."""
        outputs, wanted = self.session.outputs, target or (key if isinstance(key, str) else "")
        named = [spec.name for spec in outputs if wanted in (spec.name, spec.alias)]
        own = self.session.classes or names
        with self._named():
            if target is not None and not named and len(outputs) > 1:
                known = ", ".join(f"'{spec.name}'" for spec in outputs)
                raise NormfoldError(f"--target names '{target}', but the outputs are {known}.")
            options = named or [spec.name for spec in outputs]
            self.answers, self._each = predict(
                self.session, self.runs, self._logits, options, label, len(own) if own else None
            )
        # The same names in another order are other classes, to an app.
        ours, theirs = ([plain_name(str(name)) for name in side or ()] for side in (own, names))
        if ours != theirs and sorted(ours) == sorted(theirs) and self.answers.classes == len(ours):
            self._order = np.full(len(ours) + 1, NO_ANSWER)
            self._order[np.argsort(ours, kind="stable")] = np.argsort(theirs, kind="stable")

    def next_answers(self, count: int) -> Array:
        with self._named():
            picked = np.array(list(itertools.islice(self._each, count)))
        return picked if self._order is None else self._order[picked]

    def score(self, top1: float | None, agreement: float) -> ModelScore:
        engine = self.session.engine, self.session.emulated
        return ModelScore(self.path, self.size, top1, agreement, self.answers.output, *engine)


def _plan(session: Session, model: ir.Model, samples: Samples) -> Plan:
    """Rounding that goes by the batch makes rows look dependent, and all would then run at once."""
    if is_dynamically_quantised(model):
        return plan(session.inputs, samples, 1)
    runs = plan_runs(session, samples)
    rounds = session.half or any(node.op_type == "QuantizeLinear" for node in model.graph)
    alone = rounds and len(runs) == 1 and not (runs.padded or session.state)
    return plan(session.inputs, samples, 1) if alone else runs


def _common_answers(entrants: Sequence[_Entrant]) -> Answers:
    """Of the first model that shows how many classes there are."""
    leader = next((e for e in entrants if e.answers.classes is not None), entrants[0])

    def told(entrant: _Entrant) -> str:
        answers = entrant.answers
        kinds = "a class" if answers.classes is None else f"one of {answers.classes} classes"
        places = f" at {format_shape(answers.places)} places" if answers.places else ""
        return f"'{entrant.path}' picks {kinds}{places} for {entrant.runs.count} samples"

    for entrant in entrants:
        ours, theirs = leader.answers, entrant.answers
        alike = theirs.classes in (None, ours.classes) and theirs.places == ours.places
        if not alike or entrant.runs.count != leader.runs.count:
            raise NormfoldError(f"{told(leader)}, but {told(entrant)}. Evaluate them apart.")
    return leader.answers


class _Truth:
    """The labels as the numbers of outputs. All are checked before any is scored.

    Where the classes are named by numbers, as Core ML's may be, labels are those numbers.
    """

    def __init__(
        self, rows: Rows, answers: Answers, names: ClassNames | None, files: Sequence[str] | None
    ) -> None:
        values = math.prod(rows.shape[1:])
        self._rows, self._answers = rows, answers
        self._indexed = values == math.prod(answers.places)
        numbered = self._indexed and names and isinstance(names[0], int | np.integer)
        self._numbers = np.array(names) if numbered else None
        step = max(_CHECKED_VALUES // values, 1)
        for start in range(0, rows.shape[0], step):
            if (fault := self._fault(np.asarray(rows[start : start + step]))) is not None:
                file = f" ('{files[start + fault[0]]}')" if files else ""
                raise NormfoldError(f"The label of sample {start + fault[0]}{file} {fault[1]}.")

    def _fault(self, labels: Array) -> tuple[int, str] | None:
        answers, flat = self._answers, labels.reshape(len(labels), -1)
        if self._numbers is not None:
            bad = ~np.isin(flat, self._numbers)
            rule = f"the model's classes are {', '.join(map(str, self._numbers[:3]))}, ..."
        elif self._indexed:
            bad = ~((flat >= 0) & (flat < (answers.classes or np.inf)) & (flat == np.floor(flat)))
            last = "" if answers.classes is None else f" to {answers.classes - 1}"
            rule = f"the model's classes are the whole numbers from 0{last}"
        else:
            axis = 1 + (answers.axis or 0)
            shares = labels.reshape(-1, *answers.sizes).astype(np.float64)
            sound = (abs(shares.sum(axis) - 1) < 1e-2) & (shares.min(axis) >= 0)
            if (wrong := ~sound.reshape(len(flat), -1).all(1)).any():
                return int(wrong.argmax()), "is not one class's number, nor shares that sum to 1"
            return None
        if not bad.any():
            return None
        return int(bad.any(1).argmax()), f"holds {flat[bad][0]:g}, but {rule}"

    def read(self, start: int, stop: int) -> Array:
        """A row for each sample."""
        labels, answers = np.asarray(self._rows[start:stop]), self._answers
        if self._numbers is not None:
            order = self._numbers.argsort()
            labels = order[np.searchsorted(self._numbers, labels, sorter=order)]
        elif not self._indexed:
            labels = labels.reshape(-1, *answers.sizes).argmax(1 + (answers.axis or 0))
        return labels.reshape(len(labels), -1)
