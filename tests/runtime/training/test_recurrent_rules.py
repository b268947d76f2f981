"""Whole training steps through recurrent layers, against finite differences and PyTorch."""

import numpy as np
import onnx
import pytest
from tools import need
from tuning_models import run, save, weights_of

import normfold

STEPS, FEATURES, HIDDEN = 4, 3, 2
GATES = {"GRU": 3, "LSTM": 4, "RNN": 1}
BOTH = 'direction="bidirectional"'


def step(source, samples, **settings):
    """Plain descent at a rate of 1 moves each weight by its gradient."""
    out, plain = source.with_name("out.onnx"), normfold.SGD(1, momentum=0)
    settings |= {"params": "all", "epochs": 1, "optimizer": plain, "check": False}
    normfold.train(source, out, inputs=samples, labels="label", **settings)
    return out


@pytest.mark.parametrize(
    ("kind", "attributes", "inputs", "outputs"),
    [
        ("LSTM", "", "", "every"),
        ("LSTM", BOTH, "b, lengths, h, h", "every, last, cell"),
        ("LSTM", 'direction="reverse", clip=0.6', "b, lengths, , h, peepholes", "unused, last"),
        ("LSTM", "input_forget=1", "b", "unused, idle, cell"),
        (
            "LSTM",
            'activations=["HardSigmoid", "ScaledTanh", "Softsign"], '
            "activation_alpha=[0.3, 1.5], activation_beta=[0.4, 0.7]",
            *("b", "every"),
        ),
        ("GRU", BOTH, "b, lengths, h", "every, last"),
        ("GRU", "linear_before_reset=1", "b, , h", "every"),
        ("RNN", BOTH, "b, lengths, h", "every, last"),
        ("RNN", 'activations=["Relu"]', "b", "unused, last"),
    ],
)
def test_gradients_agree_with_finite_differences(tmp_path, kind, attributes, inputs, outputs):
    ways, width = 1 + (BOTH in attributes), GATES[kind] * HIDDEN
    used = [name for name in ("every", "last", "cell") if name in outputs]
    sums = " ".join(
        f"{n}2 = Tanh({n})  {n}3 = ReduceSum<keepdims=0>({n}2, {'two' if n == 'every' else 'zero'})"
        for n in used
    )
    settings = f"hidden_size={HIDDEN}, {attributes}".rstrip(", ")
    text = f"""g (float[3,{STEPS},{FEATURES}] x, int32[3] lengths) => (float[3,{HIDDEN}] y) {{
        a = MatMul(x, front)  t = Transpose<perm=[1,0,2]>(a)
        g = MatMul(t, start)  h = Slice(g, zero, ways)
        {outputs} = {kind}<{settings}>({f"t, w, r, {inputs}".rstrip(", ")})
        {sums}  y = Sum({", ".join(f"{n}3" for n in used)})
    }}"""
    sizes = {
        "front": (FEATURES, FEATURES),
        "w": (ways, width, FEATURES),
        "r": (ways, width, HIDDEN),
    }
    sizes |= {"b": (ways, 2 * width)} if inputs else {}
    constants = {"zero": [0], "two": [0, 1], "ways": [ways], "peepholes": (ways, 3 * HIDDEN)}
    source = save(tmp_path / "in.onnx", text, start=(FEATURES, HIDDEN), **sizes, **constants)
    rng = np.random.default_rng(0)
    samples = {"x": rng.normal(size=(3, STEPS, FEATURES)).astype(np.float32)}
    samples |= {"lengths": np.int32([STEPS, 1, 3]), "label": rng.normal(size=(3, HIDDEN))}

    before, after = weights_of(source), weights_of(step(source, samples, loss="squared-error"))

    def loss(name, moved):
        model = onnx.load(source)
        [tensor] = (tensor for tensor in model.graph.initializer if tensor.name == name)
        tensor.CopyFrom(onnx.numpy_helper.from_array(moved.astype(np.float32), name))
        return np.mean((run(model, samples) - samples["label"]) ** 2)

    for name in [*sizes, *["start"] * (", h" in inputs)]:
        nudge = rng.normal(size=before[name].shape) * 2e-4
        expected = (loss(name, before[name] + nudge) - loss(name, before[name] - nudge)) / 2
        found = np.sum((before[name] - after[name]) * nudge)
        assert found == pytest.approx(expected, rel=0.01, abs=1e-6), name


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("kind", "folding"), [("LSTM", False), ("GRU", True), ("RNN", True)])
def test_a_step_agrees_with_pytorch(tmp_path, kind, folding):
    torch = need("torch")
    torch.manual_seed(0)

    class Reader(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.front = torch.nn.Linear(3, 4)
            self.core = getattr(torch.nn, kind)(4, 5, 2, batch_first=True, bidirectional=True)
            self.mix = torch.nn.Parameter(torch.randn(7, 10, 3) / 8)

        def forward(self, x):
            return torch.einsum("nth,thc->nc", self.core(self.front(x))[0], self.mix)

    model, source = Reader(), tmp_path / "in.onnx"
    x, labels = torch.randn(6, 7, 3), torch.arange(6) % 3
    options = {"input_names": ["x"], "dynamo": False, "do_constant_folding": folding}
    torch.onnx.export(model, (x[:1],), source, **options)
    torch.nn.functional.cross_entropy(model(x), labels).backward()
    torch.optim.SGD(model.parameters(), 1).step()

    out = step(source, {"x": x.numpy(), "label": labels.numpy()})

    found = np.concatenate([run(out, {"x": row[None]}) for row in x.numpy()])
    np.testing.assert_allclose(found, model(x).detach(), atol=1e-4)
