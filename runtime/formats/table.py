"""The formats that are read into the IR. Each also has a row among the engines and the targets."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from normfold.runtime.base.files import StrPath
from normfold.runtime.formats.coreai.read import read_aimodel
from normfold.runtime.formats.coreml import package
from normfold.runtime.formats.coreml.app_features import app_features
from normfold.runtime.formats.coreml.read import read_coreml
from normfold.runtime.formats.onnx.read import read_onnx
from normfold.runtime.graph.features import AppFeature


@dataclass(frozen=True)
class Format:
    """`name` is its key in the tables and in JSON; `title` is for people."""

    name: str
    title: str
    suffixes: tuple[str, ...]
    read: Callable[[Path], ir.Model]
    app_features: Callable[[Path], list[AppFeature]] = lambda path: []
    """The interface, where an app sees another than the graph's."""


_VERSION_KEY = "normfold.specification_version"


def _read_coreml(path: Path) -> ir.Model:
    model = read_coreml(path)
    if path.is_dir():
        model.meta[_VERSION_KEY] = package.read_spec(path).specificationVersion
    return model


def specification_version(model: ir.Model) -> int | None:
    """Of the package that a model was read from."""
    return model.meta.get(_VERSION_KEY)


FORMATS = {
    row.name: row
    for row in (
        Format("onnx", "ONNX", (".onnx",), read_onnx),
        Format(
            "coreml", "Core ML", (".mlpackage", ".mlmodel", ".mlmodelc"), _read_coreml, app_features
        ),
        Format("coreai", "Core AI", (".aimodel",), read_aimodel),
    )
}


def format_of(path: StrPath) -> Format:
    """By its suffix. ONNX files go by many names, so any other suffix is tried as ONNX."""
    suffix = Path(path).suffix.lower()
    return next((row for row in FORMATS.values() if suffix in row.suffixes), FORMATS["onnx"])


def read_model(path: StrPath) -> ir.Model:
    """The model may be opaque; see `graph/opaque.py`."""
    return format_of(path).read(Path(path))
