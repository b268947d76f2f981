"""Checkpoints of either version outlive a change of canonical form."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper
from release_record import TRAINING
from small_models import oracle, relative_error

import normfold
from normfold.converter.jobs import tuning

RELEASED = Path(__file__).parents[2] / "released" / "files"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    for name in ("classifier.onnx", "samples.npz", "run.onnx.checkpoint"):
        shutil.copy(RELEASED / name, tmp_path)
    monkeypatch.chdir(tmp_path)


def train(**settings):
    settings = TRAINING | {"inputs": "samples.npz", "check": False} | settings
    return normfold.train("classifier.onnx", "run.onnx", **settings)


def change_canonical_form(monkeypatch):
    """Other nodes, and the initializers and the parameters in another order. Lists the models."""
    models = []
    canonicalise, parameters = tuning.canonicalise, tuning.Tuning.parameters

    def changed(model, shapes):
        canonicalise(model, shapes)
        models.append(model)
        first = model.graph[0]
        x = first.inputs[0]
        copy = ir.val(f"copy{len(model.graph)}.{len(model.graph.inputs)}", x.dtype, x.shape)
        first.prepend(ir.node("Max", [x, x], outputs=[copy], name=copy.name))
        first.replace_input_with(0, copy)
        for name in reversed(list(model.graph.initializers)):
            model.graph.register_initializer(model.graph.initializers.pop(name))

    def backwards(job, norms, weights):
        return dict(reversed(parameters(job, norms, weights).items()))

    monkeypatch.setattr(tuning, "canonicalise", changed)
    monkeypatch.setattr(tuning.Tuning, "parameters", backwards)
    return models


def interrupt(now):
    if now.step == 7:
        raise KeyboardInterrupt


@pytest.mark.parametrize("version", [1, 2])
def test_a_run_ends_the_same_after_canonical_form_has_changed(monkeypatch, version):
    if version == 2:
        with pytest.raises(KeyboardInterrupt):
            train(resume=True, checkpoint_every=1, progress=interrupt)
    changed = change_canonical_form(monkeypatch)

    report = train(resume=True)

    assert changed and report.resumed_at == 5 + version
    samples = {"x": np.load("samples.npz")["x"]}
    found, expected = (
        oracle(p, samples)["scores"] for p in ("run.onnx", RELEASED / "trained.onnx")
    )
    assert relative_error(found, expected) < 1e-4


def test_version_1_is_refused_for_a_model_with_one_layer_changed(monkeypatch):
    model = onnx.load("classifier.onnx")
    last = [tensor for tensor in model.graph.initializer if len(tensor.dims) > 1][-1]
    last.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(last) * 1.001, last.name))
    onnx.save(model, "classifier.onnx")
    change_canonical_form(monkeypatch)
    with pytest.raises(normfold.NormfoldError, match="its model"):
        train(resume=True)


def test_version_1_is_guarded_like_version_2():
    for settings in ({}, {"checkpoint": "run.onnx.checkpoint"}):
        with pytest.raises(normfold.NormfoldError, match="unfinished"):
            train(**settings)
    with pytest.raises(normfold.NormfoldError, match="its seed"):
        train(resume=True, seed=1)
