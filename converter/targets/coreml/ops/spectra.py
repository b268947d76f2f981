"""Fourier transforms, as audio networks begin with. MIL has none, so they are linear layers."""

import numpy as np
import onnx_ir as ir

from normfold.converter.targets.coreml import mil, sizes
from normfold.converter.targets.coreml.mil import Unsupported, Var, integers, mb
from normfold.converter.targets.coreml.sizes import fixed_size
from normfold.runtime.base.types import Array

MAX_LENGTH = 4096
"""The weights grow with the square of the length."""


def _basis(bins: int, samples: int, length: int, sign: int) -> Array:
    if max(length, samples) > MAX_LENGTH:
        raise Unsupported(f"it transforms more than {MAX_LENGTH} samples at once")
    turns = np.outer(np.arange(bins), np.arange(samples)) % length / length
    return np.exp(sign * 2j * np.pi * turns) * (np.arange(samples) < length)  # type: ignore[no-any-return]


def _in_parts(basis: Array, parts: int) -> Array:
    """A complex matrix as [bin, real or imaginary, sample, real or imaginary]."""
    blocks = np.array([[basis.real, -basis.imag], [basis.imag, basis.real]])
    return blocks.transpose(2, 0, 3, 1)[..., :parts]


def stft(node: ir.Node, signal: Var, step: Var, window: Var = None, length: Var = None) -> Var:
    if window is None and length is None:
        raise Unsupported("it has neither a window nor a frame length")
    taper = np.ones(integers(length)[0]) if window is None else mil.wide(window)
    bins = taper.size // 2 + 1 if node.attributes.get_int("onesided", 1) else taper.size
    if signal.rank == 2:  # PyTorch leaves the last axis out.
        signal = sizes.unsqueeze(signal, [2])
    parts = fixed_size(signal, 2)
    weight = _in_parts(_basis(bins, taper.size, taper.size, -1) * taper, parts)
    weight = weight.reshape(2 * bins, taper.size, parts).swapaxes(1, 2)
    y = mb.conv(x=sizes.swap(signal, 1, 2), weight=weight, strides=integers(step))
    batch, _, frames = sizes.sizes(y)
    return sizes.reshape(sizes.swap(y, 1, 2), [batch, frames, bins, 2])


def dft(node: ir.Node, x: Var, length: Var = None, axis: Var = None) -> Var:
    chosen = (-2 if axis is None else integers(axis)[0]) % x.rank
    inverse, onesided = (node.attributes.get_int(key, 0) for key in ("inverse", "onesided"))
    samples, parts = fixed_size(x, chosen), fixed_size(x, -1)
    natural = 2 * (samples - 1) if inverse and onesided else samples
    count = natural if length is None else integers(length)[0]
    bins = count // 2 + 1 if onesided and not inverse else count
    basis = _basis(bins, samples, count, 1 if inverse else -1) / (count if inverse else 1)
    weight = _in_parts(basis, parts)
    if inverse and onesided:  # A real signal: each bin also stands for its missing mirror image.
        doubled = 2 * np.arange(samples)
        weight = weight[:, :1] * (np.sign(count - doubled) + (doubled > 0) * 1.0).clip(0)[:, None]
    x = sizes.swap(x, chosen, -2)
    flat = sizes.reshape(x, [-1, samples * parts])
    y = mb.linear(x=flat, weight=weight.reshape(-1, samples * parts))
    return sizes.swap(sizes.reshape(y, [*sizes.sizes(x)[:-2], *weight.shape[:2]]), chosen, -2)
