"""The one reading of an Einsum's equation."""

from collections.abc import Sequence

import onnx_ir as ir

_SPREAD = "9876543210"


def read_terms(node: ir.Node, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The labels of each operand and of the result, with digits for the axes of an ellipsis."""
    left, arrow, result = node.attributes["equation"].as_string().replace(" ", "").partition("->")
    terms = [
        term.replace("...", _SPREAD[len(_SPREAD) - (rank - len(term) + 3) :])
        for term, rank in zip(left.split(","), ranks, strict=True)
    ]
    labels = "".join(terms)
    if not arrow:
        result = "..." + "".join(sorted(c for c in labels if c.isalpha() and labels.count(c) == 1))
    return terms, result.replace("...", "".join(digit for digit in _SPREAD if digit in labels))
