import numpy as np

from normfold.runtime.graph.array_casts import cast_array

HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)


def test_every_float16_widens_as_in_numpy():
    square = HALVES.reshape(256, 256).T
    np.testing.assert_array_equal(cast_array(square, "f4"), square.astype("f4"), strict=True)


def test_ties_their_neighbours_and_overflow_round_as_in_numpy():
    steps = np.sort(HALVES[np.isfinite(HALVES)]).astype(np.float32)
    ties = np.append((steps[1:] + steps[:-1]) / 2, np.float32([65520, -65520, 1e30, 1e-30]))
    singles = np.stack([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    with np.errstate(over="ignore"):
        expected = singles.astype(np.float16)
    np.testing.assert_array_equal(cast_array(singles, "f2").view("u2"), expected.view("u2"))
