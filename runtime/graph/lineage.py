"""Which tensor of the source each tensor of a converted model stands for.

One rule holds through all passes: a value bears a source tensor's name only while it holds that
tensor's numbers. A pass that changes what a value holds calls `mark_rescaled` or
`mark_replaced`, which rename it. `record` saves the relations in the model's metadata and
`recorded` reads them back.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike, NDArray

from normfold.runtime.base.record import Record

PAIRING = Record("normfold.pairing", 1)
_META = "normfold.lineage"
_NEW = ".new"


@dataclass(frozen=True)
class Lineage:
    """value = scale * source + shift, where both broadcast against the value."""

    source: str
    scale: NDArray[np.float64]
    shift: NDArray[np.float64]


def mark_rescaled(value: ir.Value, scale: ArrayLike, shift: ArrayLike = 0.0) -> None:
    """Note that a value now holds `scale * old + shift`; both must broadcast against it."""
    assert value.name is not None
    scale, shift = np.asarray(scale, np.float64), np.asarray(shift, np.float64)
    if _META not in value.meta:
        value.meta[_META] = Lineage(value.name, scale, shift)
        value.name += ".scaled"
    elif (old := value.meta[_META]) is not None:
        value.meta[_META] = Lineage(old.source, scale * old.scale, scale * old.shift + shift)


def mark_replaced(value: ir.Value) -> None:
    """Note that a value no longer stands for any tensor of the source."""
    if _META not in value.meta:
        value.name = f"{value.name}{_NEW}"
    value.meta[_META] = None


def is_replacement(name: str) -> bool:
    """Whether a saved tensor's name says that it stands for no tensor of the source."""
    return name.endswith(_NEW)


def takes_over(value: ir.Value, old: ir.Value) -> None:
    """Note that a value holds what `old`, which is to be removed, held; it takes that name."""
    value.name = old.name
    value.meta.pop(_META, None)
    if _META in old.meta:
        value.meta[_META] = old.meta[_META]


def record(model: ir.Model) -> None:
    """Store the relations of the main graph's tensors, once their names are final."""
    values = (value for node in model.graph for value in node.outputs)
    _store(model, {str(v.name): v.meta[_META] for v in values if v.meta.get(_META) is not None})


def _store(model: ir.Model, links: dict[str, Lineage]) -> None:
    moved = {
        name: [link.source, link.scale.tolist(), link.shift.tolist()]
        for name, link in links.items()
    }
    model.metadata_props.update(PAIRING.dump({"rescaled": moved}))


def rebase(model: ir.Model, earlier: ir.Model) -> None:
    """Make a model's record relate it to an `earlier` stage of its own, and not to the source."""
    links, base = recorded(model) or {}, recorded(earlier) or {}
    for name in links.keys() & base.keys():
        old, new = base[name], links.pop(name)
        scale = np.where(old.scale == 0, 1, new.scale / np.where(old.scale == 0, 1, old.scale))
        if (scale != 1).any() or (new.shift != old.shift).any():
            links[name] = Lineage(name, scale, new.shift - scale * old.shift)
    _store(model, links)


def recorded(model: ir.Model) -> dict[str, Lineage] | None:
    """The stored relations by tensor name; None for a model that another tool wrote."""
    return PAIRING.load(
        model.metadata_props,
        lambda fields: {
            name: Lineage(source, np.asarray(scale, np.float64), np.asarray(shift, np.float64))
            for name, (source, scale, shift) in fields["rescaled"].items()
        },
    )
