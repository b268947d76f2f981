"""Measuring every norm's statistics again, in one pass over unlabelled samples."""

from dataclasses import dataclass

import numpy as np

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Progress
from normfold.runtime.layer.kernels.protocol import Layout, Moments
from normfold.runtime.training.dataset import Dataset, batches
from normfold.runtime.training.network import Network
from normfold.runtime.training.norms import FusedNorm, stored


@dataclass(frozen=True)
class Movement:
    """How far a norm's statistics moved, on average over its channels.

    `shift` is the change of the mean in standard deviations, and `spread` the factor, up or down,
    by which the standard deviation changed. `values` is how many each channel was measured on.
    """

    name: str
    shift: float
    spread: float
    values: int


class _Pool:
    """The exact mean and variance of all that one norm has been given, each sample once."""

    def __init__(self, norm: FusedNorm, blend: float) -> None:
        self._norm, self._blend = norm, blend
        self._old = self._pooled = stored(norm, norm.mean)
        self._count = 0

    def add(self, x: Array) -> Moments:
        kernels, layout = self._norm.kernels, Layout(*x.shape)
        batch = kernels.statistics(x, layout)
        self._count += layout.per_channel
        share = layout.per_channel / self._count
        self._pooled = batch if share == 1 else kernels.merge(self._pooled, batch, share)
        return self._blended()

    def _blended(self) -> Moments:
        if not self._blend:  # Even NaN among the old statistics can then be replaced.
            return self._pooled
        pairs = zip(self._old, self._pooled, strict=True)
        return Moments(*(self._blend * old + (1 - self._blend) * new for old, new in pairs))

    def commit(self) -> Movement:
        norm, old, new = self._norm, self._old, self._blended()
        norm.mean[...], norm.variance[...] = new
        if not np.isfinite([norm.mean, norm.variance]).all():
            raise NormfoldError(
                f"The input of norm '{norm.name}' is not finite on these samples. "
                "Check that they are scaled as the model expects."
            )
        before, after = (m.variance + max(norm.epsilon, 1e-30) for m in (old, new))
        shift = np.mean(abs(new.mean - old.mean) / np.sqrt((before + after) / 2))
        spread = np.exp(np.mean(abs(np.log(after / before))) / 2)
        return Movement(norm.name, float(shift), float(spread), self._count)


@np.errstate(all="ignore")
def measure(
    network: Network, data: Dataset, blend: float, seed: int, progress: Progress
) -> list[Movement]:
    """Replace the network's statistics, keeping the share `blend` of the old ones.

    Each batch is normalised by the statistics of all samples so far, not by its own, so what
    later norms see approaches what they will see in use, whatever the batch size.
    """
    size = network.batch_size
    if not blend:
        network.require_variance(data.count, "--blend")
    pools = {norm: _Pool(norm, blend) for norm in network.norms}
    order, done = np.random.default_rng(seed).permutation(data.count), 0
    for batch in batches(order, size):

        def pooled(norm: FusedNorm, x: Array, fresh: int = batch.fresh) -> Moments:
            return pools[norm].add(x[: -(-len(x) * fresh // size)])

        network.forward(batch.indices, pooled)
        done += batch.fresh
        progress(done, data.count)
    moved = [pool.commit() for pool in pools.values()]
    return sorted(moved, key=lambda move: -(move.shift + np.log(move.spread)))
