"""A quick sample of coremltools' own op tests. benchmarks/apple_ops.py runs a wide one."""

from collections import Counter

from apple_ops import judge
from tools import need

# The families whose reading has a choice to get wrong.
FAMILIES = "image_resizing normalization pool recurrent scatter_gather"
MODULES = [
    *(f"iOS14.test_{family}" for family in FAMILIES.split()),
    "iOS15",
    "iOS16.test_image_resizing",
]


def test_the_emulation_gives_what_apple_expects():
    need("torch")
    need("scipy")
    rows = judge(per_test=1, modules=MODULES, keyword="not builder_eval")

    assert [row for row in rows if row[1] == "wrong"] == []
    counts = Counter(verdict for _, verdict, _ in rows)
    assert counts["passed"] >= 25 and counts["refused"] <= counts["passed"] / 4, counts
