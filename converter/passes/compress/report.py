"""What compression did, and what it cost."""

from dataclasses import asdict, dataclass
from typing import Any

import onnx_ir as ir

from normfold.converter.parity.loss import OutputLoss
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.record import Record

LOSSES = Record("normfold.losses", 1)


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


def record_losses(model: ir.Model, losses: list[OutputLoss], samples: int, made: bool) -> None:
    fields = {"losses": list(map(asdict, losses)), "samples": samples, "made_samples": made}
    model.metadata_props.update(LOSSES.dump(fields))


def recorded_losses(model: ir.Model) -> tuple[list[OutputLoss], int, bool] | None:
    """None unless we compressed the model, and can read the record."""

    def checked(row: dict[str, Any]) -> OutputLoss:
        top1 = None if row["top1_agreement"] is None else float(row["top1_agreement"])
        numbers = float(row["loss"]), float(row["limit"]), top1
        return OutputLoss(row["name"], bool(row["passed"]), *numbers, row["part"])

    try:
        return LOSSES.load(
            model.metadata_props,
            lambda f: (list(map(checked, f["losses"])), int(f["samples"]), bool(f["made_samples"])),
        )
    except NormfoldError:
        return None
