"""What compression did, and what it cost."""

from dataclasses import dataclass

from normfold.converter.parity.loss import OutputLoss


@dataclass(frozen=True)
class LayerWidth:
    """A layer has so many `weights`, of `bits` bits each. With `integer`, it computes in 8 bits."""

    name: str
    bits: int
    weights: int
    integer: bool = False


@dataclass(frozen=True)
class CompressionReport:
    """`bits_per_weight` is the whole file's size over the number of weights in `layers`.

    The `losses` were measured on `samples` that did not calibrate. With `made_samples`, those were
    made from the norms.
    """

    layers: list[LayerWidth]
    bits_per_weight: float
    samples: int
    made_samples: bool
    losses: list[OutputLoss]
