"""Weights that the graph holds as floats, but that their source stored in fewer bits.

The graph remembers how, by the weights' numbers and not by their place. So no pass needs to know,
and a writer can store them in the same way wherever they are still the same.
"""

import hashlib
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from normfold.runtime.base.types import Array

_KEY = "normfold.packed"


@dataclass(frozen=True)
class PackedForm:
    """Result `index` of a `constexpr_` op of Core ML. Each array comes with its MIL type's name,
    since numbers of a few bits are held in a byte each."""

    op: str
    arguments: dict[str, "tuple[Array, str] | PackedForm"]
    index: int = 0


def _fingerprint(array: Array) -> tuple[int, bytes]:
    with np.errstate(over="ignore"):
        half = np.ascontiguousarray(array, np.float16)
    return array.size, hashlib.blake2b(half.view(np.uint8).data, salt=b"%d" % len(array)).digest()


def remember_packed(graph: ir.Graph, array: Array, packed: PackedForm) -> None:
    graph.meta[_KEY] = {**graph.meta.get(_KEY, {}), _fingerprint(array): packed}


def packed_form(graph: ir.Graph, array: Array) -> PackedForm | None:
    """How weights with these numbers, to float16's precision, were stored."""
    known: dict[tuple[int, bytes], PackedForm] = graph.meta.get(_KEY, {})
    if array.dtype.kind != "f" or not array.ndim or all(size != array.size for size, _ in known):
        return None
    return known.get(_fingerprint(array))


def count_packed(graph: ir.Graph) -> int:
    return len(graph.meta.get(_KEY, ()))


def forget_packed(graph: ir.Graph) -> None:
    graph.meta.pop(_KEY, None)
