"""A tensor of the reference and its counterpart in the candidate."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array
from normfold.runtime.graph.lineage import Lineage


@dataclass(frozen=True)
class Pair:
    """candidate = scale * reference + shift, by `link`.

    `order` is the permutation of the candidate's axes, those of size one aside, that gives the
    reference's layout. A pair is not `sure` where the two tensors merely look alike.
    """

    reference: ir.Value
    candidate: ir.Value
    link: Lineage | None = None
    order: tuple[int, ...] | None = None
    sure: bool = True

    def fits(self, candidate: Array, shape: tuple[int, ...]) -> bool:
        """Whether the candidate's tensor can stand for one of this shape."""
        if self.order is not None and len(self.order) != candidate.squeeze().ndim:
            return False
        if self.link is not None:
            try:
                shapes = self.link.scale.shape, self.link.shift.shape, candidate.shape
                if np.broadcast_shapes(*shapes) != candidate.shape:
                    return False
            except ValueError:
                return False
        return candidate.size == int(np.prod(shape))

    def laid_out(self, candidate: Array, shape: tuple[int, ...]) -> Array:
        """The candidate's numbers in the reference's layout."""
        if self.order is not None:
            candidate = candidate.squeeze().transpose(self.order)
        return candidate.reshape(shape)

    def linked(self, reference: Array, candidate_shape: tuple[int, ...]) -> Array:
        """The numbers that the candidate should hold, in the reference's layout."""
        if self.link is None:
            return reference
        moved: Array = reference.reshape(candidate_shape) * self.link.scale + self.link.shift
        return moved.reshape(reference.shape).astype(reference.dtype)

    def to_candidate(self, reference: Array, own: Array) -> Array:
        """A tensor of the reference in the terms and layout of the candidate's `own`."""
        reference = self.linked(reference, own.shape)
        if self.order is not None:
            reference = reference.squeeze().transpose(np.argsort(self.order))
        return np.asarray(reference.reshape(own.shape), own.dtype, order="C")

    def to_reference(self, candidate: Array, own: Array) -> Array:
        """The candidate's tensor in the reference's terms; `own` fills in for a scale of 0."""
        if self.link is not None:
            undone = (candidate - self.link.shift) / self.link.scale
            candidate = np.where(self.link.scale == 0, own.reshape(candidate.shape), undone)
        return np.asarray(self.laid_out(candidate, own.shape), own.dtype, order="C")


TensorPairs = dict[ir.Value, Pair]
"""By the reference's tensor."""
