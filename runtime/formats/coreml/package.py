"""The files of a Core ML model: an `.mlpackage` folder, or a bare `.mlmodel`."""

import json
import uuid
from pathlib import Path
from typing import Any

from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.file_kinds import check_file, parsing, unreadable
from normfold.runtime.base.limits import check_limit
from normfold.runtime.formats.coreml import apple

WEIGHT_FILE = "@model_path/weights/weight.bin"
"""How a model refers to the file that `create_package` names."""

_AUTHOR = "com.apple.CoreML"
_ITEMS = {"model.mlmodel": "CoreML Model Specification", "weights": "CoreML Model Weights"}
_MAX_MANIFEST_BYTES = 2**20
_MAX_SPEC_BYTES = 2**31 - 1  # Protobuf's own limit.


def create_package(package: Path) -> Path:
    """Make a package's folders and manifest, and return where its weight file belongs."""
    weights = package / "Data" / _AUTHOR / "weights"
    weights.mkdir(parents=True)
    # Identifiers need only be unique within the package; fixed ones make saves reproducible.
    ids = {name: str(uuid.uuid5(uuid.NAMESPACE_OID, name)).upper() for name in _ITEMS}
    entries = {
        ids[name]: {
            "author": _AUTHOR,
            "description": description,
            "name": name,
            "path": f"{_AUTHOR}/{name}",
        }
        for name, description in _ITEMS.items()
    }
    manifest = {
        "fileFormatVersion": "1.0.0",
        "itemInfoEntries": entries,
        "rootModelIdentifier": ids["model.mlmodel"],
    }
    (package / "Manifest.json").write_text(json.dumps(manifest, indent=4) + "\n", "utf-8")
    return weights / "weight.bin"


def write_spec(package: Path, spec: Any) -> None:
    """Store a `Model_pb2.Model` in a package that `create_package` made."""
    target = package / "Data" / _AUTHOR / "model.mlmodel"
    target.write_bytes(spec.SerializeToString(deterministic=True))


def read_spec(path: Path) -> Any:
    """The `Model_pb2.Model` of a package or an `.mlmodel` file."""
    source = spec_file(path)
    check_file(source)
    check_limit(f"'{source}'", source.stat().st_size, "bytes", _MAX_SPEC_BYTES)
    spec = apple.proto().Model_pb2.Model()
    with parsing(source, "a Core ML model", "mlmodel"):
        spec.ParseFromString(source.read_bytes())
    if spec.WhichOneof("Type") is None:
        raise unreadable(source, "a Core ML model", "mlmodel")
    return spec


def spec_file(path: Path) -> Path:
    """The protobuf file of a model."""
    if not path.is_dir():
        return path
    if path.suffix == ".mlmodelc":
        raise NormfoldError(
            f"'{path}' is a compiled model; give the .mlpackage or .mlmodel that it came from."
        )
    manifest_file = _inside(path, path / "Manifest.json", "Manifest.json")
    check_limit(f"'{manifest_file}'", manifest_file.stat().st_size, "bytes", _MAX_MANIFEST_BYTES)
    with parsing(manifest_file, "a package's manifest", "text"):
        manifest = json.loads(manifest_file.read_bytes())
        version = manifest["fileFormatVersion"]
        if version.split(".")[0] != "1":
            raise NormfoldError(f"'{manifest_file}' has version {version}; only 1 is supported.")
        entry = manifest["itemInfoEntries"][manifest["rootModelIdentifier"]]["path"]
        return _inside(path, path / "Data" / entry, entry)


def weight_file(path: Path, reference: str) -> Path:
    """The file that a model's reference such as `WEIGHT_FILE` stands for."""
    root = path if path.is_dir() else path.parent
    return _inside(root, spec_file(path).parent / reference.removeprefix("@model_path/"), reference)


def _inside(root: Path, file: Path, name: str) -> Path:
    try:
        real = file.resolve()
        if not real.is_relative_to(root.resolve()):
            raise NormfoldError(
                f"'{name}' leads outside '{root}'. If it is a link that you trust, "
                "copy the package with links followed (cp -RL)."
            )
        if real.is_file():
            check_file(file)
            return file
    except (OSError, RuntimeError, ValueError):  # A loop of links, or a name no file can have.
        pass
    raise NormfoldError(f"'{name}' is missing from '{root}'.")
