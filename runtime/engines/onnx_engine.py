"""Running an ONNX file on ONNX Runtime."""

from pathlib import Path

import onnx_ir as ir
import onnxruntime

from normfold.runtime.engines import ort, providers
from normfold.runtime.engines.session import Session, exact_session, session_of


def load(path: Path, model: ir.Model, device: str, threads: int = 0) -> Session:
    if device not in ("auto", "cpu"):
        session, engine = providers.onnx_session(path, device)
        return session_of(model, ort.session_runner(session), engine, half=device == "ane")
    try:
        session = ort.open_session(path, optimise=True, threads=threads)
    except ort.NoKernelError:
        engine = "ONNX, op by op (ONNX Runtime lacks a kernel for this file)"
        return session_of(model, ort.exact_runner(model), engine)
    return session_of(model, ort.session_runner(session), "ONNX Runtime, CPU")


def load_for_check(path: Path, model: ir.Model, device: str) -> Session:
    return exact_session(model, rounding=True) if device == "auto" else load(path, model, device)


def describe(device: str) -> str:
    if device == "cpu":
        return f"ONNX Runtime {onnxruntime.__version__}"
    return providers.describe(device)
