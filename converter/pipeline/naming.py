"""--rename, --size and --meta, applied to a source before anything else sees it."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import onnx_ir as ir

from normfold.converter.passes.interface.options import SizeRange
from normfold.converter.pipeline.settings import Settings
from normfold.converter.sources.source import Source
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.types import Array, Tensors
from normfold.runtime.graph.features import Features, mark_features, read_features
from normfold.runtime.graph.interface import ALIAS_KEY, FORMER_KEY, describe, input_specs
from normfold.runtime.graph.shapes import resolve_shapes
from normfold.runtime.graph.state import mark_state, state_pairs
from normfold.runtime.graph.values import unique_name
from normfold.runtime.graph.walk import values_of

_RESERVED = "normfold."
_CLASSIFIER = {"label": "classLabel", "dictionary": "classLabel_probs"}


def name_as_asked(source: Source, settings: Settings) -> tuple[Source, Settings]:
    """The source, changed in place, and the settings that are left to apply to it."""
    for key, text in (settings.meta or {}).items():
        if not key or key.startswith(_RESERVED):
            raise NormfoldError(f"--meta cannot set '{key}'. Choose another key.")
        if key == "description":
            source.model.doc_string = str(text)
        else:
            source.model.metadata_props[key] = str(text)
    if settings.size:
        settings = _sized(source.model, settings, settings.size)
    if settings.rename:
        source, settings = _renamed(source, settings, settings.rename)
    return source, replace(settings, meta=None, size=None, rename=None)


def _sized(model: ir.Model, settings: Settings, sizes: Mapping[str, int | SizeRange]) -> Settings:
    specs = input_specs(model)
    named = {size for spec in specs for size in spec.shape or () if isinstance(size, str)}
    for name in sizes.keys() - named:
        raise NormfoldError(
            f"--size names '{name}', but no input has such a size: {'; '.join(map(str, specs))}."
        )
    shapes, ranges = resolve_shapes(settings.shape, specs), dict(settings.app.ranges)
    for value in model.graph.inputs:
        spec = describe(value)
        if spec.shape is None or sizes.keys().isdisjoint(spec.shape):
            continue
        if spec.name in shapes or {spec.name, ""} & {
            *settings.app.ranges,
            *settings.app.enumerated,
        }:
            raise NormfoldError(f"'{spec.name}' gets its sizes from --size and from another flag.")
        wanted = [sizes.get(size, size) if isinstance(size, str) else size for size in spec.shape]
        known = [size for size in wanted if isinstance(size, int | SizeRange)]
        if any(isinstance(size, SizeRange) for size in wanted):
            if not isinstance(wanted[0], int | SizeRange):
                known.insert(0, 1)  # A dynamic batch, as elsewhere in Core ML.
            if len(known) < len(wanted):
                raise NormfoldError(f"Give --size for every dynamic size of {spec}, or --range.")
            ranges[spec.name] = known
        elif len(known) == len(wanted):
            shapes[spec.name] = tuple(size for size in known if isinstance(size, int))
        else:
            value.shape = ir.Shape([size for size in wanted if not isinstance(size, SizeRange)])
    return replace(settings, shape=shapes, coreml=replace(settings.app, ranges=ranges))


def _renamed(
    source: Source, settings: Settings, given: Mapping[str, str]
) -> tuple[Source, Settings]:
    """Samples and other flags may go on using the old names."""
    model, features = source.model, read_features(source.model)
    ends = [*model.graph.inputs, *model.graph.outputs]
    known = {name: value for value in ends for name in (describe(value).alias, value.name) if name}
    roles = {getattr(features, role) or usual: role for role, usual in _CLASSIFIER.items()}
    for name in given.keys() - known.keys() - roles.keys():
        listed = ", ".join(f"'{value.name}'" for value in ends)
        raise NormfoldError(f"--rename names '{name}', but the inputs and outputs are {listed}.")
    names = {str(known[old].name): new for old, new in given.items() if old in known}
    results = [names.get(str(value.name), value.name) for value in dict.fromkeys(ends)]
    results += [new for old, new in given.items() if old not in known]
    if not all(results) or len(set(results)) < len(results) or names.keys() & {*names.values()}:
        raise NormfoldError("--rename needs a new name of its own for each input and output.")

    values = [value for graph in model.graphs() for value in values_of(graph)]
    taken = {*(value.name for value in values), *names.values()}
    for value in values:
        if value.name in names.values():
            taken.add(name := unique_name(f"{value.name}.inner", taken))
            value.name = name
    for value in dict.fromkeys(ends):
        if (old := str(value.name)) in names:
            value.metadata_props[FORMER_KEY] = old
            value.metadata_props.pop(ALIAS_KEY, None)
            value.name = names[old]
    mark_state(model, _with_names(state_pairs(model), names))
    features = Features(
        **{f.name: _with_names(getattr(features, f.name), names) for f in fields(features)}
    )
    for old, role in roles.items():
        if old in given:
            setattr(features, role, given[old])
    mark_features(model, features)

    options = settings.app
    by_name = ("images", "enumerated", "ranges", "state")
    options = replace(
        options, **{key: _with_names(getattr(options, key), names) for key in by_name}
    )
    if (run := source.reference) is not None:
        olds = {new: old for old, new in names.items()}

        def reference(feeds: Tensors) -> dict[str, Array]:
            found = run({olds.get(name, name): array for name, array in feeds.items()})
            return {names.get(name, name): array for name, array in found.items()}

        source = replace(source, reference=reference)
    return source, replace(settings, coreml=options)


def _with_names(item: Any, names: Mapping[str, str]) -> Any:
    """A name, or a list or mapping of names, after the renaming."""
    if isinstance(item, Mapping):
        return {
            names.get(key, key): names.get(value, value) if isinstance(value, str) else value
            for key, value in item.items()
        }
    if isinstance(item, list):
        return [names.get(name, name) for name in item]
    return names.get(item, item)
