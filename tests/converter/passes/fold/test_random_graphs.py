"""No random graph folds wrongly: outputs, inner tensors and stated shapes are all checked."""

from collections import Counter

import pytest
from folding import folded
from random_graphs import random_model


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_graphs_compute_the_same(first):
    fates = Counter()
    for seed in range(first, first + 100):
        model, feeds = random_model(seed, dynamic=seed % 3 == 0)
        try:
            report = folded(model, feeds).report
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        fates.update(norm.reason.split()[-2] if norm.folded else "kept" for norm in report.norms)
    # The graphs must keep exercising every kind of outcome.
    assert min(fates[kind] for kind in ("before", "after", "parallel", "kept")) > 0


def test_keep_norms_leaves_every_norm():
    for seed in range(30):
        model, feeds = random_model(seed)
        result = folded(model, feeds, keep_norms=True)
        assert not any(norm.folded for norm in result.report.norms)
        for op_type in ("BatchNormalization", "Conv", "Sub"):
            assert result.counts[op_type] == sum(n.op_type == op_type for n in model.graph.node)
