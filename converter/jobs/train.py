"""`train`: fine-tune a saved model on labelled samples, without its framework."""

import itertools
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Unpack

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from normfold.converter.jobs.new_head import HeadFitting, HeadReport
from normfold.converter.jobs.tuning import Tuning
from normfold.converter.pipeline.export import export
from normfold.converter.pipeline.outputs import plan_outputs
from normfold.converter.pipeline.reports import ConversionReport
from normfold.converter.pipeline.settings import Keywords, Settings, takes_settings
from normfold.converter.sources.source import Source
from normfold.runtime.base.arguments import require_whole
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.files import StrPath, check_output
from normfold.runtime.base.types import Array, Progress, Rows
from normfold.runtime.formats.onnx.read import data_files
from normfold.runtime.layer.kernels.optimizers import Adam, Optimizer
from normfold.runtime.samples.class_order import (
    check_class_count,
    check_class_order,
    samples_to_predict,
)
from normfold.runtime.samples.folders import ClassFolders
from normfold.runtime.samples.read import SampleSource
from normfold.runtime.training.checkpoint import (
    check_replaceable,
    content_digest,
    mark_finished,
    read_header,
)
from normfold.runtime.training.losses import LossName
from normfold.runtime.training.network import Embeddings, Network
from normfold.runtime.training.objective import attach_loss, check_samples, find_labels, find_target
from normfold.runtime.training.recipe import Params, Recipe, choose_optimizer, usual_statistics
from normfold.runtime.training.trainer import DivergedError, Epoch, Trainer, TrainingStep

EPOCHS = 3


@dataclass(frozen=True)
class TrainReport:
    """`parameters` counts the numbers that were trained last; `resumed_at` is a step.

    A new `head` is fitted before any epochs.
    """

    samples: int
    validation_samples: int
    parameters: int
    batch_size: int
    steps: int
    resumed_at: int | None
    epochs: list[Epoch]
    conversion: ConversionReport
    class_folders: ClassFolders | None
    head: HeadReport | None = None

    def __repr__(self) -> str:
        if self.head is not None and not self.epochs:
            return f"<Fitted a head for {len(self.head.classes)} classes: {self.conversion}>"
        return f"<Trained for {self.steps} steps, to {self.epochs[-1]}: {self.conversion}>"


@takes_settings
def train(
    source: StrPath,
    *outputs: StrPath,
    inputs: SampleSource,
    labels: str | ArrayLike | None = None,
    params: Params = "norms",
    epochs: int = EPOCHS,
    lr: float | None = None,
    optimizer: Optimizer | None = None,
    batch_size: int = 64,
    seed: int = 0,
    loss: LossName = "cross-entropy",
    loss_weight: float = 1.0,
    target: str | None = None,
    statistics: Literal["live", "frozen"] | None = None,
    validation: float = 0.0,
    padding_index: Mapping[str, int] | None = None,
    scale_by_frequency: Collection[str] = (),
    checkpoint: StrPath | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    progress: Callable[[TrainingStep], None] | None = None,
    head_progress: Progress | None = None,
    **keywords: Unpack[Keywords],
) -> TrainReport:
    """Fine-tune gamma and beta, all weights or a new head on labelled `inputs`, and save the model.

    "head" replaces the last layer with one for the labels' classes, and needs no rate or epochs.
    `head_progress` counts the samples that it reads. "head+norms" and "head+all" go on from there,
    by default with frozen `statistics`, and the latter at a rate of 1e-5.

    `labels` is an array or its key in `inputs`; a folder of class folders needs neither. `lr`
    replaces the rate of `optimizer`, which is `Adam()` by default. `target` names the tensor that
    the loss is taken of. `padding_index` and `scale_by_frequency` name embedding weights.

    Checkpoints go to `checkpoint`, or else beside the first output until the run succeeds. If the
    loss stops being finite, the last good state is saved under a new name and `NormfoldError`
    raised.
    """
    every = 1 if checkpoint_every is None else checkpoint_every
    require_whole(1, epochs=epochs, checkpoint_every=every)
    scaled = [scale_by_frequency] if isinstance(scale_by_frequency, str) else scale_by_frequency
    optimizer, embeddings = (
        choose_optimizer(optimizer, lr, params),
        Embeddings(padding_index or {}, scaled),
    )
    statistics = statistics or usual_statistics(params)
    recipe = Recipe(
        params, optimizer, batch_size, seed, loss, loss_weight, statistics, validation, embeddings
    )
    job = Tuning(source, outputs, inputs, Settings(**keywords))
    fitting = HeadFitting(job, labels, target, recipe) if recipe.new_head else None
    job.check()
    if fitting is not None and not recipe.stepped:
        plain = Recipe(
            "head", Adam(), batch_size, seed, loss, 1.0, "frozen", validation, Embeddings()
        )
        if recipe.identity() != plain.identity() or epochs != EPOCHS or checkpoint or resume:
            job.warnings.append(
                "A head is fitted in one go, so the settings of steps and checkpoints had no "
                "effect. --params head+norms or head+all goes on with steps."
            )
        return _head_alone(job, recipe, fitting, head_progress)

    norms = job.find_norms(required=recipe.stepped == "norms")
    path = _checkpoint_path(job, checkpoint, resume, epochs)
    rows: Rows
    if fitting is None:
        rows, folders = find_labels(inputs, labels, job.classes, job.data.count)
        head, target = None, find_target(job.model, target, labels)
    else:
        rows, folders = fitting.labels, fitting.folders
        head, target = fitting.fit(head_progress), fitting.head.output
    trainer, identity = _set_up(job, recipe, norms, target, rows, folders)

    if resume:
        trainer.resume(path, identity, job.source)
        if trainer.step > epochs * trainer.steps_per_epoch:
            raise NormfoldError(f"'{path}' is already past epoch {epochs}. Give more --epochs.")
    resumed_at = trainer.step if resume else None
    try:
        trainer.run(epochs, partial(trainer.save, path, identity), checkpoint_every, progress)
    except DivergedError as error:
        rescued = _save_last_good(job, trainer.network.parameters, error)
        _retire(path, keep=checkpoint is not None)  # Resuming would only diverge again.
        advice = f"The last good state is in {rescued}. Try a lower --lr, or --clip."
        raise DivergedError(f"{error} {advice}") from None
    if trainer.loss_rose:
        job.warnings.append("The loss rose during training. Try a lower --lr.")

    network, steps, history = trainer.network, trainer.step, trainer.history
    counts = len(trainer.training), len(trainer.validation), network.weights.size
    tuned, size = network.parameters, network.batch_size
    del trainer, network  # Their buffers and sessions would add to the check's.
    conversion = job.write(tuned)
    _retire(path, keep=checkpoint is not None)
    return TrainReport(*counts, size, steps, resumed_at, history, conversion, folders, head)


def _head_alone(
    job: Tuning, recipe: Recipe, fitting: HeadFitting, progress: Progress | None
) -> TrainReport:
    head, (training, held_out) = fitting.fit(progress), recipe.split(job.data.count)
    counts = len(training), len(held_out), (head.features + 1) * len(head.classes)
    size = job.data.batch_size(recipe.batch_size, job.data.count)
    return TrainReport(*counts, size, 0, None, [], job.write({}), fitting.folders, head)


def _set_up(
    job: Tuning,
    recipe: Recipe,
    norms: list[ir.Node],
    target: str,
    labels: Rows,
    folders: ClassFolders | None,
) -> tuple[Trainer, dict[str, Any]]:
    """A trainer whose samples and labels are sound, and the identity of its checkpoints."""
    data, parameters = job.data, job.parameters(norms, recipe.stepped == "all")
    model = job.working_copy(parameters, [target])
    loss = attach_loss(model, data, labels, recipe.loss, float(recipe.loss_weight))
    if folders is not None:
        check_class_count(folders, job.classes, max(loss.sizes, default=2))  # One logit has two.
    split = training, held_out = recipe.split(data.count)
    size = data.batch_size(recipe.batch_size, len(training))
    network = Network(model, parameters, data, size, trainable=True, embeddings=recipe.embeddings)
    live = recipe.statistics == "live"
    trainer = Trainer(network, data, labels, loss, recipe.optimizer, *split, recipe.seed, live)
    identity = {
        "model": content_digest([job.source, *data_files(job.model)]),
        "samples": check_samples(data, labels, loss, size),
        **recipe.identity(),
        "target": target,
        "batch_size": int(size),
        "validation_samples": len(held_out),
    }
    del parameters
    job.store(network.parameters)  # Frees the weights as they were read.
    if folders is not None and folders.matched_by == "order":
        picked = samples_to_predict(np.asarray(labels))
        check_class_order(folders, labels[picked], trainer.predict(picked))
    return trainer, identity


def _checkpoint_path(job: Tuning, given: StrPath | None, resume: bool, epochs: int) -> Path:
    path = Path(f"{job.paths[0]}.checkpoint" if given is None else given)
    check_output(path, job.files)
    if any(path.resolve().is_relative_to(output.resolve()) for output in job.paths):
        raise NormfoldError(f"The checkpoint {path} is also an output. Choose another name.")
    if resume and not path.exists():
        raise NormfoldError(f"There is no checkpoint at '{path}'. Start without --resume.")
    if resume:
        read_header(path)
    elif os.path.lexists(path):
        check_replaceable(path, epochs, named=given is not None)
    return path


def _retire(checkpoint: Path, keep: bool) -> None:
    """The run's result is saved, so its checkpoint no longer needs guarding."""
    if not keep:
        checkpoint.unlink(missing_ok=True)
    elif checkpoint.exists():
        mark_finished(checkpoint)


def _save_last_good(job: Tuning, parameters: Mapping[str, Array], cause: DivergedError) -> Path:
    """As ONNX with its norms, to train from. It is not checked: a miss would only lose it."""
    first, endings = job.paths[0], itertools.chain([""], (f"-{n}" for n in itertools.count(2)))
    paths = (first.with_name(f"{first.stem}.last-good{ending}.onnx") for ending in endings)
    path = next(p for p in paths if not (os.path.lexists(p) or os.path.lexists(f"{p}.data")))
    try:
        job.store(parameters)
        settings = Settings(keep_norms=True, check=False)
        export(Source(job.model), plan_outputs([path], settings, job.model, job.files), None)
    except NormfoldError as error:
        raise DivergedError(f"{cause} The last good state could not be saved: {error}") from error
    return path
