"""The steps of compression, against float64 NumPy, ONNX Runtime and finite changes."""

import itertools
import tracemalloc

import numpy as np
import onnx_ir as ir
import pytest
from written_packages import noise, oracle, with_weights

from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.compress import moments
from normfold.converter.passes.compress.calibration import calibrate
from normfold.converter.passes.compress.matrices import find_matrices
from normfold.converter.passes.compress.options import size_in_bytes
from normfold.converter.passes.compress.palettes import Grid, fit_grid
from normfold.converter.passes.compress.rounding import feedback_from, round_columns
from normfold.converter.passes.compress.sensitivity import find_sensitivities
from normfold.converter.passes.compress.widths import Option, choose
from normfold.runtime.samples.batching import Batch


def canonical(proto):
    canonicalise(model := ir.from_proto(proto))
    return model


@pytest.mark.parametrize("seed", range(8))
def test_moments_foretell_a_convolution_s_results(seed, monkeypatch):
    monkeypatch.setattr(moments, "_BAND", 5)
    rng = np.random.default_rng(seed)
    rank, groups = rng.integers(1, 4), rng.integers(1, 4)
    kernel, strides, dilations = rng.integers(1, [[4], [3], [3]], (3, rank)).tolist()
    pads, shape = rng.integers(0, 3, 2 * rank).tolist(), [2, 2 * int(groups), *[6] * rank]
    proto = with_weights(
        f"""(float{shape} x) => (float[{",".join("?" * len(shape))}] y) {{
            y = Conv<group={groups}, strides={strides}, dilations={dilations}, pads={pads}>(x, w)
        }}""",
        w=noise(3 * groups, 2, *kernel, seed=seed),
    )
    runs = [Batch({"x": noise(*shape, seed=n).cumsum(axis=-1) + 50}, 2, 2) for n in range(2)]
    y = np.concatenate([oracle(proto, run.feeds)[0] for run in runs]).astype(np.float64)
    y = np.moveaxis(y, 1, 0).reshape(groups, 3, -1)

    model = canonical(proto)
    ((matrix, found),) = moments.gather_moments(model, find_matrices(model), runs)
    w, (covariance,) = matrix.read(), found.take_covariances()
    mean = np.einsum("goc,gc->go", w, found.mean(matrix.layers[0]))
    np.testing.assert_allclose(mean, y.mean(axis=2), atol=1e-2)
    variance = np.einsum("goc,gcd,god->go", w, covariance.astype(np.float64), w)
    np.testing.assert_allclose(variance, y.var(axis=2), rtol=2e-3)


def test_rounding_is_gptq_as_published():
    rng, columns = np.random.default_rng(0), 300
    x = rng.standard_normal((2000, columns)).cumsum(axis=1) / np.arange(1, columns + 1) ** 0.4
    w, codes = rng.standard_normal((20, columns)) * 30, np.float32([-90, -40, -9, 12, 44, 100])
    h = np.cov(x.T)
    feedback = feedback_from(h[None].astype(np.float32), patches=10**12)
    found, misses = round_columns(w[None].astype(np.float32), Grid(np.ones(20), codes), feedback)

    h += 0.01 * np.diag(h).mean() * np.eye(columns)
    order = np.argsort(-np.diag(h))
    upper = np.linalg.cholesky(np.linalg.inv(h[np.ix_(order, order)])).T
    moved, wanted = w[:, order], np.empty_like(w)
    for k in range(columns):
        wanted[:, order[k]] = q = codes[np.abs(moved[:, k, None] - codes).argmin(axis=1)]
        moved[:, k:] -= np.outer((moved[:, k] - q) / upper[k, k], upper[k, k:])
    assert (found[0] == wanted).all(axis=1).mean() >= 0.9  # A near tie changes the rest of a row.
    errors = w - found[0]
    np.testing.assert_allclose(misses[0], np.einsum("oc,cd,od->o", errors, h, errors), rtol=1e-2)


@pytest.mark.parametrize(("bits", "least"), [(2, 0.1175), (3, 0.03454), (4, 0.009497)])
def test_a_palette_is_as_good_as_the_best_for_normal_numbers(bits, least):
    """`least` is the mean square error of the Lloyd-Max quantiser."""
    sizes = np.geomspace(1e-3, 10, 32, dtype=np.float32)[:, None]
    w, ones = noise(32, 2000) * sizes, np.ones(2000, np.float32)
    grid = fit_grid(w, bits, sizes**-2, ones, half=True)
    assert len(grid.codes) == 2**bits and (grid.scale == grid.scale.astype(np.float16)).all()
    rounded = grid.nearest(w / grid.scale[:, None]) * grid.scale[:, None]
    assert np.mean(((rounded - w) / sizes) ** 2) < 1.08 * least


def test_sensitivity_is_what_noise_in_a_channel_does_to_the_output():
    v = noise(4, 6, seed=1) * np.float32([[1], [3], [10], [0]])
    proto = with_weights(
        "(float[200,5] x) => (float[200,6] y) { h = MatMul(x, u) y = MatMul(h, v) }",
        u=noise(5, 4), v=v,
    )  # fmt: skip
    model, runs = (
        canonical(proto),
        [Batch({"x": noise(200, 5, seed=n)}, 200, 200) for n in range(8)],
    )
    first, _ = find_sensitivities(model, find_matrices(model), runs)
    signal = np.square(noise(5, 4) @ v).sum()
    np.testing.assert_allclose(first, np.square(v).sum(axis=1) / signal, rtol=0.15)


@pytest.mark.parametrize("seed", range(5))
def test_widths_are_near_the_best_that_fit(seed):
    rng = np.random.default_rng(seed)
    layers = [
        [Option(bits, int(count * bits), touchiness * 4.0**-bits) for bits in (2, 4, 6)]
        for count, touchiness in zip(rng.integers(5, 30, 7), rng.lognormal(0, 2, 7), strict=True)
    ]
    least = sum(options[0].size for options in layers)

    def totals(chosen):
        return sum(o.damage for o in chosen), sum(o.size for o in chosen)

    damage, size = totals(choose(layers, least))
    fitting = (d for d, s in map(totals, itertools.product(*layers)) if s <= 2 * least)
    assert size <= 2 * least and damage <= 1.2 * min(fitting)


def test_no_sample_both_calibrates_and_judges():
    model = canonical(with_weights("(float[N,1] x) => (float[N,1] y) { y = Relu(x) }"))
    found = calibrate(model, {"x": np.arange(125, dtype=np.float32)[:, None]}, {}, {})
    fit, held = (
        [int(n) for b in runs for n in b.feeds["x"].flat] for runs in (found.fit, found.held_out)
    )
    assert sorted(fit + held) == list(range(125)) and 20 <= len(held) <= 30


def test_memory_does_not_grow_with_the_samples():
    text = "(float[1,16,24,24] x) => (float[1,8,22,22] y) { y = Conv(x, w) }"
    model, peaks = canonical(with_weights(text, w=noise(8, 16, 3, 3))), []
    for count in (40, 400):
        runs = calibrate(model, {"x": noise(count, 16, 24, 24)}, {}, {}).fit
        tracemalloc.start()
        list(moments.gather_moments(model, find_matrices(model), runs))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_sizes_are_read_in_decimal_and_binary_units():
    texts = ["5MB", "1.5 MiB", "800k", ".5gb", 1234]
    assert list(map(size_in_bytes, texts)) == [5_000_000, 1_572_864, 800_000, 500_000_000, 1234]
