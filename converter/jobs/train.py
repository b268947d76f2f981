"""`train`: fine-tune a saved model on labelled samples, without its framework."""

import hashlib
import math
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, Unpack, get_args

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from normfold.converter.jobs.tuning import Tuning
from normfold.converter.pipeline.reports import ConversionReport
from normfold.converter.pipeline.settings import Keywords, Settings, takes_settings
from normfold.runtime.base.arguments import require_choice, require_fraction, require_whole
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.files import StrPath, check_output
from normfold.runtime.base.types import REAL, Array, Rows
from normfold.runtime.graph.interface import output_specs
from normfold.runtime.layer.kernels.optimizers import SGD, Adam, Optimizer
from normfold.runtime.samples.read import SampleSource, read_labels
from normfold.runtime.training.checkpoint import read_header
from normfold.runtime.training.dataset import Dataset, batches
from normfold.runtime.training.losses import Head, Loss, LossName, choose_loss, expose_logits
from normfold.runtime.training.network import Embeddings, Network
from normfold.runtime.training.tape import shape as shape_of
from normfold.runtime.training.trainer import DivergedError, Epoch, Progress, Trainer


@dataclass(frozen=True)
class TrainReport:
    """`parameters` counts the numbers that were trained; `resumed_at` is a step."""

    samples: int
    validation_samples: int
    parameters: int
    batch_size: int
    steps: int
    resumed_at: int | None
    epochs: list[Epoch]
    conversion: ConversionReport


@takes_settings
def train(
    source: StrPath,
    *outputs: StrPath,
    inputs: SampleSource,
    labels: str | ArrayLike | None = None,
    params: Literal["norms", "all"] = "norms",
    epochs: int = 3,
    lr: float | None = None,
    optimizer: Optimizer | None = None,
    batch_size: int = 64,
    seed: int = 0,
    loss: LossName = "cross-entropy",
    loss_weight: float = 1.0,
    target: str | None = None,
    statistics: Literal["live", "frozen"] = "live",
    validation: float = 0.0,
    padding_index: Mapping[str, int] | None = None,
    scale_by_frequency: Collection[str] = (),
    checkpoint: StrPath | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    progress: Callable[[Progress], None] | None = None,
    **keywords: Unpack[Keywords],
) -> TrainReport:
    """Fine-tune gamma and beta, or all weights, on labelled `inputs`, and save the model.

    `labels` is an array or its key in `inputs`; a folder of class folders needs neither. `lr`
    replaces the rate of `optimizer`, which is `Adam()` by default. `target` names the tensor that
    the loss is taken of. `padding_index` and `scale_by_frequency` name embedding weights.

    Checkpoints go to `checkpoint`, or else beside the first output until the run succeeds. If the
    loss stops being finite, the last good state is saved and `NormfoldError` raised.
    """
    require_whole(1, epochs=epochs, batch_size=batch_size)
    require_whole(1, checkpoint_every=1 if checkpoint_every is None else checkpoint_every)
    require_whole(0, seed=seed)
    require_fraction(validation=validation)
    require_choice("params", params, ("norms", "all"))
    require_choice("statistics", statistics, ("live", "frozen"))
    require_choice("loss", loss, get_args(LossName))
    if not (isinstance(loss_weight, REAL) and 0 < loss_weight < math.inf):
        raise NormfoldError(f"loss_weight must be finite and above 0, got {loss_weight!r}.")
    if not isinstance(optimizer := optimizer or Adam(), SGD | Adam):
        raise NormfoldError(f"optimizer must be SGD(...) or Adam(...), got {optimizer!r}.")
    optimizer = optimizer if lr is None else replace(optimizer, learning_rate=lr)
    scaled = [scale_by_frequency] if isinstance(scale_by_frequency, str) else scale_by_frequency
    embeddings = Embeddings({k: int(v) for k, v in (padding_index or {}).items()}, sorted(scaled))

    job = Tuning(source, outputs, inputs, Settings(**keywords))
    if params == "norms":
        job.require_norms()
    path = _checkpoint_path(job, checkpoint, resume)
    data, targets = job.data, _labels(job, inputs, labels)
    parameters, target = job.parameters(params == "all"), _target(job.model, target, labels)
    model = job.working_copy(parameters, [target])
    measured = _loss(model, data, targets, loss, float(loss_weight))
    training, held_out = _split(data.count, validation, seed)
    size = data.batch_size(batch_size, len(training))
    network = Network(model, parameters, data, size, trainable=True, embeddings=embeddings)
    live = statistics == "live"
    trainer = Trainer(network, data, targets, measured, optimizer, training, held_out, seed, live)

    identity = {
        "model": _model_digest(job.model),
        "samples": _checked_digest(data, targets, measured, size),
        **{"params": params, "target": target, "loss": loss, "loss_weight": float(loss_weight)},
        **{"optimizer": type(optimizer).__name__, **asdict(optimizer), **asdict(embeddings)},
        **{"batch_size": int(size), "seed": int(seed), "statistics": statistics},
        "validation_samples": len(held_out),
    }
    del parameters
    job.store(network.parameters)  # Frees the weights as they were read.
    if resume:
        trainer.resume(path, identity)
        if trainer.step > epochs * trainer.steps_per_epoch:
            raise NormfoldError(f"'{path}' is already past epoch {epochs}. Give more --epochs.")
    resumed_at, failure = trainer.step if resume else None, None
    try:
        trainer.run(
            epochs, partial(trainer.save, path, identity), checkpoint_every, progress or _ignore
        )
    except DivergedError as error:
        failure = str(error)
    if failure is None and trainer.loss_rose:
        job.warnings.append("The loss rose during training. Try a lower --lr.")

    history, steps = trainer.history, trainer.step
    tuned, trained = network.parameters, network.weights.size
    del trainer, network, model  # Their buffers and sessions would add to the check's.
    if failure is not None:
        raise DivergedError(f"{failure} {_rescue(job, tuned)} Try a lower --lr, or --clip.")
    conversion = job.write(tuned)
    if checkpoint is None:
        path.unlink(missing_ok=True)
    return TrainReport(
        len(training), len(held_out), trained, size, steps, resumed_at, history, conversion
    )


def _ignore(progress: Progress) -> None:
    pass


def _rescue(job: Tuning, parameters: Mapping[str, Array]) -> str:
    try:
        job.write(parameters)
    except NormfoldError as error:
        return f"The last good state could not be saved: {error}"
    return f"The last good state is in {' and '.join(map(str, job.paths))}."


def _checkpoint_path(job: Tuning, given: StrPath | None, resume: bool) -> Path:
    path = Path(f"{job.paths[0]}.checkpoint" if given is None else given)
    check_output(path, job.files)
    if any(path.resolve().is_relative_to(output.resolve()) for output in job.paths):
        raise NormfoldError(f"The checkpoint {path} is also an output. Choose another name.")
    if resume and not path.exists():
        raise NormfoldError(f"There is no checkpoint at '{path}'. Start without --resume.")
    if resume or (given is not None and path.exists()):
        read_header(path)  # Never write over a file of another kind.
    return path


def _labels(job: Tuning, inputs: SampleSource, labels: str | ArrayLike | None) -> Rows:
    if labels is None and not (isinstance(inputs, str | os.PathLike) and Path(inputs).is_dir()):
        raise NormfoldError("Name the array of --inputs that holds the labels, with --labels.")
    if labels is None or isinstance(labels, str):
        rows, _ = read_labels(inputs, labels, job.classes)
    else:
        rows, _ = read_labels({"labels": labels}, "labels")
    if rows.shape[0] != job.data.count:
        raise NormfoldError(f"There are {job.data.count} samples but {rows.shape[0]} labels.")
    return rows


def _target(model: ir.Model, given: str | None, labels: object) -> str:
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


def _loss(model: ir.Model, data: Dataset, labels: Rows, name: LossName, weight: float) -> Loss:
    output = model.graph.outputs[0]
    sizes = shape_of(output)
    if sizes[:1] == (data.per_run,):
        sizes = sizes[1:]
    elif data.per_run > 1:
        raise NormfoldError(f"Output '{output.name}' does not have the samples on its first axis.")
    head = expose_logits(output) if name == "cross-entropy" else Head()
    return choose_loss(name, weight, head, sizes, np.asarray(labels[:1]))


def _split(count: int, validation: float, seed: int) -> tuple[Array, Array]:
    held = max(round(count * validation), 1) if validation else 0
    if held >= count:
        raise NormfoldError(f"A validation split of {count} samples leaves none to train on.")
    order = np.random.default_rng(seed).permutation(count)
    return order[held:], order[:held]


def _model_digest(model: ir.Model) -> str:
    digest = hashlib.sha256(" ".join(node.op_type for node in model.graph).encode())
    for value in model.graph.initializers.values():
        if value.const_value is not None:
            digest.update(value.const_value.tobytes())
    return digest.hexdigest()


def _checked_digest(data: Dataset, labels: Rows, loss: Loss, size: int) -> str:
    """One pass over the samples, so that a bad one is found before any training."""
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
