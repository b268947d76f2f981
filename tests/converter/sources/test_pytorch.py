import argparse
import collections
import datetime
import pathlib
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from tools import need

import normfold
from normfold.converter.sources.checkpoints import inspect_checkpoint, read_checkpoint
from normfold.runtime.base.errors import NormfoldError

torch = need("torch")
nn = torch.nn

X = torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.conv, self.bn, self.fc = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 4)
        for tensor in (self.bn.weight, self.bn.bias, self.bn.running_mean, self.bn.running_var):
            tensor.data.uniform_(0.5, 2)
        self.eval()

    def forward(self, x):
        return self.fc(self.bn(self.conv(x)).relu())


def run(path, **feeds):
    session = onnxruntime.InferenceSession(path)
    names = [output.name for output in session.get_outputs()]
    return dict(
        zip(names, session.run(None, {k: v.numpy() for k, v in feeds.items()}), strict=True)
    )


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected.detach().numpy(), atol=1e-5)


def with_history(state):
    net = Net()
    optimizer = torch.optim.Adam(net.parameters())
    net(X).sum().backward()
    optimizer.step()
    return {
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(data=pathlib.Path("data")),
        "best": np.float64(0.9),
        "losses": np.arange(3.0),
        "model_state_dict": state,
    }


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in state.items()}},
        lambda state: {"anything": {"model": state}},
        with_history,
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_checkpoints_lose_their_wrappers(tmp_path, wrap, zipped):
    state = Net().state_dict()
    torch.save(wrap(state), tmp_path / "c.pth", _use_new_zipfile_serialization=zipped)

    checkpoint = read_checkpoint(tmp_path / "c.pth")

    np.testing.assert_equal(
        {name: checkpoint.array(name) for name in checkpoint.tensors},
        {name: tensor.numpy() for name, tensor in state.items()},
    )


def test_a_second_network_keeps_its_prefix(tmp_path):
    states = {"ema": Net(1).bfloat16().state_dict(), "model": Net().state_dict()}
    torch.save(states, tmp_path / "c.ckpt")

    report = inspect_checkpoint(tmp_path / "c.ckpt")

    assert [(norm.name, norm.faults) for norm in report.norms] == [("bn", []), ("ema.bn", [])]
    assert "more than one network" in report.notes[0]


def test_a_layer_of_a_checkpoint_matches_pytorch(tmp_path):
    net, x = Net(), torch.randn(2, 4, 3, 3)
    torch.save({"state_dict": nn.DataParallel(net).state_dict()}, path := tmp_path / "c.bin")

    normfold.convert(path, tmp_path / "n.onnx", layer="bn", neuron="relu", shape=x.shape)

    assert_close(run(tmp_path / "n.onnx", x=x)["y"], net.bn(x).relu())


class MakesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_checkpoint_never_runs_code(cli, tmp_path):
    torch.save({**Net().state_dict(), "hook": MakesFile(tmp_path / "ran")}, tmp_path / "c.pt")

    result = cli(
        "convert", tmp_path / "c.pt", "--layer", "bn", "--trust", "-o", tmp_path / "o.onnx"
    )

    assert result.exit_code == 2 and "could run code" in result.stderr
    assert not (tmp_path / "ran").exists()


def test_what_is_not_plain_weights_is_named(tmp_path):
    torch.save(Net().state_dict(), tmp_path / "framed.pt", pickle_protocol=4)
    torch.save({"bn.running_mean": np.ones(4)}, tmp_path / "arrays.pt")
    torch.save(nn.Sequential(nn.ReLU()), tmp_path / "pickled.pt")
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(Net(), X).save(tmp_path / "script.pt")

    causes = {
        "pickled": "state_dict",
        "script": "TorchScript",
        "framed": "protocol",
        "arrays": "npz",
    }
    for name, cause in causes.items():
        with pytest.raises(NormfoldError, match=cause):
            read_checkpoint(tmp_path / f"{name}.pt")


def test_new_weights_go_into_an_export_of_an_untrained_model(tmp_path):
    untrained, trained = Net(), Net(1)
    untrained.bn.reset_parameters()  # Equal tensors, which the exporter merges.
    torch.save(trained.state_dict(), weights := tmp_path / "w.pt")
    with warnings.catch_warnings(action="ignore"):
        for name, folding in (("kept.onnx", False), ("folded.onnx", True)):
            options = {"dynamo": False, "do_constant_folding": folding, "input_names": ["x"]}
            torch.onnx.export(untrained, (X,), tmp_path / name, **options)

    normfold.convert(tmp_path / "kept.onnx", tmp_path / "o.onnx", weights=weights)

    assert_close(*run(tmp_path / "o.onnx", x=X).values(), trained(X))
    with pytest.raises(NormfoldError, match="folded"):
        normfold.convert(tmp_path / "folded.onnx", tmp_path / "o.onnx", weights=weights)


def test_a_pt2_needs_trust_and_keeps_its_norms_and_free_batch(cli, tmp_path):
    net, path, out = Net(), tmp_path / "net.pt2", tmp_path / "net.onnx"
    free = ({0: torch.export.Dim("batch")},)
    torch.export.save(torch.export.export(net, (X,), dynamic_shapes=free), path)

    refused = cli("convert", path, "-o", out)
    result = cli(
        "convert", path, "--trust", "--keep-norms", "-o", out, "-o", tmp_path / "n.mlpackage"
    )

    assert refused.exit_code == 2 and "--trust" in refused.stderr and "code" in refused.stderr
    assert result.exit_code == 0 and not result.stderr
    nodes = onnx.load(out).graph.node
    assert [node.name for node in nodes if node.op_type == "BatchNormalization"] == ["bn"]
    assert __file__.encode() not in out.read_bytes()
    assert_close(run(out, x=X[:1])["output"], net(X[:1]))


class Structured(Net):
    def forward(self, x, gain, shift):
        logits = super().forward(x) * gain + shift
        return {"logits": logits, "extra": (None, logits, x)}


def test_a_module_with_keyword_inputs_and_nested_outputs(tmp_path):
    net, shift = Structured(), torch.arange(4.0)
    before = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    example = {"shift": shift.numpy(), "gain": 3, "x": X}

    report = normfold.convert(net, tmp_path / "o.onnx", example_inputs=example)

    outputs = run(tmp_path / "o.onnx", x=X, shift=shift)
    assert list(outputs) == ["logits", "extra_1", "extra_2"]
    assert_close(outputs["logits"], net(X, 3, shift)["logits"])
    assert [norm.folded for norm in report.outputs[0].norms] == [True]
    assert all(torch.equal(before[name], t) for name, t in net.state_dict().items())


class DiffersWhenTraced(Net):
    def forward(self, x):
        return super().forward(x) * (2 if torch.compiler.is_exporting() else 1)


class ChoosesOtherwiseWhenTraced(Net):
    def forward(self, x):
        logits = super().forward(x)
        return logits.argmin(1) if torch.compiler.is_exporting() else logits.argmax(1)


@pytest.mark.parametrize(
    ("module", "inputs"), [(DiffersWhenTraced, None), (ChoosesOtherwiseWhenTraced, X.numpy())]
)
def test_pytorch_itself_is_the_reference(tmp_path, module, inputs):
    with pytest.raises(normfold.ParityError, match="precision failed"):
        normfold.convert(module(), tmp_path / "o.onnx", shape=X.shape, inputs=inputs)
    assert not list(tmp_path.iterdir())


class AlwaysDrops(Net):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x))


class Branches(Net):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def half_in_training():
    net = Net()
    net.bn.train()
    return net


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Net().train(), r"Net is in training mode.*model\.eval\(\)"),
        (half_in_training, "Layer 'bn' of Net is in training mode"),
        (AlwaysDrops, "training mode .*dropout"),
        (lambda: torch.export.export(Net().train(), (X,)), "training mode .*batch_norm in 'bn'"),
        (Branches, r"^PyTorch could not trace Branches: [^\n]*$"),
    ],
)
def test_what_cannot_be_exported_rightly_is_refused(tmp_path, capfd, make, cause):
    with pytest.raises(NormfoldError, match=cause):
        normfold.convert(make(), tmp_path / "o.onnx", example_inputs=X)
    assert capfd.readouterr() == ("", "")


def test_a_3d_convolution_with_no_bias(tmp_path):
    module = nn.Sequential(nn.Conv3d(2, 4, 3, bias=False), nn.BatchNorm3d(4)).eval()
    module[1].running_var.uniform_(0.5, 2)
    x = torch.randn(1, 2, 4, 4, 4)

    normfold.convert(module, tmp_path / "m.onnx", example_inputs=(x,))

    (y,) = run(tmp_path / "m.onnx", input=x).values()
    np.testing.assert_allclose(y, module(x).detach(), atol=1e-5)


@pytest.mark.parametrize("zipped", [True, False])
def test_versions_and_containers_beside_the_weights_are_passed_over(tmp_path, zipped):
    state = torch.nn.BatchNorm1d(3).state_dict()
    state["running_mean"] += 2
    content = {
        "version": torch.__version__,
        "model": collections.defaultdict(dict, state),
        "history": collections.defaultdict(list, loss=[0.5]),
        "counts": [collections.defaultdict(int, a=1), collections.Counter("ab")],
        "recent": collections.deque([1.0, 2.0], maxlen=5),
        "others": [range(3), frozenset("a"), datetime.datetime.now(datetime.UTC)],
    }
    torch.save(content, path := tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)

    checkpoint = read_checkpoint(path)
    assert list(checkpoint.tensors) == list(state)
    np.testing.assert_array_equal(checkpoint.array("running_mean"), [2, 2, 2])
