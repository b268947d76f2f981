import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_softmax

from normfold.runtime.training.regression import fit_classes


@pytest.mark.parametrize(("count", "width", "scale"), [(30, 50, 1), (200, 6, 1e4), (40, 8, 1e-4)])
def test_the_head_is_the_minimum_of_the_penalised_loss(count, width, scale):
    rng, labels = np.random.default_rng(0), np.arange(count) % 3
    x = rng.normal(size=(count, width)) + rng.normal(size=(3, width))[labels] / 2
    x = ((x + 3) * scale).astype(np.float32)

    fit = fit_classes(x.copy(), labels, 3, seed=0)

    centred = x - x.mean(0, np.float64)
    features = np.c_[centred / np.sqrt((centred**2).sum(1).mean()), np.ones(count)]

    def loss(w):
        log_p = log_softmax(features @ w.reshape(-1, 3), axis=1)
        return -log_p[np.arange(count), labels].sum() + fit.penalty * w @ w / 2

    best = minimize(loss, np.zeros(3 * width + 3), method="L-BFGS-B").x.reshape(-1, 3)
    found = log_softmax(x @ fit.weight + fit.bias, axis=1)
    np.testing.assert_allclose(np.exp(found), np.exp(log_softmax(features @ best, 1)), atol=5e-3)
    assert sorted(fit.tested) == list(range(count))


def test_one_sample_a_class_is_learnt_but_not_scored():
    fit = fit_classes(np.eye(3, dtype=np.float32), np.arange(3), 3, seed=0)
    assert (fit.weight + fit.bias).argmax(1).tolist() == [0, 1, 2] and not len(fit.tested)


def test_features_that_never_change_give_the_classes_shares():
    fit = fit_classes(np.ones((40, 5), np.float32), (np.arange(40) < 10) * 1, 2, seed=0)
    shares = np.exp(log_softmax(fit.weight.sum(0) + fit.bias))
    np.testing.assert_allclose(shares, [0.75, 0.25], atol=0.05)
