"""The training loop: steps, epochs, validation, and stopping safely."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Rows
from normfold.runtime.formats.table import read_model
from normfold.runtime.layer.kernels.optimizers import Optimizer
from normfold.runtime.training import checkpoint
from normfold.runtime.training.dataset import Dataset, Minibatch, batches
from normfold.runtime.training.first_checkpoints import is_same_model, name_arrays
from normfold.runtime.training.losses import Loss, Score
from normfold.runtime.training.network import Network, split_like
from normfold.runtime.training.norms import live, stored
from normfold.runtime.training.workers import Workers

MOMENTUM = 0.9
"""The share of the moving statistics that a step keeps, once there are enough steps for it."""

CHECKPOINT_SECONDS = 60

_BLOCK = 1 << 17  # The optimiser's many passes over so many weights stay in cache.


class DivergedError(NormfoldError):
    """The loss or a gradient is not finite. The network is back in its last good state."""


@dataclass(frozen=True)
class Epoch:
    """Means over an epoch's steps so far and, once it is over, over the validation samples."""

    number: int
    loss: float
    accuracy: float | None
    validation_loss: float | None = None
    validation_accuracy: float | None = None


@dataclass(frozen=True)
class TrainingStep:
    """`step` of all `steps` is done. It may have `finished` the epoch, and been `saved`."""

    step: int
    steps: int
    epoch: Epoch
    finished: bool
    saved: bool


@dataclass
class _Tally:
    samples: int = 0
    loss: float = 0.0
    hits: float | None = None

    def add(self, score: Score, fresh: int) -> None:
        self.samples += fresh
        self.loss += float(score.loss[:fresh].sum())
        if score.accuracy is not None:
            self.hits = (self.hits or 0) + float(score.accuracy[:fresh].sum())

    def means(self) -> tuple[float, float | None]:
        return self.loss / self.samples, None if self.hits is None else self.hits / self.samples


@dataclass
class Trainer:
    """Trains on the samples numbered in `training`, in an order that only `seed` decides."""

    network: Network
    data: Dataset
    labels: Rows
    loss: Loss
    optimizer: Optimizer
    training: Array
    validation: Array
    seed: int
    live_statistics: bool
    step: int = 0
    first_loss: float = 0.0
    history: list[Epoch] = field(default_factory=list)

    def __post_init__(self) -> None:
        network, size = self.network, self.network.batch_size
        if self.live_statistics:
            network.require_variance(len(self.training), "--statistics frozen")
        self._moments = [np.zeros_like(network.weights) for _ in range(self.optimizer.MOMENTS)]
        self._good = network.state.copy()
        self._tally, self._workers = _Tally(), Workers()
        self.steps_per_epoch = -(-len(self.training) // size)

    @property
    def loss_rose(self) -> bool:
        """One batch is a noisy yardstick, so it gets a wider margin than an epoch."""
        return self.history[-1].loss > min(2 * self.history[0].loss, 10 * self.first_loss)

    def resume(self, path: Path, identity: Mapping[str, Any], source: Path) -> None:
        header, network = checkpoint.read_header(path), self.network
        if header.version == 1:
            stored_arrays = self._migrate(path, header, identity, source)
        else:
            checkpoint.check_identity(path, header, identity)
            stored_arrays = checkpoint.read_arrays(path, header)
        # A parameter that the checkpoint lacks, such as a bias of zeros that canonical form has
        # gained since, starts its training here.
        arrays = self._arrays()
        for name, array in stored_arrays.items():
            if name not in arrays or arrays[name].shape != array.shape:
                raise checkpoint.another_run(path, "parameters")
            arrays[name][...] = array
        position = header.position
        self.step, self._tally = position["step"], _Tally(**position["tally"])
        self.first_loss = position["first_loss"]
        self.history = [Epoch(**epoch) for epoch in position["history"]]
        self._good[...] = network.state

    def _migrate(
        self, path: Path, header: checkpoint.RunHeader, identity: Mapping[str, Any], source: Path
    ) -> dict[str, Array]:
        """The arrays of a version 1 checkpoint, under today's names."""
        checkpoint.check_identity(path, header, {k: v for k, v in identity.items() if k != "model"})
        network, batch = self.network, next(self._batches(1))
        network.forward(batch.indices, live if self.live_statistics else stored)
        score, _ = self.loss(network.output, self.labels[batch.indices])
        flat, trained = checkpoint.read_arrays(path, header), list(network.named_gradients)
        groups = name_arrays(flat, network.parameters, trained, read_model(source))
        if groups is None or not is_same_model(header, float(score.loss[: batch.fresh].mean())):
            raise checkpoint.another_run(path, "model")
        return _stored_names(groups)

    def save(self, path: Path, identity: Mapping[str, Any]) -> None:
        history = [asdict(epoch) for epoch in self.history]
        position = {"step": self.step, "tally": asdict(self._tally), "history": history}
        position["first_loss"] = self.first_loss
        checkpoint.write_checkpoint(path, checkpoint.RunHeader(identity, position), self._arrays())

    def _arrays(self) -> dict[str, Array]:
        """Views of all that a step changes."""
        moments = [split_like(moment, self.network.named_gradients) for moment in self._moments]
        return _stored_names([self.network.parameters, *moments])

    def _batches(self, epoch: int) -> Iterator[Minibatch]:
        order = np.random.default_rng([self.seed, epoch]).permutation(self.training)
        return batches(order, self.network.batch_size)

    @np.errstate(all="ignore")
    def predict(self, indices: Array) -> list[Array]:
        """The class of each sample, by the stored statistics and then by each batch's own.

        The latter undo much of a shift in the data.
        """
        network, predictions = self.network, []
        for choose in (stored, live) if network.norms else (stored,):
            found = []
            for batch in batches(indices, network.batch_size):
                network.forward(batch.indices, choose)
                y = network.output[: batch.fresh]
                found.append(y.argmax(1) if y.shape[1] > 1 else y[:, 0] > self._threshold)
            predictions.append(np.concatenate(found).astype(np.int64))
        return predictions

    @property
    def _threshold(self) -> float:
        """Above this, a lone output says class 1. It is a logit unless it is fitted to 0 and 1."""
        return 0.5 if self.loss.kind == "squares" else 0.0

    @np.errstate(all="ignore")
    def run(
        self,
        epochs: int,
        save: Callable[[], None],
        every: int | None,
        progress: Callable[[TrainingStep], None] | None,
    ) -> None:
        """`save` follows each epoch and, within one, `every` so many steps or else the clock."""
        due, steps = time.monotonic() + CHECKPOINT_SECONDS, epochs * self.steps_per_epoch
        for number in range(len(self.history) + 1, epochs + 1):
            done = self.step % self.steps_per_epoch
            for batch in islice(self._batches(number), done, None):
                self.take_step(batch)
                epoch = Epoch(number, *self._tally.means())
                finished = self.step % self.steps_per_epoch == 0
                saving = finished or (self.step % every == 0 if every else time.monotonic() > due)
                if saving:
                    self._evaluate(batch.indices)  # Only weights that work are saved.
                    if finished:
                        held = self._evaluate(self.validation) if len(self.validation) else ()
                        epoch = Epoch(number, *self._tally.means(), *held)
                        self.history.append(epoch)
                        self._tally = _Tally()
                    save()
                    due = time.monotonic() + CHECKPOINT_SECONDS
                if progress is not None:
                    progress(TrainingStep(self.step, steps, epoch, finished, saving))

    def take_step(self, batch: Minibatch) -> None:
        network = self.network
        network.forward(batch.indices, live if self.live_statistics else stored)
        score, dy = self.loss(network.output, self.labels[batch.indices])
        self._require("loss", score.loss)
        self._good[...] = network.state
        network.backward(dy)
        self._require("gradient", network.gradients)

        self.step += 1
        self._tally.add(score, batch.fresh)
        if self.step == 1:
            self.first_loss = self._tally.means()[0]
        network.update(self._optimise)
        # The old statistics belong to other data, so a short run must not be left with them.
        share = max(1 - MOMENTUM, 1 / self.step)
        for norm in network.norms if self.live_statistics else ():
            for moving, now in zip((norm.mean, norm.variance), norm.moments, strict=True):
                moving[...] = (1 - share) * moving + share * now
        self._require("update", network.state)

    def _optimise(self, weights: Array, gradients: Array) -> None:
        def apply(block: slice) -> None:
            moments = [moment[block] for moment in self._moments]
            self.optimizer.apply(weights[block], gradients[block], moments, self.step)

        self._by_block(len(weights), apply)

    def _by_block(self, size: int, work: Callable[[slice], object]) -> None:
        @np.errstate(all="ignore")  # It holds for one thread only.
        def run(worker: int, index: int) -> None:
            work(slice(index * _BLOCK, (index + 1) * _BLOCK))

        self._workers.run(-(-size // _BLOCK), run)

    def _evaluate(self, indices: Array) -> tuple[float, float | None]:
        """Loss and accuracy as the saved model would have them."""
        tally = _Tally()
        for batch in batches(indices, self.network.batch_size):
            self.network.forward(batch.indices, stored)
            score, _ = self.loss(self.network.output, self.labels[batch.indices])
            self._require("loss", score.loss)
            tally.add(score, batch.fresh)
        return tally.means()

    def _require(self, what: str, values: Array) -> None:
        if np.isfinite(values.min()) and np.isfinite(values.max()):
            return
        if self.step == 0:
            raise NormfoldError(
                f"The {what} is not finite before any training. Check the model with "
                "`normfold run`, and that the samples are scaled as it expects."
            )
        self.network.state[...] = self._good
        raise DivergedError(f"Training stopped after step {self.step}: the {what} is not finite.")


def _stored_names(groups: Sequence[Mapping[str, Array]]) -> dict[str, Array]:
    """The parameters, and then each of the optimiser's moments, as a checkpoint names them."""
    prefixes = ["parameter", *(f"moment{index}" for index in range(1, len(groups)))]
    pairs = zip(prefixes, groups, strict=True)
    return {f"{prefix}/{name}": array for prefix, group in pairs for name, array in group.items()}
