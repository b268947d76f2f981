"""An image classifier from the Hugging Face Hub, or from a folder downloaded from it.

timm and transformers build the network from its config. No code from the repository is run.
"""

import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from normfold.converter.sources.stored import require
from normfold.converter.sources.torch_model import reporting
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.base.file_kinds import check_file, parsing
from normfold.runtime.base.limits import MAX_TEXT_BYTES, check_limit
from normfold.runtime.base.types import Array

_CONFIG = "config.json"
_PROCESSOR = "preprocessor_config.json"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # Both libraries load the second as data.
_ADDRESS = re.compile(r"hf:/+(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>[^@]+))?")

# With these a config could have transformers fetch and run kernels or classes from elsewhere.
_LOADS_CODE = re.compile(r"auto_map|_implementation|use_kernels|kernel_config")

Transform = Callable[[Any], Array]
"""A library's own way from a PIL image to its network's input, less the batch axis."""


@dataclass(frozen=True)
class HubClassifier:
    """`module` takes `image` and returns `probabilities`."""

    module: Any
    transform: Transform
    classes: list[str] | None
    files: list[Path]


def is_hub_model(source: str | os.PathLike[str]) -> bool:
    return Path(source).as_posix().startswith("hf:/") or Path(source, _CONFIG).is_file()


def load_classifier(source: str | os.PathLike[str]) -> HubClassifier:
    folder = Path(source)
    if (address := folder.as_posix()).startswith("hf:/"):
        folder = _download(address)
    config = _read_json(folder / _CONFIG)
    if not any((folder / name).is_file() for name in _WEIGHTS):
        raise NormfoldError(f"'{folder}' has no weights: it needs {' or '.join(_WEIGHTS)}.")
    files = [file for name in (_CONFIG, _PROCESSOR, *_WEIGHTS) if (file := folder / name).exists()]
    for file in files:
        check_file(file)
    if "architecture" in config:
        return HubClassifier(*_from_timm(folder), files)
    if "model_type" in config:
        return HubClassifier(*_from_transformers(folder, config), files)
    raise NormfoldError(f"'{folder / _CONFIG}' is the config of neither timm nor transformers.")


def _download(address: str) -> Path:
    if (match := _ADDRESS.fullmatch(address)) is None:
        raise NormfoldError("A model on the hub is hf://OWNER/NAME, or hf://OWNER/NAME@REVISION.")
    hub = require("huggingface_hub", "timm,transformers", "Reading from the hub")
    repository, revision = match["repository"], match["revision"]

    def fetch(name: str) -> bool:
        try:
            hub.hf_hub_download(repository, name, revision=revision)
        except hub.errors.EntryNotFoundError:
            return False
        return True

    with reporting(f"Cannot download {repository} from the hub", quiet=False):
        folder = Path(hub.hf_hub_download(repository, _CONFIG, revision=revision)).parent
        wanted = [] if "architecture" in _read_json(folder / _CONFIG) else [[_PROCESSOR]]
        for choices in (*wanted, _WEIGHTS):
            if not any(map(fetch, choices)):
                raise _not_a_classifier(repository, f"it has no {choices[0]}")
    return folder


def _read_json(path: Path) -> dict[str, Any]:
    check_file(path)
    check_limit(f"'{path}'", path.stat().st_size, "bytes", MAX_TEXT_BYTES)
    with parsing(path, "a model's config", "text"):
        return dict(json.loads(path.read_bytes(), object_hook=_without_code))


def _without_code(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if not _LOADS_CODE.search(key)}


def _not_a_classifier(what: object, why: str) -> NormfoldError:
    return NormfoldError(
        f"'{what}' is not an image classifier: {why}. Load any other model in Python, and give "
        "normfold.convert the module with example_inputs."
    )


def _from_timm(folder: Path) -> tuple[Any, Transform, list[str] | None]:
    with reporting(f"timm could not load '{folder}'"):
        timm = require("timm", "timm", "This model")
        network = timm.create_model(f"local-dir:{folder}", pretrained=True)
        settings = timm.data.resolve_model_data_config(network)
        transform = timm.data.create_transform(**settings)
    if not network.num_classes:
        raise _not_a_classifier(folder, "it has no classes")
    mode = "L" if settings["input_size"][0] == 1 else "RGB"
    classes = _timm_classes(timm, network.pretrained_cfg, network.num_classes)
    return _classifier(network, False), lambda x: transform(x.convert(mode)).numpy(), classes


def _timm_classes(timm: Any, config: dict[str, Any], count: int) -> list[str] | None:
    if names := config.get("label_names"):
        described = config.get("label_descriptions") or {}
        names = [names[str(index)] for index in range(count)] if isinstance(names, dict) else names
        return [str(described.get(name, name)) for name in names]
    # timm goes by the number of classes alone, which another data set may share.
    subset = timm.data.infer_imagenet_subset({"num_classes": count})
    if subset is None or not re.search(r"in\d+k", config.get("tag") or ""):
        return None
    return list(map(timm.data.ImageNetInfo(subset).index_to_description, range(count)))


def _from_transformers(folder: Path, config: dict[str, Any]) -> tuple[Any, Transform, list[str]]:
    if "quantization_config" in config:
        raise NormfoldError(f"'{folder}' is quantised for PyTorch; give its float original.")
    if not (folder / _PROCESSOR).is_file():
        raise _not_a_classifier(folder, f"it has no {_PROCESSOR}")
    with reporting(f"transformers could not load '{folder}'"):
        transformers = require("transformers", "transformers", "This model")
        if config["model_type"] not in transformers.CONFIG_MAPPING:
            raise NormfoldError(
                f"transformers {transformers.__version__} has no model of the type "
                f"'{config['model_type']}', and normfold runs no code from a repository."
            )
        settings = transformers.AutoConfig.for_model(**config)
        if type(settings) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            raise _not_a_classifier(folder, f"it is a {config['model_type']} model")
        network, loading = transformers.AutoModelForImageClassification.from_pretrained(
            folder,
            config=settings,
            trust_remote_code=False,
            attn_implementation="eager",
            output_loading_info=True,
        )
        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    # transformers fills in whatever a file lacks with random numbers.
    if lacking := sorted(k for k in loading["missing_keys"] if "num_batches_tracked" not in k):
        raise _not_a_classifier(folder, f"it has no weights for '{lacking[0]}'")
    names = [str(settings.id2label[index]) for index in range(settings.num_labels)]
    independent = settings.problem_type == "multi_label_classification" or len(names) == 1
    return (
        _classifier(network, independent),
        lambda image: processor(image, return_tensors="pt")["pixel_values"][0].numpy(),
        names,
    )


def _classifier(network: Any, independent: bool) -> Any:
    import torch

    class Classifier(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, image: Any) -> dict[str, Any]:
            result = self.network(image)
            logits = result if torch.is_tensor(result) else result.logits
            return {"probabilities": logits.sigmoid() if independent else logits.softmax(-1)}

    return Classifier().float().eval()
