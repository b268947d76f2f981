"""How much a model's own results move when its weights move by a rounding error."""

import numpy as np
import onnx_ir as ir

from normfold.runtime.engines.emulation import widen


def jittered(model: ir.Model, half: bool = False) -> ir.Model:
    """A float32 copy with each weight one unit in the last place up or down, of float32 or float16.

    Short constants are left alone: they are exponents, bounds and scales rather than weights.
    """
    model = model.clone()
    widen(model)
    rng = np.random.default_rng(0)

    def moved(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
            return tensor
        array = tensor.numpy()
        if array.size <= 1 or (array.size <= 5 and array.ndim == 1):
            return tensor
        unit = np.float32(2**-11 if half else 2**-23)
        signs = rng.integers(0, 2, array.shape, np.int8) * np.int8(2) - np.int8(1)
        with np.errstate(over="ignore"):
            return ir.tensor(array * (1 + unit * signs), name=tensor.name)

    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = moved(value.const_value)
        for node in graph:
            if node.op_type == "Constant" and (tensor := node.attributes.get_tensor("value")):
                node.attributes["value"] = ir.AttrTensor("value", moved(tensor))
    return model
