"""Core AI's row in the table of targets. coreai-onnx lowers the graph, and loads only then."""

import warnings
from dataclasses import fields
from pathlib import Path
from typing import Any

import onnx_ir as ir

from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.compress.options import Compression, Packing
from normfold.converter.passes.interface.options import CoreMLOptions
from normfold.converter.targets.refusals import qualified_op, refuse_nodes
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.formats.coreai import asset
from normfold.runtime.formats.coreai.process import require_coreai
from normfold.runtime.graph.dtypes import uses_half
from normfold.runtime.graph.interface import format_shape, input_specs, output_specs
from normfold.runtime.graph.shape_limits import usual_shapes

_FLAGS = {"images": "image", "enumerated": "enumerate", "ranges": "range"}
"""The flags that are not spelt like their field of `CoreMLOptions`."""

_HONOURED: frozenset[str] = frozenset()
"""The fields of `CoreMLOptions` that an .aimodel honours. Any other is refused."""

_NARROWED = {"int64": "int32", "uint64": "uint32"}


def check_options(options: CoreMLOptions, image_outputs: bool) -> None:
    default = CoreMLOptions()
    flags = [
        f"--{_FLAGS.get(name, name).replace('_', '-')}"
        for name in (field.name for field in fields(options))
        if name not in _HONOURED and getattr(options, name) != getattr(default, name)
    ]
    flags += ["--image-output"] if image_outputs else []
    if flags:
        raise NormfoldError(
            f"An .aimodel cannot honour {' or '.join(flags)}. Leave "
            f"{'that' if len(flags) == 1 else 'those'} out, or write only an .mlpackage."
        )
    require_coreai()


def packing(asked: Compression, options: CoreMLOptions) -> Packing:
    raise NormfoldError(
        f"An .aimodel cannot honour {asked.flags[0]}. Leave that out, or write an .mlpackage."
    )


def prepare(model: ir.Model, options: CoreMLOptions) -> list[str]:
    """Fix the sizes, and refuse what coreai-onnx lacks before any slow work."""
    from coreai_onnx import supported_ops

    notes, known = _fix_sizes(model), supported_ops()

    def obstacle(node: ir.Node) -> str | None:
        return None if qualified_op(node) in known else "coreai-onnx lacks the op"

    refuse_nodes("Core AI", model.graph.all_nodes(), obstacle)
    _lower(model)  # Only this shows a form that it lacks, such as a cubic Resize.
    changed = [
        f"'{spec.name}' ({spec.dtype}) is {_NARROWED[spec.dtype.name]}"
        for spec in (*input_specs(model), *output_specs(model))
        if spec.dtype.name in _NARROWED
    ]
    if changed:
        notes.append(f"To an app that uses the .aimodel, {', '.join(changed)}.")
    return notes


def _fix_sizes(model: ir.Model) -> list[str]:
    """The Neural Engine wants fixed sizes, and so do many of coreai-onnx's lowerings."""
    shapes, usual, notes = {}, usual_shapes(model), []
    for spec in (spec for spec in input_specs(model) if not spec.is_static):
        rest = [size for size in (spec.shape or ())[1:] if isinstance(size, int)]
        if spec.name not in usual and len(rest) + 1 != len(spec.shape or ()):
            raise NormfoldError(
                f"An .aimodel needs the dynamic sizes of {spec}. Give --shape {spec.name}=SIZES."
            )
        shapes[spec.name] = list(usual.get(spec.name, (1, *rest)))
        notes.append(
            f"'{spec.name}' is fixed at {format_shape(shapes[spec.name])} in Core AI; choose "
            "other sizes with --shape."
        )
    canonicalise(model, shapes)
    return notes


def write(model: ir.Model, draft: Path, destination: Path, options: CoreMLOptions) -> None:
    """Apple's save deletes whatever is at its path, so it is never given the destination."""
    from coreai.runtime import AIModelAssetMetadata

    ends = (*model.graph.inputs, *model.graph.outputs)
    tensors = {value.name: value.metadata_props for value in ends if value.metadata_props}
    facts = asset.GRAPH_FACTS.dump({"tensors": tensors, "half": uses_half(model)})
    metadata = AIModelAssetMetadata()
    for key, text in (model.metadata_props | facts).items():
        metadata.set_custom(key, text)
        if (field := key.lower().removeprefix("model_")) in ("author", "license"):
            setattr(metadata, field, text)
    if description := model.doc_string or model.graph.doc_string:
        metadata.model_description = description
    program = _lower(model)
    try:
        program.save_asset(saved := draft.with_suffix(".aimodel"), metadata)  # No other case does.
    except RuntimeError as error:
        raise NormfoldError(f"Cannot write {destination}: {error.__cause__ or error}") from error
    saved.rename(draft)


def _lower(model: ir.Model) -> Any:
    import coreai_onnx

    try:
        with warnings.catch_warnings(action="ignore"):  # It warns of every float16 model.
            return coreai_onnx.convert(ir.to_proto(model))
    except Exception as error:  # It passes on those of onnx and of Apple's compiler.
        raise NormfoldError(
            f"coreai-onnx cannot lower this model. {str(error).strip().rstrip('.')}. "
            "Convert to .mlpackage or .onnx instead."
        ) from error


def own_files(path: Path) -> list[Path]:
    """All else in the folder is the user's."""
    return [path / name for name in (asset.PROGRAM, asset.HASH, asset.METADATA)]
