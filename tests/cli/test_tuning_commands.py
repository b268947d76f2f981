import numpy as np
import pytest
from PIL import Image
from tuning_models import cnn, images, norms_of, run, weights_of

import normfold


@pytest.fixture
def job(tmp_path):
    np.savez(tmp_path / "samples.npz", **images(48))
    model = cnn(tmp_path / "in.onnx")
    return model, "--inputs", tmp_path / "samples.npz", "-o", tmp_path / "out.onnx"


def test_adapt_shows_the_norms_that_moved_most(cli, job):
    result, report = cli("adapt", *job), cli("adapt", *job, "--json").json

    assert (result.exit_code, result.stderr) == (0, "")
    lines = result.stdout.splitlines()
    assert lines[0] == "Adapted 2 norms to 48 samples"
    assert lines[2].split()[:2] == [
        report["norms"][0]["name"],
        f"{report['norms'][0]['shift']:.2f}",
    ]
    assert report["conversion"]["outputs"][0]["parity"]["passed"]


def test_train_passes_its_flags_on_and_reports_epochs_on_stderr(cli, job, tmp_path):
    flags = "--labels label --params all --epochs 2 --lr 0.02 --optimizer sgd --momentum 0.5"
    flags += " --clip 0.1 --weight-decay 0.01 --loss-weight 2 --validation 0.25 --batch-size 12"

    result = cli("train", *job, *flags.split(), "--seed", 3, "--json")

    assert result.exit_code == 0
    assert [line.split(":")[0] for line in result.stderr.splitlines()] == ["Epoch 1", "Epoch 2"]
    assert f"accuracy {result.json['epochs'][1]['validation_accuracy']:.1%}" in result.stderr
    optimizer = normfold.SGD(0.02, momentum=0.5, gradient_clipping=0.1, weight_decay=0.01)
    settings = {"epochs": 2, "loss_weight": 2, "validation": 0.25, "batch_size": 12, "seed": 3}
    same = tmp_path / "same.onnx"
    normfold.train(
        job[0], same, inputs=job[2], labels="label", params="all", optimizer=optimizer, **settings
    )
    np.testing.assert_array_equal(weights_of(same)["w1"], weights_of(job[-1])["w1"])


def test_class_folders_need_no_labels(cli, fashion, tmp_path):
    rng, out = np.random.default_rng(0), tmp_path / "out.onnx"
    for label, rows in (("2", slice(0, 14)), ("7", slice(14, 28))):
        (tmp_path / "photos" / label).mkdir(parents=True)
        for index in range(8):
            pixels = rng.integers(60, size=(28, 28), dtype=np.uint8)
            pixels[rows] += 150
            Image.fromarray(pixels).save(tmp_path / "photos" / label / f"{index}.png")

    flags = ("--params", "all", "--lr", 0.01, "--epochs", 12)
    result = cli("train", fashion, "--inputs", tmp_path / "photos", *flags, "-o", out)

    assert result.exit_code == 0 and "accuracy 100.0%" in result.stdout
    assert len(norms_of(out)) == 6
    assert run(out, {"image": np.float32(pixels / 255)[None, None]}).argmax() == 7


@pytest.mark.parametrize("command", [["adapt"], ["train", "--labels", "label"]])
def test_a_folded_model_is_told_what_to_use_instead(cli, job, tmp_path, command):
    normfold.convert(job[0], tmp_path / "folded.onnx")
    result = cli(*command, tmp_path / "folded.onnx", *job[1:])
    assert result.exit_code == 2
    assert "already folded" in result.stderr and "--params all" in result.stderr


def test_usage_errors(cli, job):
    for arguments, message in [
        (("adapt", job[0], *job[3:]), "--inputs"),
        (("adapt", *job, "--blend", 1), "--blend"),
        (("adapt", *job[:-1], job[0]), "also an input"),
        (("train", *job), "--labels"),
        (("train", *job, "--labels", "label", "--checkpoint", job[-1]), "also an output"),
    ]:
        result = cli(*arguments)
        assert result.exit_code == 2 and message in result.stderr


def test_a_core_ml_file_that_takes_images_adapts(cli, shared_models, tmp_path):
    folder, out = shared_models / "cifar10-bn", tmp_path / "out.mlpackage"
    model = folder / "my_network_image.mlmodel"

    result = cli(
        "adapt", model, "--inputs", folder / "dog.png", "--blend", 0.9, "-o", out, "--json"
    )

    assert result.exit_code == 0 and result.json["norms"][0]["shift"] > 0
    assert normfold.load(out).inputs[0].image is not None


def test_a_new_head_is_shown_class_by_class(cli, job):
    result = cli("train", *job, "--labels", "label", "--params", "head")
    head = cli("train", *job, "--labels", "label", "--params", "head", "--json").json["head"]

    assert (result.exit_code, result.stderr) == (0, "")
    lines = result.stdout.splitlines()
    assert lines[0].startswith("Fitted a head for 3 classes to 48 samples, with 16 features")
    assert f"Cross-validated accuracy: {head['accuracy']:.1%}" in lines[1]
    assert lines[3].split() == ["0", "16", str(head["classes"][0]["right"]), "of", "16"]
    idle = cli("train", *job, "--labels", "label", "--params", "head", "--lr", 1)
    assert "had no effect" in idle.stderr
