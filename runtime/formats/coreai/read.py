"""Reading the interface of an `.aimodel`. Apple has no public way to walk the ops in one."""

import re
from pathlib import Path
from typing import Any

import onnx_ir as ir

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.limits import check_shape
from normfold.runtime.formats.coreai.asset import GRAPH_FACTS, check_whole
from normfold.runtime.formats.coreai.process import CoreAIProcess
from normfold.runtime.graph.opaque import Contents, opaque_model

_ARRAY = re.compile(r"NDArray \((\w+)(?:, ((?:\d+|\?)(?: × (?:\d+|\?))*))?\)")
"""How an asset's summary spells a type, as in `NDArray (Float32, ? × 4)`."""

_TYPES = {
    **{name: ir.DataType[name.upper()] for name in "Bool Float16 BFloat16".split()},
    **{f"Int{bits}": ir.DataType[f"INT{bits}"] for bits in (8, 16, 32, 64)},
    **{f"UInt{bits}": ir.DataType[f"UINT{bits}"] for bits in (8, 16, 32, 64)},
    "Float32": ir.DataType.FLOAT,
    "Float64": ir.DataType.DOUBLE,
}


def read_aimodel(path: Path) -> ir.Model:
    """An opaque model, whose graph has the name of the function that it stands for."""
    check_whole(path)
    process = CoreAIProcess()
    try:
        found = process.call(f"Cannot read {path}", "describe", str(path))
    finally:
        process.close()
    functions = found["functions"]
    if not functions:
        raise NormfoldError(
            f"Cannot read {path}: Apple's runtime finds no function in it. It is damaged, or "
            "from a later Core AI."
        )
    name = "main" if len(functions) > 1 else next(iter(functions))
    if name not in functions:
        raise NormfoldError(
            f"{path} has the functions {', '.join(functions)}; only 'main' or a lone one is run."
        )
    inputs, outputs = ([_value(path, *pair) for pair in side] for side in functions[name])
    texts = {key: text for key, text in found["metadata"].items() if isinstance(text, str)}

    def apply(facts: dict[str, Any]) -> bool:
        for value in (*inputs, *outputs):
            value.metadata_props.update(facts["tensors"].get(value.name, {}))
        return bool(facts["half"])

    narrowed = GRAPH_FACTS.load(texts, apply)
    half = narrowed or not {"Float16", "BFloat16"}.isdisjoint(found["computed"])
    contents = Contents(dict(found["ops"]), sum(count for _, count in found["stored"]), half)
    model = opaque_model(inputs, outputs, contents)
    model.graph.name, model.doc_string = name, found["description"] or None
    model.metadata_props.update(texts)
    return model


def _value(path: Path, name: str, spelling: str) -> ir.Value:
    if (match := _ARRAY.fullmatch(spelling)) is None or match[1] not in _TYPES:
        raise NormfoldError(
            f"Cannot run {path}: '{name}' is {spelling}, and only arrays of numbers are supported."
        )
    shape = [None if size == "?" else int(size) for size in re.findall(r"\d+|\?", match[2] or "")]
    check_shape(f"'{name}'", shape)
    return ir.val(name, _TYPES[match[1]], shape)
