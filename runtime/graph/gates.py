"""The one reading of a recurrent layer's directions and of its gates' functions."""

from typing import NamedTuple

import onnx_ir as ir

_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_USUAL = {"GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"], "RNN": ["tanh"]}
_DEFAULTS = {
    "affine": (1.0, 0.0),
    "elu": (1.0,),
    "hardsigmoid": (0.2, 0.5),
    "leakyrelu": (0.01,),
    "scaledtanh": (1.0, 1.0),
    "thresholdedrelu": (1.0,),
}


class GateFunction(NamedTuple):
    """An activation in lower case, with its alpha and beta as far as it takes them."""

    name: str
    numbers: tuple[float, ...]


def read_directions(node: ir.Node) -> list[tuple[bool, list[GateFunction]]]:
    """For each direction, whether it runs backwards, and its functions.

    Each function that takes an alpha or a beta takes the next one that the node lists.
    """
    backwards = _BACKWARDS[node.attributes.get_string("direction", "forward")]
    usual = _USUAL[node.op_type]
    names = node.attributes.get_strings("activations", usual * len(backwards))
    lists = [list(node.attributes.get_floats(f"activation_{x}", ())) for x in ("alpha", "beta")]
    functions = []
    for index, name in enumerate(map(str.lower, names)):
        numbers = []
        for given, default in zip(lists, _DEFAULTS.get(name, ()), strict=False):
            if node.op_type == "RNN" and len(given) == len(names):  # One for each direction.
                numbers.append(given[index])
            else:
                numbers.append(given.pop(0) if given else default)
        functions.append(GateFunction(name, tuple(numbers)))
    count = len(usual)
    return [(back, functions[i * count : (i + 1) * count]) for i, back in enumerate(backwards)]
