"""Classifiers from the hub, as small folders that the libraries themselves write."""

import json
import shutil

import numpy as np
import pytest
from hub_libraries import hub_libraries
from PIL import Image
from small_models import oracle
from tools import need

import normfold
from normfold.converter.sources.transforms import read_recipe
from normfold.runtime.samples.photos import photo_like

torch = need("torch")
NAMES = ["ant", "bee", "cat", "dog"]
PHOTO = Image.fromarray(photo_like(1, 3, 90, 120, seed=3)[0].transpose(1, 2, 0).astype(np.uint8))


@pytest.fixture(scope="module")
def libraries():
    return hub_libraries()


@pytest.fixture(scope="module")
def vit(libraries, tmp_path_factory):
    transformers, folder = libraries[1], tmp_path_factory.mktemp("vit")
    torch.manual_seed(0)
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16,
        image_size=32, patch_size=8, id2label=dict(enumerate(NAMES)), initializer_range=0.2,
    )  # fmt: skip
    network = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.8)
    network.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder, network, processor


def test_a_transformers_folder_becomes_a_classifier_that_needs_no_flags(vit, tmp_path, cli):
    folder, network, processor = vit
    PHOTO.save(tmp_path / "photo.png")
    expected = network(**processor(PHOTO, return_tensors="pt")).logits.softmax(-1).detach().numpy()
    outputs = tmp_path / "m.mlpackage", tmp_path / "m.onnx"
    result = cli("convert", folder, "-o", outputs[0], "-o", outputs[1], "--json")
    assert result.json["outputs"][0]["parity"]["questions"]["interface"] == "passed"
    assert normfold.load(outputs[0]).inputs[0].image.layout == "RGB"
    for output in outputs:
        found = normfold.load(output).run(PHOTO)["probabilities"]
        np.testing.assert_allclose(found, expected, atol=5e-3)
        [best, *_] = cli("run", output, "--inputs", tmp_path / "photo.png", "--json").json["top"][
            0
        ]["classes"]
        assert best["name"] == NAMES[expected.argmax()]


def test_a_timm_model_is_fetched_by_its_address(libraries, tmp_path, monkeypatch):
    timm, folder = libraries[0], tmp_path / "snapshot"
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=4).eval()
    timm.models.save_for_hf(network, folder, {"label_names": NAMES}, safe_serialization=True)
    asked = []

    def download(repository, name, revision):
        asked.append((repository, name, revision))
        return folder / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    normfold.convert("hf://some/net@v2", tmp_path / "m.mlpackage", precision="fp32")
    assert asked == [("some/net", name, "v2") for name in ("config.json", "model.safetensors")]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = network(transform(PHOTO)[None]).softmax(-1).detach().numpy()
    session = normfold.load(tmp_path / "m.mlpackage")
    assert session.classes == NAMES
    np.testing.assert_allclose(session.run([PHOTO])["probabilities"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "evil.Config"}}, "runs no code"),
        ({"model_type": "bert"}, "not an image classifier"),
        ({"num_hidden_layers": 2}, "has no weights for"),
    ],
)
def test_what_is_no_whole_classifier_is_refused_and_no_code_runs(
    vit, tmp_path, cli, change, message
):
    folder = shutil.copytree(vit[0], tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | change))
    (folder / "evil.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    result = cli("convert", folder, "-o", tmp_path / "m.onnx")
    assert result.exit_code == 2 and message in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_transformers_module_converts_under_its_own_names(vit, tmp_path):
    x = torch.randn(1, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    normfold.convert(vit[1], tmp_path / "m.onnx", example_inputs={"pixel_values": x})
    found = oracle(tmp_path / "m.onnx", {"pixel_values": x.numpy()})["logits"]
    np.testing.assert_allclose(found, vit[1](x).logits.detach(), atol=1e-5)


def test_a_module_takes_ranged_sizes(tmp_path):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)).eval()
    sizes = [normfold.SizeRange(1, 4), 3, normfold.SizeRange(8, 32), normfold.SizeRange(8, 32)]
    options = normfold.CoreMLOptions(ranges={"": sizes})
    normfold.convert(module, tmp_path / "m.mlpackage", coreml=options)
    x = torch.randn(3, 3, 11, 30, generator=torch.Generator().manual_seed(0))
    found = normfold.load(tmp_path / "m.mlpackage").run(x.numpy())["output"]
    np.testing.assert_allclose(found, module(x).detach(), atol=5e-3)


@pytest.mark.parametrize(
    ("size", "resize", "box"), [((48, 40), (40, 48), None), ((96, 64), 64, (20, 4, 76, 60))]
)
def test_a_recipe_is_read_from_what_a_transform_does(size, resize, box):
    def transform(picture):
        pixels = np.asarray(picture.resize(size, Image.Resampling.LANCZOS).crop(box), np.float32)
        return (pixels[..., ::-1] - [104, 117, 123]).transpose(2, 0, 1) / 2

    recipe, _ = read_recipe(transform)
    assert (recipe.resize, recipe.interpolation, recipe.bgr) == (resize, "lanczos", True)
    np.testing.assert_allclose(
        [recipe.mean, recipe.std], np.divide([[104, 117, 123], [2] * 3], 255), rtol=1e-5
    )


def test_a_transform_that_no_recipe_matches_is_refused():
    with pytest.raises(normfold.NormfoldError, match="more than a resize"):
        read_recipe(lambda x: np.asarray(x.resize((96, 64)), np.float32)[:, :64].transpose(2, 0, 1))


def test_an_image_input_records_its_resize(tmp_path, fashion, cli):
    out, images = tmp_path / "m.mlpackage", normfold.ImageOptions(resize=40)
    assert cli("convert", fashion, "-o", out, "--image", "--resize", 40).exit_code == 0
    expected = normfold.load(fashion).run({"image": PHOTO}, images=images)["logits"]
    np.testing.assert_allclose(normfold.load(out).run(PHOTO)["logits"], expected, atol=0.05)
    assert not np.allclose(normfold.load(fashion).run(PHOTO)["logits"], expected, atol=0.05)
