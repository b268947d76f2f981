"""How a network's blobs are held in the graph.

A modern network's blobs have exact shapes. In a legacy one every blob has five axes, [sequence,
batch, channel, height, width], which would make a poor ONNX graph. So a legacy blob is held at
rank 4 while its sequence has one step, and at rank 2 once it has been flattened.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from normfold.runtime.formats.coreml.builder import Decoder, positive, rank, sizes
from normfold.runtime.graph.builder import Tensor


@dataclass(frozen=True)
class Net:
    b: Decoder
    legacy: bool

    def is_flat(self, x: Tensor) -> bool:
        return self.legacy and rank(x) == 2

    def channel_axis(self, x: Tensor) -> int:
        return 1 if self.is_flat(x) else positive(-3, rank(x))

    def lift(self, x: Tensor, least: int = 4) -> Tensor:
        """A legacy blob with at least 4 of its axes, or all 5."""
        if self.is_flat(x) and least > 2:
            x = self.b.unsqueeze(x, [2, 3])
        if self.legacy and rank(x) < least:
            x = self.b.unsqueeze(x, [0])
        return x

    def settle(self, x: Tensor) -> Tensor:
        """A layer's result in the form in which it is held."""
        if self.legacy and rank(x) == 5 and sizes(x)[0] == 1:
            return self.b.squeeze(x, [0])
        return x

    def alike(self, blobs: Sequence[Tensor]) -> list[Tensor]:
        """Blobs in a form in which they broadcast as Core ML's do."""
        return [self.lift(x, max(map(rank, blobs))) for x in blobs]

    def on_images(self, x: Tensor, step: Callable[[Tensor], Tensor]) -> Tensor:
        """Apply a step that takes [batch, channel, height, width]: all leading axes are batch."""
        b, x = self.b, self.lift(x)
        front = sizes(x)[: positive(-3, rank(x))]
        if not front:
            return b.squeeze(step(b.unsqueeze(x, [0])), [0])
        spare = [axis for axis, size in enumerate(front) if size == 1][: len(front) - 1]
        if len(spare) == len(front) - 1:
            return b.unsqueeze(step(b.squeeze(x, spare)), spare)
        images = self.reshape(x, b.join([-1], b.shape(x, -3)), (None, *sizes(x)[-3:]))
        y = step(images)
        return self.reshape(y, b.join(b.shape(x, 0, -3), b.shape(y, 1)), front + sizes(y)[1:])

    def reshape(self, x: Tensor, shape: Tensor, known: Sequence[int | None]) -> Tensor:
        """Reshape, keeping the sizes that inference cannot see in a computed shape."""
        y = self.b.reshape(x, shape)
        if isinstance(y, ir.Value) and isinstance(shape, ir.Value):
            y.shape = ir.Shape(known)
        return y
