"""A trained model, compressed from its norms alone and scored on its real data."""

import fashion_data
import numpy as np
import pytest
from small_models import oracle
from tools import missing

import normfold
from normfold.converter.passes.compress import made_samples


@pytest.fixture(scope="module")
def data():
    if not fashion_data.ROOT.is_dir():
        missing("needs Debian's dataset-fashion-mnist")
    images, labels = fashion_data.load("t10k")
    return images[:1000], labels[:1000]


def test_the_norms_stand_in_for_the_data(tmp_path, fashion, data, monkeypatch):
    monkeypatch.setattr(made_samples, "_MOST", 24)
    images, labels = data
    exact = oracle(fashion, {"image": images})["logits"]

    def compressed(name, **flags):
        (report,) = normfold.convert(fashion, tmp_path / name, bits=3, **flags).outputs
        y = oracle(report.path, {"image": images})["logits"]
        loss = np.sqrt((y - exact).var(axis=1).sum() / (exact - exact.mean(0)).var(axis=1).sum())
        return report, loss, np.mean(y.argmax(axis=1) == labels)

    report, loss, top1 = compressed("made.onnx")
    assert report.compression.made_samples and report.parity.questions["precision"] == "unproved"
    assert top1 > np.mean(exact.argmax(axis=1) == labels) - 0.02
    assert 0.5 < report.compression.losses[0].loss / loss < 2

    monkeypatch.setattr(made_samples, "_STEPS", 0)
    _, unmoved, _ = compressed("noise.onnx", check=False)
    assert loss < 0.8 * unmoved
