"""Reading a model of any format into the IR."""

from pathlib import Path

import onnx_ir as ir

from normfold.runtime.base.files import StrPath
from normfold.runtime.formats.onnx.read import read_onnx


def is_coreml(path: StrPath) -> bool:
    return Path(path).suffix.lower() in (".mlpackage", ".mlmodel", ".mlmodelc")


def read_model(path: StrPath) -> ir.Model:
    if not is_coreml(path):
        return read_onnx(Path(path))
    from normfold.runtime.formats.coreml.read import read_coreml

    return read_coreml(Path(path))
