"""Core ML's row in the table of targets. coremltools loads only once it is needed."""

from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from normfold.converter.passes.compress.options import WIDTHS, Compression, Packing
from normfold.converter.passes.interface.options import SPECIFICATION_VERSIONS, CoreMLOptions
from normfold.converter.passes.interface.prepare import fit_interface
from normfold.converter.passes.interface.state import choose_state, fit_state
from normfold.converter.targets.coreml.app_features import fit_features
from normfold.converter.targets.coreml.quantised import fit_quantised
from normfold.converter.targets.coreml.support import check_support
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.formats.coreml import package
from normfold.runtime.graph.interface import input_specs, output_specs


def _least_os(asked: Compression) -> str:
    return "iOS18" if asked.bits == 3 else "iOS17" if asked.int8 else "iOS16"


def for_compression(asked: Compression, options: CoreMLOptions) -> CoreMLOptions:
    too_old = options.version < SPECIFICATION_VERSIONS[_least_os(asked)]
    return replace(options, minimum_os=_least_os(asked)) if too_old else options


def packing(asked: Compression, options: CoreMLOptions) -> Packing:
    if for_compression(asked, options) != options:
        flag = f"--bits {asked.bits}" if asked.bits else asked.flags[0]
        raise NormfoldError(
            f"Core ML has {flag} from {_least_os(asked)} on, but the minimum OS is "
            f"{options.minimum_os}. Raise --minimum-os, or leave it out."
        )
    if options.version >= SPECIFICATION_VERSIONS["iOS18"]:
        return Packing(layer_bytes=700)
    return Packing(tuple(bits for bits in WIDTHS if bits != 3), layer_bytes=1000)


def prepare(model: ir.Model, options: CoreMLOptions) -> list[str]:
    """Settle the interface, and refuse all that Core ML lacks at once."""
    choose_state(model, options)
    notes = fit_interface(model, options)
    notes += fit_quantised(model, options.version)
    notes += fit_state(model, options)
    notes += fit_features(model, options)
    check_support(model.graph)
    changed = [
        f"'{spec.name}' ({spec.dtype}) is {'int32' if spec.dtype.kind in 'iu' else 'float32'}"
        for spec in (*input_specs(model), *output_specs(model))
        if spec.dtype.name not in ("float32", "float16", "int32")
    ]
    if changed:
        notes.append(f"To an app that uses the package, {', '.join(changed)}.")
    return notes


def write(model: ir.Model, draft: Path, destination: Path, options: CoreMLOptions) -> None:
    from normfold.converter.targets.coreml.write import write_package

    write_package(model, draft, options)


def own_files(path: Path) -> list[Path]:
    """The model and its weights. All else in a package is the user's."""
    try:
        spec = package.spec_file(path)
    except NormfoldError:
        return []
    return [spec, *spec.parent.glob("weights/weight*.bin")]
