"""Softmax regression with an L2 penalty, chosen and scored by cross-validation.

The loss is Σ cross-entropy + penalty·‖W‖²/2, on features that are centred and scaled as a whole to
a mean square norm of 1. It is convex, so there is one answer, and no rate to choose.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from normfold.runtime.base.types import Array

PENALTIES = np.logspace(0.5, -5, 12)
USUAL_PENALTY = 1e-2
"""For when no sample can be held out."""

FOLDS = 5
ENOUGH_HELD_OUT = 1000
"""Further folds are skipped once so many samples have been scored."""

_LEAST_GAIN = 2e-3  # In nats. Beyond it, a smaller penalty only makes the head surer of itself.
_MOST_STEPS, _REMEMBERED_STEPS, _TOLERANCE = 300, 10, 1e-5


@dataclass(frozen=True)
class LinearFit:
    """logits = x·weight + bias. `tested` are the samples that were each classified, as `predicted`,
    by a head that had not seen them, neither for its weights nor for its penalty. `losses` has
    each sample's cross-entropy then, or that of a guess if it was not tested."""

    weight: Array
    bias: Array
    penalty: float
    tested: Array
    predicted: Array
    losses: Array


def fit_classes(x: Array, labels: Array, classes: int, seed: int) -> LinearFit:
    """`x` is [sample, feature], and is overwritten."""
    copies = np.unique([hash(row.tobytes()) for row in x], return_index=True, return_inverse=True)
    originals = copies[1][copies[2]]
    centre = x.mean(0, np.float64)
    x -= centre
    spread = math.sqrt(np.einsum("ij,ij", x, x, dtype=np.float64) / len(x)) or 1.0
    x /= spread
    axes = _principal_axes(x)
    problem = _Problem(np.c_[x @ axes, np.ones(len(x), x.dtype)], labels, originals, classes, seed)

    everything, tested, logits = np.arange(len(x)), np.empty(0, int), np.empty((0, classes))
    for seen, unseen in problem.folds(everything):
        tested = np.r_[tested, unseen]
        logits = np.r_[logits, problem.x[unseen] @ problem.fit(seen)[0]]
    losses = np.full(len(x), math.log(classes))
    losses[tested] = cross_entropy(logits, labels[tested])
    solution, penalty = problem.fit(everything)
    weight = axes @ solution[:-1] / spread
    bias = solution[-1] - centre @ weight
    return LinearFit(weight, bias, penalty, tested, logits.argmax(1), losses)


def _principal_axes(x: Array) -> Array:
    """A rotation changes no answer. This one parts the features, and drops the idle."""
    wide = len(x) < x.shape[1]
    energies, vectors = np.linalg.eigh((x @ x.T if wide else x.T @ x).astype(np.float64))
    kept = energies > 1e-7 * energies[-1]
    vectors = vectors[:, kept].astype(x.dtype)
    return np.asarray(x.T @ vectors / np.sqrt(energies[kept]) if wide else vectors, x.dtype)


@dataclass(frozen=True)
class _Problem:
    """The last feature is 1, for the bias. `originals` has each sample's first copy."""

    x: Array
    labels: Array
    originals: Array
    classes: int
    seed: int

    def folds(self, samples: Array) -> Iterator[tuple[Array, Array]]:
        """Samples to fit and samples to score, with each class spread evenly.

        Copies stay together, and a class's only sample is never held out.
        """
        distinct, place = np.unique(self.originals[samples], return_inverse=True)
        labels = self.labels[distinct]
        order = np.lexsort((np.random.default_rng(self.seed).random(len(distinct)), labels))
        numbers = np.where(np.bincount(labels)[labels] > 1, order.argsort() % FOLDS, -1)[place]
        scored = 0
        for fold in range(FOLDS):
            if scored < ENOUGH_HELD_OUT and (unseen := numbers == fold).any():
                scored += int(unseen.sum())
                yield samples[~unseen], samples[unseen]

    def fit(self, samples: Array) -> tuple[Array, float]:
        """Lower the penalty for as long as that helps on the samples held out."""
        folds = list(self.folds(samples))
        chosen, least = USUAL_PENALTY, math.inf
        solutions = [np.zeros((self.x.shape[1], self.classes)) for _ in folds]
        for penalty in PENALTIES if folds else ():
            losses = []
            for fold, (seen, unseen) in enumerate(folds):
                solutions[fold] = self._solve(seen, penalty, solutions[fold])
                losses.append(cross_entropy(self.x[unseen] @ solutions[fold], self.labels[unseen]))
            if (loss := float(np.concatenate(losses).mean())) < least - _LEAST_GAIN:
                chosen, least = float(penalty), loss
            elif penalty < chosen / 5:  # Twice in a row.
                break
        return self._solve(samples, chosen, np.zeros((self.x.shape[1], self.classes))), chosen

    def _solve(self, samples: Array, penalty: float, start: Array) -> Array:
        x, labels = self.x[samples], self.labels[samples]

        def objective(w: Array) -> tuple[float, Array]:
            logits = (x @ w.astype(x.dtype)).astype(np.float64)
            losses, rows = cross_entropy(logits, labels), np.arange(len(x))
            errors = np.exp(logits - (logits[rows, labels] + losses)[:, None])
            errors[rows, labels] -= 1
            value = losses.sum() + penalty * np.vdot(w, w) / 2
            return float(value), x.T @ errors.astype(x.dtype) + penalty * w

        curvature = np.einsum("ij,ij->j", x, x)[:, None] / (4 * self.classes) + penalty
        return _minimise(objective, start, curvature)


def cross_entropy(logits: Array, labels: Array) -> Array:
    shifted = logits - logits.max(1, keepdims=True)
    return np.asarray(np.log(np.exp(shifted).sum(1)) - shifted[np.arange(len(labels)), labels])


def _minimise(
    objective: Callable[[Array], tuple[float, Array]], w: Array, curvature: Array
) -> Array:
    """L-BFGS, from a guess at the Hessian's diagonal. `objective` gives value and gradient."""
    value, gradient = objective(w)
    history: deque[tuple[Array, Array, float]] = deque(maxlen=_REMEMBERED_STEPS)
    slow = 0
    for _ in range(_MOST_STEPS):
        step, shares = -gradient, []
        for moved, turned, product in reversed(history):
            shares.append(np.vdot(moved, step) / product)
            step -= shares[-1] * turned
        step /= curvature
        if history:
            _, turned, product = history[-1]
            step *= product / np.vdot(turned, turned / curvature)
        for (moved, turned, product), share in zip(history, reversed(shares), strict=True):
            step += (share - np.vdot(turned, step) / product) * moved

        for _ in range(20):
            new_value, new_gradient = objective(w + step)
            if new_value < value + 1e-4 * np.vdot(gradient, step):
                break
            step /= 2
        else:
            return w  # Only rounding is left.
        if (product := float(np.vdot(step, turned := new_gradient - gradient))) > 0:
            history.append((step, turned, product))
        slow = slow + 1 if value - new_value < _TOLERANCE * value else 0
        w, value, gradient = w + step, new_value, new_gradient
        if slow == 3:
            break
    return w
