"""The one way in to coremltools, which is slow and noisy to import.

Reading a model needs only its protobuf classes, which `proto` loads without the rest.
"""

import contextlib
import functools
import importlib
import importlib.util
import io
import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# coremltools imports each of these that is installed, for converters that we never call.
_FRAMEWORKS = (
    "executorch", "libsvm", "scipy", "sklearn", "tensorflow", "torch", "torchao", "torchaudio",
    "torchvision", "transformers", "xgboost",
)  # fmt: skip
_hidden: list[str] = []


def skip_frameworks() -> None:
    """Make `coremltools()` seconds faster, at the price of its PyTorch and TensorFlow converters.

    The loss lasts as long as the process, so this is for a program's entry point, not a library.
    """
    _hidden[:] = _FRAMEWORKS


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence coremltools' log, warnings and progress bars."""
    logger = logging.getLogger("coremltools")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


@functools.cache
def coremltools() -> Any:
    """The coremltools package. Its submodules import as usual after this call."""
    loaded = {name: sys.modules[name] for name in _hidden if name in sys.modules}
    modules: dict[str, Any] = sys.modules
    modules.update(dict.fromkeys(_hidden))  # None makes an import fail.
    try:
        with quiet():
            return importlib.import_module("coremltools")
    finally:
        for name in _hidden:
            del modules[name]
        modules.update(loaded)


@functools.cache
def proto() -> Any:
    """`coremltools.proto`, with `Model_pb2`, `MIL_pb2`, `NeuralNetwork_pb2`, `FeatureTypes_pb2`.

    It is loaded under another name, so that its parent is not. Protobuf keeps one class for each
    message, so these are the classes that coremltools itself uses.
    """
    parent = importlib.util.find_spec("coremltools")
    assert parent is not None and parent.origin is not None
    source = Path(parent.origin).with_name("proto") / "__init__.py"
    spec = importlib.util.spec_from_file_location("_normfold_coreml_proto", source)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
