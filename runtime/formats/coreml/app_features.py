"""Reading from a Core ML description what an app relies on."""

from pathlib import Path
from typing import Any

from normfold.runtime.formats.coreml.features import (
    Origin,
    description,
    enum_name,
    feature_limits,
    is_image,
    layout,
)
from normfold.runtime.formats.coreml.package import read_spec
from normfold.runtime.graph.features import AppFeature, Features
from normfold.runtime.graph.interface import format_shape


def described_features(described: Any, origin: Origin, batched: bool, masks: list[str]) -> Features:
    """`batched` is for a file that leaves its batch axis implied. Only we record `masks`."""
    found = Features(masks=masks, label=described.predictedFeatureName or None)
    if described.predictedProbabilitiesName:
        found.dictionary = origin.name(described.predictedProbabilitiesName)
    for feature in (*described.input, *described.output):
        name, array = origin.name(feature.name), feature.type.multiArrayType
        if is_image(feature):
            kind = enum_name(feature.type.imageType, "colorSpace").removeprefix("GRAYSCALE_")
            if feature not in described.input:
                found.pictures[name] = layout(feature)
        elif feature.type.HasField("multiArrayType"):
            kind = enum_name(array, "dataType")
            if batched:
                found.unbatched.append(name)
            if feature.type.isOptional and feature in described.input:
                given = array.WhichOneof("defaultOptionalValue")
                found.defaults[name] = float(getattr(array, given)) if given else 0.0
        else:
            if feature.name == found.label:
                found.label_text = feature.shortDescription
            continue
        if kind in ("FLOAT16", "DOUBLE"):
            (found.halves if kind == "FLOAT16" else found.doubles).append(name)
    return found


def app_features(path: Path) -> list[AppFeature]:
    described = description(read_spec(path))
    roles = {"input": described.input, "output": described.output, "state": described.state}
    return [
        AppFeature(feature.name, role, _kind(feature), feature.type.isOptional)
        for role, features in roles.items()
        for feature in features
    ]


def _kind(feature: Any) -> str:
    """Such as "float32 array [1, 3]"."""
    kind, types = str(feature.type.WhichOneof("Type")).removesuffix("Type"), feature.type
    if kind == "dictionary":
        key = str(types.dictionaryType.WhichOneof("KeyType")).removesuffix("KeyType")
        return f"dictionary of {key} to double"
    if kind == "state":
        array = types.stateType.arrayType
        return f"{enum_name(array, 'dataType').lower()} array {format_shape(array.shape)}"
    if kind not in ("image", "multiArray"):
        return kind
    limits = feature_limits(feature)
    sizes = limits if limits.choices or limits.ranges else format_shape(limits.default or None)
    if kind == "image":
        return f"{enum_name(types.imageType, 'colorSpace')} image {sizes}"
    return f"{enum_name(types.multiArrayType, 'dataType').lower()} array {sizes}"
