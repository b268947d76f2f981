"""A package's state, read as pairs of an input and an output."""

from collections.abc import Mapping
from typing import Any

from normfold.runtime.formats.coreml.builder import Decoder, dtype, fixed, sizes
from normfold.runtime.graph.builder import Tensor
from normfold.runtime.graph.interface import ALIAS_KEY
from normfold.runtime.graph.state import stored_pairs


def as_inputs(described: Any) -> list[Any]:
    """Each state's description, as if it were an array input."""
    inputs = []
    for feature in described.state:
        plain = type(feature)(name=feature.name, shortDescription=feature.shortDescription)
        plain.type.multiArrayType.CopyFrom(feature.type.stateType.arrayType)
        inputs.append(plain)
    return inputs


def add_outputs(b: Decoder, last: Mapping[str, Tensor], metadata: Any) -> dict[str, str]:
    """Return what each state holds in the end, by saved name in `last`. Returns the pairs.

    The outputs have their source's names in a file of ours, and else are called `STATE_next`.
    """
    names = stored_pairs(metadata.userDefined)
    pairs: dict[str, str] = {}
    for value in b.graph.inputs:
        name = str(value.name)
        if (x := last.get(value.metadata_props.get(ALIAS_KEY, name))) is None:
            continue
        wanted = names.get(name, f"{name}_next")
        if wanted not in pairs.values():  # One output may feed several states.
            taken = any(wanted == output.name for output in b.graph.outputs)
            b.begin(wanted)
            x = b.cast(b.reshape(x, fixed(sizes(value))), dtype(value))
            wanted = str(b.add_output(x, b.unique(wanted) if taken else wanted).name)
        pairs[name] = wanted
    return pairs
