"""The known faults of devices that a Core ML file has."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from normfold.cli.show.terminal import say

if TYPE_CHECKING:
    from normfold.runtime.formats.coreml.faults import DeviceFault

_MOST_OPS = 3


def describe_fault(fault: "DeviceFault") -> str:
    ops = ", ".join(f"'{name}'" for name in fault.ops[:_MOST_OPS])
    more = f" and {len(fault.ops) - _MOST_OPS:,} more" if len(fault.ops) > _MOST_OPS else ""
    return f"Known device fault at {ops}{more}: {fault.effect}. See {fault.source}"


def show_faults(faults: Sequence["DeviceFault"], indent: str = "") -> None:
    for fault in faults:
        say(indent + describe_fault(fault))
    if faults:
        say(f"{indent}`normfold convert` writes a package without these forms.")
