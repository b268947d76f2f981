"""The training loop: steps, epochs, validation, and stopping safely."""

import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Rows
from normfold.runtime.layer.kernels.optimizers import Optimizer
from normfold.runtime.training.checkpoint import read_checkpoint, write_checkpoint
from normfold.runtime.training.dataset import Dataset, Minibatch, batches
from normfold.runtime.training.losses import Loss, Score
from normfold.runtime.training.network import Network
from normfold.runtime.training.norms import live, stored

MOMENTUM = 0.9
"""The share of the moving statistics that a step keeps, once there are enough steps for it."""

CHECKPOINT_SECONDS = 60

_BLOCK = 1 << 16  # The optimiser's many passes over so many weights stay in cache.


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
class Progress:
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
        for norm in network.norms if self.live_statistics else ():
            if norm.layout.per_channel * min(len(self.training), size) < 2 * size:
                raise NormfoldError(
                    f"Norm '{norm.name}' sees one value a channel in a batch, which has no "
                    "variance. Give more samples in larger batches, or --statistics frozen."
                )
        self._moments = [np.zeros_like(network.weights) for _ in range(self.optimizer.MOMENTS)]
        self._good = network.state.copy()
        self._tally = _Tally()
        self.steps_per_epoch = -(-len(self.training) // size)

    @property
    def loss_rose(self) -> bool:
        """One batch is a noisy yardstick, so it gets a wider margin than an epoch."""
        return self.history[-1].loss > min(2 * self.history[0].loss, 10 * self.first_loss)

    def resume(self, path: Path, identity: Mapping[str, Any]) -> None:
        position = read_checkpoint(path, identity, [self.network.state, *self._moments])
        self.step, self._tally = position["step"], _Tally(**position["tally"])
        self.first_loss = position["first_loss"]
        self.history = [Epoch(**epoch) for epoch in position["history"]]
        self._good[...] = self.network.state

    def save(self, path: Path, identity: Mapping[str, Any]) -> None:
        history = [asdict(epoch) for epoch in self.history]
        position = {"step": self.step, "tally": asdict(self._tally), "history": history}
        position["first_loss"] = self.first_loss
        write_checkpoint(path, identity, position, [self.network.state, *self._moments])

    @np.errstate(all="ignore")
    def run(
        self,
        epochs: int,
        save: Callable[[], None],
        every: int | None,
        progress: Callable[[Progress], None],
    ) -> None:
        """`save` follows each epoch and, within one, `every` so many steps or else the clock."""
        due, steps = time.monotonic() + CHECKPOINT_SECONDS, epochs * self.steps_per_epoch
        for number in range(len(self.history) + 1, epochs + 1):
            order = np.random.default_rng([self.seed, number]).permutation(self.training)
            done = self.step % self.steps_per_epoch
            for batch in islice(batches(order, self.network.batch_size), done, None):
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
                progress(Progress(self.step, steps, epoch, finished, saving))

    def take_step(self, batch: Minibatch) -> None:
        network = self.network
        network.forward(self.data.read(batch.indices), live if self.live_statistics else stored)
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
        for start in range(0, len(weights), _BLOCK):
            block = slice(start, start + _BLOCK)
            moments = [moment[block] for moment in self._moments]
            self.optimizer.apply(weights[block], gradients[block], moments, self.step)

    def _evaluate(self, indices: Array) -> tuple[float, float | None]:
        """Loss and accuracy as the saved model would have them."""
        tally = _Tally()
        for batch in batches(indices, self.network.batch_size):
            self.network.forward(self.data.read(batch.indices), stored)
            score, _ = self.loss(self.network.output, self.labels[batch.indices])
            self._require("loss", score.loss)
            tally.add(score, batch.fresh)
        return tally.means()

    def _require(self, what: str, values: Array) -> None:
        if np.isfinite(values).all():
            return
        if self.step == 0:
            raise NormfoldError(
                f"The {what} is not finite before any training. Check the model with "
                "`normfold run`, and that the samples are scaled as it expects."
            )
        self.network.state[...] = self._good
        raise DivergedError(f"Training stopped after step {self.step}: the {what} is not finite.")
