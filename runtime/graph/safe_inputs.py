"""The range of each float input within which a saved model does not overflow."""

import onnx_ir as ir

from normfold.runtime.base.record import Record

SAFE_INPUTS = Record("normfold.safe_inputs", 1)

SafeInputs = dict[str, list[float]]
"""The lowest and the highest number, by the input's name in the source."""


def mark_safe_inputs(model: ir.Model, ranges: SafeInputs) -> None:
    model.metadata_props.update(SAFE_INPUTS.dump({"inputs": ranges}))


def safe_inputs(model: ir.Model) -> SafeInputs | None:
    """None where the file does not say."""
    return SAFE_INPUTS.load(
        model.metadata_props,
        lambda fields: {
            name: [float(low), float(high)] for name, (low, high) in fields["inputs"].items()
        },
    )


def format_range(ends: list[float]) -> str:
    return f"{ends[0]:.6g} to {ends[1]:.6g}"
