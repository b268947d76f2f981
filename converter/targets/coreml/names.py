"""Names for the variables of a program, within Core ML's rules and without collisions."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from normfold.converter.targets.coreml.mil import Var, operations

# Words of MIL's text form, into which a Mac turns the program when it compiles it.
RESERVED = frozenset(
    "any bf16 bool dict false fp16 fp32 fp64 func int8 int16 int32 int64 list program state "
    "string tensor true tuple uint8 uint16 uint32 uint64".split()
)
_MAX_STEM = 200


def is_valid(name: str) -> bool:
    return name not in RESERVED and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) is not None


class _Namer:
    """Hands out valid names that are neither in use nor any tensor's original name."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._counts: Counter[str] = Counter()

    def like(self, wanted: str) -> str:
        stem = re.sub(r"[^A-Za-z0-9_]", "_", wanted)[-_MAX_STEM:]
        name = stem = stem if is_valid(stem) and stem[0] != "_" else f"var_{stem.lstrip('_')}"
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def valid_names(wanted: Iterable[str], taken: Iterable[str]) -> list[str]:
    return list(map(_Namer(taken).like, wanted))


def name_variables(
    function: Any, originals: Mapping[Var, str], wishes: Mapping[Var, str], others: Iterable[str]
) -> dict[str, str]:
    """Name all variables and ops, and return the original name of each that had to change.

    A variable in `originals` stands for that tensor, and keeps its name if it may. One in `wishes`
    is named after that. The rest are named after their readers. None of these takes a name of
    `others`, the tensors that have no variable, since a reader would mistake it for that tensor.
    """
    namer = _Namer([*originals.values(), *others])
    stems: dict[Var, str] = {}
    hints: dict[Var, tuple[str, str]] = {}
    renamed = {}

    def name(var: Var) -> None:
        original = originals.get(var)
        if var in wishes or original is not None:
            wish = wishes.get(var) or original or ""
            keep = var not in wishes and is_valid(wish)
            stems[var] = var.name = wish if keep else namer.like(wish)
            if original not in (None, var.name):
                renamed[var.name] = original
        else:
            stems[var], role = hints.get(var, ("unused", ""))
            role = role if var.op is None or var.op.op_type == "const" else var.op.op_type
            var.name = namer.like(f"{stems[var]}_{role}")

    for var in (*function.inputs.values(), *function.outputs):  # Apps see these, so they go first.
        name(var)
    for op in reversed(list(operations(function))):
        for var in op.outputs:
            if var not in stems:
                name(var)
        op.name = op.outputs[0].name
        for var in dict.fromkeys(var for block in op.blocks for var in block.inputs):
            hints[var] = stems[op.outputs[0]], "carried"
            name(var)
        for role, given in op.inputs.items():
            for var in given if isinstance(given, list | tuple) else [given]:
                hints[var] = stems[op.outputs[0]], role
    return renamed
