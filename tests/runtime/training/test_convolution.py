"""Our convolutions against float64 NumPy, and whole steps against those of ONNX Runtime alone."""

import numpy as np
import pytest
from tuning_models import run, save, weights_of

import normfold
from normfold.runtime.training import workers
from normfold.runtime.training.convolution import direct, layers, max_pool, winograd
from normfold.runtime.training.convolution.direct import Direct
from normfold.runtime.training.convolution.winograd import Winograd
from normfold.runtime.training.convolution.workshop import Workshop, room
from normfold.runtime.training.rules.windows import Geometry

GUARD = 64


def exact(g, x, w, dy):
    """y, dx and dw, a tap at a time."""
    pads = [(0, 0), (0, 0), *zip(g.before, g.after.clip(0), strict=True)]
    padded = np.pad(x.reshape(*x.shape[:2], *g.wide).astype(float), pads)
    y, dx, dw = np.zeros(dy.shape), np.zeros(padded.shape), np.zeros(w.shape)
    for index, tap in enumerate(np.ndindex(*g.kernel)):
        starts = tap * g.dilations
        where = (..., *map(slice, starts, starts + (g.narrow - 1) * g.strides + 1, g.strides))
        seen = padded[where].reshape(*x.shape[:2], -1)
        y += w[..., index] @ seen
        dx[where] += (w[..., index].T.astype(float) @ dy).reshape(padded[where].shape)
        dw[..., index] = np.einsum("nmp,ncp->mc", dy, seen)
    return y, dx[(..., *map(slice, g.before, g.before + g.wide))].reshape(x.shape), dw


def random_window(rng, method):
    rank = 2 if method is Winograd else rng.integers(1, 4)
    kernel, strides, dilations = rng.integers(1, [[5], [4], [3]], (3, rank))
    if method is Winograd:
        kernel, strides, dilations = np.array([[3, 3], [1, 1], [1, 1]])
    before, after = rng.integers(3, size=(2, rank))
    span = (kernel - 1) * dilations + 1
    wide = np.maximum(rng.integers(1, [900, 40, 8][rank - 1], rank), span)
    narrow = (wide + before + after - span) // strides + 1
    return Geometry(wide, narrow, kernel, strides, dilations, before)


@pytest.mark.parametrize("method", [Direct, Winograd])
@pytest.mark.parametrize("seed", range(24))
def test_random_convolutions_are_right_and_stay_in_their_memory(monkeypatch, method, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(direct, "_POSITIONS", [10, 768][seed // 4 % 2])
    monkeypatch.setattr(winograd, "_SMALL_WEIGHTS", [0, 1 << 14][seed // 2 % 2])
    monkeypatch.setattr(workers, "cores", lambda: 1 + seed % 3)
    shop, g = Workshop([16, 64][seed % 2]), random_window(rng, method)
    samples, filters, channels = rng.integers(1, [8, 100, 100]).tolist()
    sizes = [
        (samples, channels, g.wide),
        (filters, channels, g.kernel),
        (samples, filters, g.narrow),
    ]
    x, w, dy = (rng.standard_normal((a, b, c.prod()), np.float32) for a, b, c in sizes)
    bias, layer = (
        rng.standard_normal(filters, np.float32),
        method(shop, g, samples, filters, channels),
    )
    y, dx, dw = exact(g, x, w, dy)

    for result, expected, work in [
        ("y", y + bias[:, None], lambda out: layer.forward(x, w, bias, out)),
        ("dx", dx, lambda out: layer.input_gradient(dy, w, out)),
        ("dw", dw, lambda out: layer.weight_gradient(x, dy, out)),
    ]:
        needs = layer.needs(result)
        scratch, out = (
            np.full(n + 2 * GUARD, np.nan, np.float32) for n in (room(needs), expected.size)
        )
        shop.lend(scratch[GUARD:-GUARD], needs)
        shop.play(work(found := out[GUARD:-GUARD].reshape(expected.shape)))
        np.testing.assert_allclose(found, expected, atol=1e-5 * abs(expected).max(), err_msg=result)
        assert all(np.isnan([a[:GUARD], a[-GUARD:]]).all() for a in (scratch, out))


@pytest.mark.parametrize(("batch", "params"), [("N", "all"), (1, "norms"), (2, "all"), (1, None)])
def test_a_network_is_tuned_as_by_onnx_runtime_alone(tmp_path, monkeypatch, batch, params):
    """With a bias, a stem whose input is narrow, a pool, and a weight used twice."""
    text = f"""g (float[{batch},3,12,12] x) => (float[{batch},32] y) {{
        a = Norm(x, n0)  b = Conv<auto_pad="SAME_UPPER">(a, stem)  t = Tanh(b)
        c = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(t)
        d = Conv<pads=[1,1,1,1]>(c, w1, b1)  e = Norm(d, n1)  f = Tanh(e)
        h = Conv<pads=[2,2,2,2], dilations=[2,2]>(f, w2)  i = Add(h, c)
        j = Conv<strides=[2,2]>(i, w3)  k = Norm(j, n2)  l = Conv(k, twice)  m = Conv(l, twice)
        p = GlobalAveragePool(m)  y = Flatten(p)
    }}"""
    rng, sizes = np.random.default_rng(0), dict.fromkeys(("w1", "w2", "w3"), (32, 32, 3, 3))
    sizes |= {"stem": (32, 3, 4, 4), "twice": (32, 32, 1, 1), "b1": (32,)}
    weights = {name: rng.standard_normal(size, np.float32) / 10 for name, size in sizes.items()}
    source = save(tmp_path / "in.onnx", text, n0=3, n1=32, n2=32, **weights)
    samples = {"x": rng.standard_normal((12, 3, 12, 12), np.float32), "label": np.arange(12)}
    methods, choose = [], layers.FusedConv._method

    def record(self, result):
        methods.append(method := choose(self, result))
        return method

    def moved(width):
        monkeypatch.setattr(layers, "panel_width", lambda: width)
        out, settings = tmp_path / "out.onnx", {"inputs": samples, "batch_size": 6, "check": False}
        if params is None:
            normfold.adapt(source, out, **settings)
        else:
            settings |= {"params": params, "epochs": 1, "optimizer": normfold.SGD(0.1)}
            normfold.train(source, out, labels="label", **settings)
        return {name: weights_of(out)[name] - array for name, array in weights_of(source).items()}

    monkeypatch.setattr(layers.FusedConv, "_method", record)
    monkeypatch.setattr(max_pool, "LEAST_POOLED", 0)
    for limit in ("LEAST_PRODUCTS", "LEAST_TERMS"):
        monkeypatch.setattr(layers, limit, 0)
    expected, found = moved(None), moved(16)

    assert list(map(type, methods[:4])) == [Direct, Winograd, Direct, Direct]
    for name, change in expected.items():
        np.testing.assert_allclose(found[name], change, atol=1e-6 + 1e-3 * abs(change).max())


@pytest.mark.parametrize(
    "window",
    [
        "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]",
        "kernel_shape=[2,2], strides=[2,2], ceil_mode=1",
        "kernel_shape=[2,3], dilations=[3,2], strides=[2,1], pads=[1,0,0,2]",
        'kernel_shape=[4,5], strides=[1,2], auto_pad="SAME_LOWER"',
    ],
)
def test_a_max_pool_has_the_values_and_winners_of_onnx_runtimes(tmp_path, monkeypatch, window):
    text = f"""g (float[N,2,7,71] x) => (float[N,2,?,?] y) {{
        a = Mul(x, gain)  b = Norm(a, n)  c = PRelu(b, slopes)  y = MaxPool<{window}>(c)
    }}"""
    source = save(tmp_path / "in.onnx", text, n=2, gain=(2, 7, 71), slopes=(2, 7, 71))
    rng, out = np.random.default_rng(0), tmp_path / "out.onnx"
    samples = {"x": rng.standard_normal((3, 2, 7, 71), np.float32)}
    samples["label"] = rng.normal(size=run(source, samples).shape)
    settings = {"params": "all", "loss": "squared-error", "epochs": 1, "check": False}
    monkeypatch.setattr(layers, "panel_width", lambda: 16)

    def tuned(least):
        monkeypatch.setattr(max_pool, "LEAST_POOLED", least)
        plain = normfold.SGD(100)
        report = normfold.train(
            source, out, inputs=samples, labels="label", optimizer=plain, **settings
        )
        return np.r_[report.epochs[0].loss, weights_of(out)["slopes"].ravel()]

    np.testing.assert_allclose(tuned(0), tuned(np.inf), atol=1e-5)
