"""Keras weights, read with h5py alone: no layer is built, and so none of the file's code runs.

Whatever the file's layout, a norm's tensors come out as `LAYER/gamma`, `LAYER/moving_mean` etc.
"""

import json
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from normfold.converter.sources.stored import Checkpoint, Stored, require
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.file_kinds import file_kind, parsing
from normfold.runtime.base.limits import MAX_NESTING, MAX_TEXT_BYTES, check_limit

GAMMA_OR_BETA = "gamma_or_beta"
"""The name of a norm's one learnt vector, where the file does not say which of the two it is."""

_WANTED = ("a Keras file", "hdf5", "zip")
_STATISTICS = ["moving_mean", "moving_variance"]
_ROLES_BY_COUNT = {2: [], 3: [GAMMA_OR_BETA], 4: ["gamma", "beta"]}

Variables = dict[str, Stored]


@dataclass(frozen=True)
class _Layer:
    """A layer of the model's JSON. `group` is where Keras 3 keeps its variables."""

    names: tuple[str, ...]
    group: str
    config: Mapping[str, Any]

    @property
    def is_norm(self) -> bool:  # By its settings, since a subclass may have any name.
        return "momentum" in self.config and "epsilon" in self.config


def read_keras(path: Path) -> Checkpoint:
    h5py = require("h5py", "keras", f"Reading '{path}'")
    with parsing(path, *_WANTED):
        file, description = _open(h5py, path)
        layers = list(_layers(json.loads(description), (), "", path)) if description else []
        groups = _groups(h5py, file, path)
        by_position = any(group.rpartition("/")[2] == "vars" for group in groups)
        found = list((_by_position if by_position else _by_name)(groups, layers))
        repeated = Counter(name for name, *_ in found)
        tensors: Variables = {}
        epsilons, axes = {}, {}
        for name, group, variables, layer in found:
            name = name if repeated[name] == 1 else group
            tensors |= {f"{name}/{role}": tensor for role, tensor in variables.items()}
            if layer is not None and layer.is_norm:
                epsilons[name] = float(layer.config["epsilon"])
                # TensorFlow's Keras stores a list.
                axes[name] = int(np.ravel(layer.config.get("axis", -1))[0])
    return Checkpoint(path, tensors, epsilons, axes)


def _open(h5py: Any, path: Path) -> tuple[Any, str | bytes | None]:
    """The HDF5 file and the model's JSON. Before Keras 3, a .keras file could be plain HDF5."""
    if file_kind(path) != "zip":
        file = h5py.File(path, "r", locking=False)
        return file, file.attrs.get("model_config")
    with zipfile.ZipFile(path) as archive:
        if not {"config.json", "model.weights.h5"} <= set(archive.namelist()):
            raise NormfoldError(f"'{path}' is a zip archive, but not a Keras model.")
        size = archive.getinfo("config.json").file_size
        check_limit(f"The description in '{path}'", size, "bytes", MAX_TEXT_BYTES)
        return h5py.File(archive.open("model.weights.h5"), "r"), archive.read("config.json")


def _layers(entry: Any, names: tuple[str, ...], group: str, path: Path) -> Iterator[_Layer]:
    """The layers inside a model or a wrapper, at any depth."""
    check_limit(f"'{path}'", len(names), "levels of nesting", MAX_NESTING)
    config = entry["config"]
    children = []
    seen: Counter[str] = Counter()
    # Early versions describe a Sequential model as a bare list.
    for child in config if isinstance(config, list) else config.get("layers", []):
        if isinstance(child, dict) and "class_name" in child:
            kind = _snake_case(child["class_name"])
            children.append((child, f"layers/{kind}" + (f"_{seen[kind]}" if seen[kind] else "")))
            seen[kind] += 1
    if isinstance(config, dict) and isinstance(config.get("layer"), dict):
        children.append((config["layer"], "layer"))
    for child, place in children:
        own = child["config"] if isinstance(child["config"], dict) else {}
        layer = _Layer((*names, str(own.get("name", place))), group + place, own)
        yield layer
        yield from _layers(child, layer.names, f"{layer.group}/", path)


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _groups(h5py: Any, file: Any, path: Path) -> dict[str, tuple[Variables, str | None]]:
    """The datasets of each group that has some, and the layer name that the group states."""
    links: list[tuple[str, Any]] = []
    file.visititems_links(lambda name, link: links.append((name, link)))
    datasets: dict[str, Variables] = defaultdict(dict)
    for name, link in links:
        item = file[name] if isinstance(link, h5py.HardLink) else None
        is_dataset = isinstance(item, h5py.Dataset)
        if item is None or (is_dataset and (item.is_virtual or item.external)):
            raise NormfoldError(
                f"'{path}' keeps '{name}' behind a link, which could lead to any file and is not "
                "followed; save the model again with Keras."
            )
        if is_dataset and not re.match(r"optimizer|metrics", name):
            group, _, variable = name.rpartition("/")
            datasets[group][variable] = Stored(item.shape or (), partial(np.asarray, item))
    return {
        _portable(group): (variables, file[group or "/"].attrs.get("name"))
        for group, variables in datasets.items()
    }


def _portable(group: str) -> str:
    """The first versions of the .keras format wrote Windows' separator, and another root."""
    return group.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers")


Groups = Mapping[str, tuple[Variables, str | None]]
Found = Iterator[tuple[str, str, Variables, _Layer | None]]


def _by_position(groups: Groups, layers: list[_Layer]) -> Found:
    """Keras 3 numbers a layer's variables, so a missing gamma or beta shifts the rest."""
    described = {layer.group: layer for layer in layers}
    for full_group, (variables, stated_name) in groups.items():
        group = full_group.removesuffix("/vars")
        layer = described.get(group)
        if layer is not None and stated_name not in (None, layer.names[-1]):
            layer = next((other for other in layers if other.names[-1] == stated_name), None)
        ordered = [variables[key] for key in sorted(variables, key=lambda key: (len(key), key))]
        roles = _learnt_roles(group, ordered, layer)
        if roles is not None:  # Renormalisation adds variables, which inference does not use.
            variables = dict(zip([*roles, *_STATISTICS], ordered, strict=False))
        name = "/".join(layer.names) if layer else str(stated_name or group.removeprefix("layers/"))
        yield name, group, variables, layer


def _learnt_roles(group: str, variables: list[Stored], layer: _Layer | None) -> list[str] | None:
    """What comes before the statistics among a norm's variables; None for any other layer."""
    if len({tensor.shape for tensor in variables}) > 1 or len(variables[0].shape) != 1:
        return None
    if layer is None:  # Two equal vectors could as well be a layer norm's.
        is_norm = len(variables) > 2 or "batch_norm" in group.rpartition("/")[2]
        return _ROLES_BY_COUNT.get(len(variables)) if is_norm else None
    if not layer.is_norm:
        return None
    switches = {"gamma": "scale", "beta": "center"}
    roles = [role for role, switch in switches.items() if layer.config.get(switch, True)]
    if len(variables) < len(roles) + len(_STATISTICS):
        raise ValueError("a norm has fewer variables than its settings ask for")
    return roles


def _by_name(groups: Groups, layers: list[_Layer]) -> Found:
    """Earlier files have a group for each top-level layer, and below it the variables' scopes."""
    for group, (variables, _) in groups.items():
        top, *scopes = group.removeprefix("model_weights/").split("/")
        inner = scopes[-1] if scopes else top
        plain = {key.removesuffix(":0").removeprefix(f"{top}_"): v for key, v in variables.items()}
        # TensorFlow adds a number to a scope whose name is taken.
        spellings = (inner, re.sub(r"_\d+$", "", inner))
        within = [layer for layer in layers if layer.names[0] == top]
        named = (x for spelling in spellings for x in within if x.names[-1] == spelling)
        layer = next(named, within[0] if len(within) == 1 else None)
        if layer is not None and layer.is_norm:
            name = "/".join(layer.names)
        else:
            name = top if top in spellings else f"{top}/{inner}"
        yield name, group, plain, layer
