"""Readings of the MIL ops that draw random numbers: the same distributions, but other draws."""

from typing import Any

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array
from normfold.runtime.formats.coreml.builder import Decoder, choose, dtype, fixed, rank, sizes
from normfold.runtime.graph.builder import Tensor

_ZERO, _HALF, _ONE = (np.array(number, np.float32) for number in (0, 0.5, 1))


def random_normal(
    b: Decoder, shape: Tensor, mean: Array = _ZERO, stddev: Array = _ONE, seed: int = -1
) -> Tensor:
    y = _drawn(b, "RandomNormal", shape, seed, mean=float(mean.item()), scale=float(stddev.item()))
    return b.cast(y, mean.dtype)


def random_uniform(
    b: Decoder, shape: Tensor, low: Array = _ZERO, high: Array = _ONE, seed: int = -1
) -> Tensor:
    y = _drawn(b, "RandomUniform", shape, seed, low=float(low.item()), high=float(high.item()))
    return b.cast(y, low.dtype)


def random_bernoulli(b: Decoder, shape: Tensor, prob: Array = _HALF, seed: int = -1) -> Tensor:
    hit = b.op("Less", _drawn(b, "RandomUniform", shape, seed), float(prob.item()))
    return b.cast(hit, prob.dtype)


def random_categorical(
    b: Decoder, x: Tensor, mode: str = "logits", size: int = 1, seed: int = -1
) -> Tensor:
    logits = b.cast(x, np.float32)
    if choose({"logits": False, "probs": True}, mode, "mode"):
        logits = b.op("Log", logits)
    if rank(x) != 2:
        logits = b.reshape(logits, [-1, *fixed(sizes(x)[-1:])])
    y: Tensor = b.op("Multinomial", logits, sample_size=size, seed=_seed(seed))
    if rank(x) != 2:
        y = b.reshape(y, b.join(b.shape(x, 0, -1), [size]))
    return b.cast(y, dtype(x))


def _drawn(b: Decoder, kind: str, shape: Tensor, seed: int, **law: Any) -> ir.Value:
    if isinstance(shape, np.ndarray):
        return b.op(kind, shape=[int(size) for size in shape.flat], seed=_seed(seed), **law)
    like = b.op("ConstantOfShape", b.cast(shape, np.int64))
    return b.op(f"{kind}Like", like, seed=_seed(seed), **law)


def _seed(seed: int) -> float | None:
    return None if seed < 0 else float(seed)
