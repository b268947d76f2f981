"""Reading from a Core ML description what an app relies on."""

from typing import Any

from normfold.runtime.formats.coreml.features import Origin, enum_name, is_image, layout
from normfold.runtime.graph.features import Features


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
            continue
        if kind in ("FLOAT16", "DOUBLE"):
            (found.halves if kind == "FLOAT16" else found.doubles).append(name)
    return found
