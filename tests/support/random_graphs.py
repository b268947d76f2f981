"""Seeded random graphs of the parts that folding moves through, and of those it must not.

Sizes are small and often equal, so that a wrong axis still has the right length.
"""

import math

import numpy as np
import onnx
from fold_cases import Net


class Tensor:
    def __init__(self, name, shape):
        self.name, self.shape, self.rank = name, list(map(int, shape)), len(shape)


class RandomGraph(Net):
    def __init__(self, seed):
        super().__init__(f"random{seed}")
        self.opset, self.ir, self.made, self.exposed = 20, 10, [], []
        shape = [self.pick(2, 3, 4), self.pick(2, 4, 4, 6)]
        shape += [self.pick(4, 4, 5, 6) for _ in range(self.pick(0, 1, 2, 2, 2, 3))]
        x = Tensor(self.input(shape), shape)
        if self.chance(0.7):
            x = self.layer(x)
        for _ in range(self.pick(3, 5, 8)):
            x = self.anything(x)
        for name, tensor in {t.name: t for t in [x, *self.exposed]}.items():
            if name == "x":
                name = self.op("Identity", name)
            self.output(name, tensor.shape)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, share):
        return self.rng.random() < share

    def ints(self, values):
        return self.const(values, dtype=np.int64)

    def emit(self, shape, kind, *inputs, **attributes):
        tensor = Tensor(self.op(kind, *inputs, **attributes), shape)
        self.made.append(tensor)
        if self.chance(0.02):
            self.exposed.append(tensor)
        return tensor

    def anything(self, x):
        parts = [self.norm] * 5 + [self.arithmetic] * 3 + [self.layer] * 4 + [self.branches] * 3
        parts += [self.transpose, self.reshape, self.reshape, self.pool, self.pool, self.neuron]
        parts += [self.concat, self.concat, self.split, self.reduce, self.pad, self.resize]
        parts += [self.rejoin, self.squeeze, self.gate, self.slice, self.gather, self.other_norm]
        return self.pick(*parts)(x) if x.rank >= 2 and math.prod(x.shape) < 4000 else x

    def signed(self, shape, zeros=True):
        values = self.rng.uniform(0.5, 1.5, shape)
        if self.chance(0.4):
            return values
        return values * self.rng.choice(
            [-1, 1, 1, 0] if zeros and self.chance(0.3) else [-1, 1], shape
        )

    def norm(self, x):
        stats = self.stats(x.shape[1]) | {"gamma": self.signed(x.shape[1]) * 0.7}
        return self.emit(x.shape, "BatchNormalization", x.name, *self.params(stats))

    def arithmetic(self, x, may_grow=True):
        for _ in range(self.pick(1, 1, 2, 4)):
            kind, shape = self.pick("Add", "Sub", "Mul", "Mul", "Div"), [1] * x.rank
            for axis in self.pick([], [1], [1], [1], [-1], [0], [1, -1]):
                shape[axis] = x.shape[axis]
                if may_grow and shape[axis] == 1 and self.chance(0.5):
                    shape[axis] = 2
            while shape and shape[0] == 1 and self.chance(0.7):
                shape.pop(0)
            operands = [x.name, self.const(self.signed(shape, zeros=kind != "Div"))]
            if kind != "Div" and self.chance(0.3):
                operands.reverse()
            x = self.emit(np.broadcast_shapes(x.shape, shape), kind, *operands)
        return x

    def groups(self, *channels):
        return self.pick(*[g for g in range(1, 7) if all(c % g == 0 for c in channels)])

    def layer(self, x):
        if x.rank == 2 and self.chance(0.7):
            return self.gemm(x)
        if x.rank in (3, 4, 5) and self.chance(0.75):
            return self.deconv(x) if self.chance(0.2) else self.convolution(x)
        return self.matmul(x)

    def gemm(self, x):
        flip_a, flip_b, outputs = self.pick(0, 0, 1), self.pick(0, 1), self.pick(2, 4)
        rows, inputs = x.shape[:: -1 if flip_a else 1]
        weight = self.weight(*[inputs, outputs][:: -1 if flip_b else 1])
        bias = self.pick(None, [], [outputs], [1, outputs], [rows, 1], [rows, outputs])
        extra = [] if bias is None else [self.const(self.signed(bias))]
        attributes = {"alpha": self.pick(1.0, -0.7), "beta": self.pick(1.0, 0.4)}
        attributes |= {"transA": flip_a, "transB": flip_b}
        return self.emit([rows, outputs], "Gemm", x.name, weight, *extra, **attributes)

    def matmul(self, x, outputs=None):
        if outputs is None and self.chance(0.25):
            shape = [*x.shape[:-2], 4, x.shape[-1]]
            return self.emit(shape, "MatMul", self.weight(4, x.shape[-2]), x.name)
        outputs = outputs or self.pick(2, 4)
        y = self.emit([*x.shape[:-1], outputs], "MatMul", x.name, self.weight(x.shape[-1], outputs))
        if self.chance(0.5):
            y = self.emit(y.shape, "Add", y.name, self.weight(outputs))
        return y

    def convolution(self, x, outputs=None, stride=None):
        """With a stride given, the output has ceil(size / stride) on each axis."""
        outputs, same = outputs or self.pick(2, 4, 4, 6), stride is not None
        stride, sizes = stride or self.pick(1, 1, 2), x.shape[2:]
        groups = self.groups(x.shape[1], outputs)
        kernel = [self.pick(1, 1, 2, 3, 3) for _ in sizes]
        attributes = {"group": groups, "strides": [stride] * len(sizes)}
        result = [-(-size // stride) for size in sizes]
        if self.chance(0.2):
            attributes["auto_pad"] = self.pick("SAME_UPPER", "SAME_LOWER")
        else:
            dilations = [self.pick(1, 1, 1, 2) for _ in sizes]
            totals = [(k - 1) * d for k, d in zip(kernel, dilations, strict=True)]
            if not same and all(t < s for t, s in zip(totals, sizes, strict=True)):
                result = [(s - t - 1) // stride + 1 for t, s in zip(totals, sizes, strict=True)]
            else:
                before = [self.pick(total // 2, total // 2, 0, total) for total in totals]
                attributes["pads"] = before + [t - b for t, b in zip(totals, before, strict=True)]
            attributes["dilations"] = dilations
        shape = (outputs, x.shape[1] // groups, *kernel)
        weight = self.quantised(shape) if self.chance(0.08) else self.weight(*shape)
        bias = [self.weight(outputs)] * self.chance(0.5)
        return self.emit(
            [x.shape[0], outputs, *result], "Conv", x.name, weight, *bias, **attributes
        )

    def quantised(self, shape):
        dtype, low, zero = self.pick((np.int8, -127, 0), (np.int8, -128, 3), (np.uint8, 0, 128))
        count = self.pick([], [shape[0]])
        codes = self.const(self.rng.integers(low, low + 255, shape), dtype=dtype)
        scale = self.const(self.rng.uniform(0.002, 0.004, count))
        zeros = self.const(np.full(count, zero), dtype=dtype)
        return self.op("DequantizeLinear", codes, scale, zeros, axis=0)

    def deconv(self, x, outputs=None, taps=None):
        outputs, taps = outputs or self.pick(2, 4), taps or self.pick(1, 2)
        groups, count = self.groups(x.shape[1], outputs), x.rank - 2
        weight = self.weight(x.shape[1], outputs // groups, *[taps] * count)
        bias = [self.weight(outputs)] * self.chance(0.5)
        shape = [x.shape[0], outputs, *(size + taps - 1 for size in x.shape[2:])]
        return self.emit(shape, "ConvTranspose", x.name, weight, *bias, group=groups)

    def branches(self, x, depth=0):
        stride, outputs = self.pick((1, x.shape[1]), (1, x.shape[1]), (2, x.shape[1]), (1, 4))
        spatial, transposed = x.rank in (3, 4, 5) and self.chance(0.85), self.chance(0.1)
        if depth:
            stride, outputs, transposed = 1, x.shape[1], False

        def branch():
            keeps_shape = not spatial or (stride, outputs, transposed) == (1, x.shape[1], False)
            if keeps_shape and self.chance(0.45):
                y = self.pick(x, x, x, None) or (self.neuron(x) if depth else self.branches(x, 1))
            elif not spatial:
                y = self.matmul(x, x.shape[-1])
            elif transposed:
                y = self.deconv(x, outputs, 2)
            elif outputs == x.shape[1] and min(x.shape[2:]) > 2 and self.chance(0.15):
                count = x.rank - 2
                window = {"kernel_shape": [3] * count, "strides": [stride] * count}
                window |= {"pads": [1] * 2 * count, "count_include_pad": self.pick(0, 1, 1)}
                shape = [*x.shape[:2], *(-(-size // stride) for size in x.shape[2:])]
                y = self.emit(shape, "AveragePool", x.name, **window)
            elif self.chance(0.3):
                y = self.chain(x, outputs, stride)
            else:
                y = self.convolution(x, 1 if self.chance(0.05) and not depth else outputs, stride)
            return self.pick(
                self.norm, self.norm, lambda t: self.arithmetic(t, False), lambda t: t
            )(y)

        total = branch()
        for _ in range(self.pick(1, 1, 2, 3)):
            terms = [total, branch()][:: self.pick(1, -1)]
            kind = self.pick("Add", "Add", "Sub", "Sum")
            terms += [branch()] if kind == "Sum" else []
            shape = np.broadcast_shapes(*(term.shape for term in terms))
            total = self.emit(shape, kind, *(term.name for term in terms))
        return total

    def chain(self, x, outputs, stride):
        """A 1×1 convolution and then a window, as in a diverse branch block. Either may pad."""
        count, pooled, pad = x.rank - 2, self.chance(0.4), self.pick(0, 1)
        middle = outputs if pooled else self.pick(2, 4, 6)
        groups = self.groups(x.shape[1], middle)
        weight = self.weight(middle, x.shape[1] // groups, *[1] * count)
        shape = [x.shape[0], middle, *(size + 2 * pad for size in x.shape[2:])]
        y = self.emit(shape, "Conv", x.name, weight, group=groups, pads=[pad] * 2 * count)
        y = self.norm(y) if self.chance(0.6) else y
        shape = [x.shape[0], outputs, *(-(-size // stride) for size in x.shape[2:])]
        window = {"kernel_shape": [3] * count, "strides": [stride] * count}
        window["pads"] = [1 - pad] * 2 * count
        if pooled and min(y.shape[2:]) > 2:
            return self.emit(shape, "AveragePool", y.name, count_include_pad=1, **window)
        groups = self.groups(middle, outputs)
        weight = self.weight(outputs, middle // groups, *[3] * count)
        return self.emit(shape, "Conv", y.name, weight, group=groups, **window)

    def other_norm(self, x):
        instance = x.rank > 2 and self.chance(0.5)
        gamma, beta = (self.const(self.signed(x.shape[1 if instance else -1])) for _ in "gb")
        if instance:
            return self.emit(x.shape, "InstanceNormalization", x.name, gamma, beta, epsilon=0.5)
        beta = [beta] * self.chance(0.5)
        return self.emit(x.shape, "LayerNormalization", x.name, gamma, *beta, epsilon=0.5)

    def gather(self, x):
        axis = self.pick(*range(x.rank))
        index = self.rng.integers(x.shape[axis], size=self.pick([], [x.shape[axis]], [2, 2]))
        shape = [*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]]
        return self.emit(shape, "Gather", x.name, self.ints(index), axis=axis - x.rank)

    def rejoin(self, x):
        earlier = self.pick(x, *(t for t in self.made if t.shape == x.shape))
        return self.emit(x.shape, self.pick("Add", "Sub", "Mul"), x.name, earlier.name)

    def gate(self, x):
        shape = self.pick(x.shape, [1] * x.rank, x.shape[-1:])
        other = self.input(shape, self.fresh("gate"))
        return self.emit(x.shape, self.pick("Mul", "Add"), *[x.name, other][:: self.pick(1, -1)])

    def transpose(self, x):
        order = self.rng.permutation(x.rank).tolist()
        return self.emit([x.shape[axis] for axis in order], "Transpose", x.name, perm=order)

    def reshape(self, x):
        if self.chance(0.3):
            axis = self.pick(1, 1, x.rank - 1)
            shape = [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])]
            return self.emit(shape, "Flatten", x.name, axis=axis)
        kept = self.pick(0, 1, 1, 2)
        shape, left = x.shape[:kept], math.prod(x.shape[kept:])
        while len(shape) < 1 or (len(shape) < 4 and self.chance(0.6)):
            shape.append(self.groups(left))
            left //= shape[-1]
        shape = [*shape, left] if self.chance(0.8) else [*shape[:-1], left, shape[-1]]
        return self.emit(shape, "Reshape", x.name, self.ints(shape))

    def squeeze(self, x):
        if 1 in x.shape and x.rank > 2:
            axis = x.shape.index(1)
            shape = x.shape[:axis] + x.shape[axis + 1 :]
            return self.emit(shape, "Squeeze", x.name, self.ints([axis - x.rank]))
        axis = self.pick(*range(x.rank + 1))
        shape = [*x.shape[:axis], 1, *x.shape[axis:]]
        return self.emit(shape, "Unsqueeze", x.name, self.ints([axis]))

    def pool(self, x):
        if x.rank not in (3, 4, 5) or min(x.shape[2:]) < 2:
            return x
        kind, count, pad = self.pick("MaxPool", "AveragePool"), x.rank - 2, self.pick(0, 1)
        if self.chance(0.25):
            return self.emit([*x.shape[:2], *[1] * count], f"Global{kind}", x.name)
        attributes = {"kernel_shape": [2] * count, "pads": [pad] * 2 * count}
        if kind == "AveragePool":
            attributes["count_include_pad"] = self.pick(0, 1)
        shape = [*x.shape[:2], *(size + 2 * pad - 1 for size in x.shape[2:])]
        return self.emit(shape, kind, x.name, **attributes)

    def reduce(self, x):
        axis, keep = self.pick(*range(x.rank)), x.rank < 3 or self.chance(0.5)
        shape = [*x.shape[:axis], *[1] * keep, *x.shape[axis + 1 :]]
        kind = "Reduce" + self.pick("Mean", "Mean", "Max", "Min", "Sum")
        return self.emit(shape, kind, x.name, self.ints([axis - x.rank]), keepdims=int(keep))

    def pad(self, x):
        axis, mode = self.pick(1, -1, -1), self.pick("constant", "edge")
        shape, fill = list(x.shape), self.const(self.pick(0.0, 0.0, 0.5))
        shape[axis] += 1
        inputs = x.name, self.ints([1, 0]), fill, self.ints([axis])
        return self.emit(shape, "Pad", *inputs, mode=mode)

    def slice(self, x):
        axis, shape = self.pick(1, -1), list(x.shape)
        bounds = [self.ints([v]) for v in (-1, -1000, axis, -1)]  # Reversed, so as long as before.
        return self.emit(shape, "Slice", x.name, *bounds)

    def resize(self, x):
        if x.rank == 4 and x.shape[1] % 4 == 0 and self.chance(0.5):
            shape = [x.shape[0], x.shape[1] // 4, 2 * x.shape[2], 2 * x.shape[3]]
            return self.emit(
                shape, "DepthToSpace", x.name, blocksize=2, mode=self.pick("DCR", "CRD")
            )
        scales, mode = np.ones(x.rank), self.pick("nearest", "linear") if x.rank == 4 else "nearest"
        scales[-1 if mode == "linear" else self.pick(1, -1)] = 2
        shape = np.multiply(x.shape, scales)
        return self.emit(shape, "Resize", x.name, "", self.const(scales), mode=mode)

    def neuron(self, x):
        kind = self.pick("Relu", "Relu", "LeakyRelu", "PRelu", "Abs", "Tanh", "swish", "gelu")
        if kind == "swish":
            limits = self.const(0), self.const(self.pick(6, 6, 5))
            gate = self.op("Clip", self.op("Add", x.name, self.const(3)), *limits)
            return self.emit(x.shape, "Div", self.op("Mul", x.name, gate), self.const(6))
        if kind == "gelu":
            erf = self.op("Erf", self.op("Div", x.name, self.const(2**0.5)))
            half = self.op("Mul", x.name, self.const(self.pick(0.5, 0.5, 0.6)))
            return self.emit(x.shape, "Mul", half, self.op("Add", erf, self.const(1)))
        slope = [self.const(self.signed([x.shape[1], *[1] * (x.rank - 2)]))] * (kind == "PRelu")
        return self.emit(x.shape, kind, x.name, *slope)

    def concat(self, x):
        axis = self.pick(1, 1, 1, 0, -1)

        def part():
            if x.rank in (3, 4, 5) and self.chance(0.7):
                y = self.convolution(x, self.pick(2, 4) if axis == 1 else x.shape[1], 1)
            else:
                y = self.pick(self.neuron, self.norm, lambda t: t)(x)
            return self.norm(y) if self.chance(0.3) else y

        parts, shape = [part(), part()], list(x.shape)
        shape[axis] = sum(p.shape[axis] for p in parts)
        return self.emit(shape, "Concat", *(p.name for p in parts), axis=axis)

    def split(self, x):
        axis, shape = self.pick(1, 1, -1), list(x.shape)
        if shape[axis] % 2:
            return x
        shape[axis] //= 2
        names = [self.fresh("part"), self.fresh("part")]
        self.op("Split", x.name, out=names, axis=axis, num_outputs=2)
        one, other = (Tensor(name, shape) for name in names[:: self.pick(1, -1)])
        if self.chance(0.5):
            return self.emit(x.shape, "Concat", one.name, other.name, axis=axis)
        self.exposed.append(self.pick(self.layer, self.norm, self.neuron)(other))
        return one


def random_model(seed, dynamic=False):
    """With `dynamic`, the batch and last sizes are not stated."""
    model = RandomGraph(seed).model()
    rng, feeds = np.random.default_rng(seed), {}
    for value in model.graph.input:
        dims = value.type.tensor_type.shape.dim
        feeds[value.name] = rng.standard_normal([dim.dim_value for dim in dims], np.float32)
        if dynamic and value.name == "x":
            dims[0].dim_param = "batch"
            if len(dims) > 2:
                dims[-1].dim_param = "width"
    onnx.checker.check_model(model)
    return model, feeds
