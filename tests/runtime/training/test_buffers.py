from itertools import combinations

import numpy as np
import pytest

from normfold.runtime.training.buffers import Buffer, allocate


@pytest.mark.parametrize("seed", range(10))
def test_buffers_alive_together_never_share_memory(seed):
    rng = np.random.default_rng(seed)
    lives = np.sort(rng.integers(20, size=(30, 2)))
    kinds = [np.dtype(kind) for kind in ("float32", "int64", "bool")]
    buffers = [Buffer((2, int(rng.integers(99))), rng.choice(kinds), *life) for life in lives]

    allocate(buffers)

    assert all((b.array.shape, b.array.dtype) == (b.shape, b.dtype) for b in buffers)
    for a, b in combinations(buffers, 2):
        if a.first <= b.last and b.first <= a.last:
            assert not np.shares_memory(a.array, b.array)


def test_a_chain_needs_only_two_buffers():
    buffers = [Buffer((100,), np.dtype("float32"), step, step + 1) for step in range(50)]
    allocate(buffers)
    assert len({buffer.array.ctypes.data for buffer in buffers}) == 2
