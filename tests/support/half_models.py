"""Models for the float16 tests, and the judging of what narrowing makes of them."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from fold_cases import Net

from normfold.converter.passes.canonical.canonicalise import canonicalise
from normfold.converter.passes.half.context import Narrowing, norm_clues
from normfold.converter.passes.half.narrow import narrow
from normfold.runtime.engines.ort import exact_runner


def plain_session(proto, optimise=False):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(proto.SerializeToString(), options)


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def parse(text):
    header = '<ir_version: 10, opset_import: ["": 20, "com.microsoft": 1]>'
    return onnx.parser.parse_model(header + text)


def narrowed(proto, samples=None):
    """The narrowed model, which must be valid and load in ONNX Runtime, and the report."""
    model = ir.from_proto(proto)
    canonicalise(model)
    report = narrow(model, Narrowing(samples, norm_clues(model)))
    onnx.checker.check_model(saved := ir.to_proto(model), full_check=True)
    plain_session(saved, optimise=True)
    return model, report


def half_error(proto, model, *feeds):
    """The worst error of the emulated float16 model against ONNX Runtime's run of the source."""
    session, emulation = plain_session(proto), exact_runner(model, rounding=True)
    names = [output.name for output in session.get_outputs()]
    errors = [
        relative_error(actual[name], expected)
        for given in feeds
        for actual in [emulation(given)]
        for name, expected in zip(names, session.run(names, given), strict=True)
    ]
    return np.max(errors)


def op_types(model, dtype):
    """The types of the ops, casts apart, whose results have the given type."""
    nodes = model.graph.all_nodes()
    return [n.op_type for n in nodes if n.op_type != "Cast" and n.outputs[0].dtype == dtype]


class WildNet(Net):
    """A random network that would be ordinary, had each channel not been given a wild size.

    `sizes` holds the size of each channel of the current tensor `y`. Unless `pinned`, only ops that
    a factor passes through see such tensors, so rescaling alone can make the network float16.
    """

    SIDE = 6

    def __init__(self, seed, pinned):
        super().__init__(f"wild{seed}")
        self.opset = 18
        self.y, self.sizes = self.input([1, 4, self.SIDE, self.SIDE]), np.ones(4)
        passing = [self.rectify, self.pool, self.resize, self.pad, self.cut, self.shift]
        branching = [self.residual, self.join, self.gate, self.shuffle]
        layers = [self.convolve, self.convolve, self.normalise, self.multiply, self.mix]
        steps = passing + branching + layers + [self.bend, self.expose] * pinned
        self.convolve()
        for index in self.rng.integers(len(steps), size=self.rng.integers(3, 10)):
            steps[index]()
        self.classify() if self.rng.random() < 0.5 else self.normalise(np.ones(len(self.sizes)))
        self.output(self.y, [1, 5] if self.sizes is None else self.shape())

    def shape(self):
        return [1, len(self.sizes), self.SIDE, self.SIDE]

    def ints(self, *numbers):
        return self.const(numbers, dtype=np.int64)

    def wild(self, count):
        """One size for all the channels, or one each."""
        return 10 ** self.rng.uniform(-8, 7, self.rng.choice([1, count])) * np.ones(count)

    def layer(self, x, sizes, wanted):
        groups = 2 if len(sizes) % 2 == len(wanted) % 2 == 0 and self.rng.random() < 0.4 else 1
        ratio = wanted.reshape(groups, -1, 1) / sizes.reshape(groups, 1, -1)
        weight = self.rng.normal(0, 1 / np.sqrt(9 * ratio.shape[2]), (*ratio.shape, 3, 3))
        weight, kind = weight * ratio[..., None, None], "Conv"
        if self.rng.random() < 0.3:
            weight, kind = weight.swapaxes(1, 2), "ConvTranspose"
        operands = [self.const(weight.reshape(-1, *weight.shape[2:]))]
        if self.rng.random() < 0.7:
            operands.append(self.const(self.rng.normal(0.3, 0.3, len(wanted)) * wanted))
        return self.op(kind, x, *operands, group=groups, pads=[1] * 4)

    def convolve(self, wanted=None):
        wanted = self.wild(self.rng.choice([4, 6, 8])) if wanted is None else wanted
        self.y, self.sizes = self.layer(self.y, self.sizes, wanted), wanted

    def normalise(self, wanted=None):
        wanted = self.wild(len(self.sizes)) if wanted is None else wanted
        stats = self.stats(len(wanted))
        for key, size in zip(stats, (wanted, wanted, self.sizes, self.sizes**2), strict=True):
            stats[key] *= size
        self.y, self.sizes = self.bn(self.y, stats, epsilon=1e-25), wanted

    def multiply(self):
        wanted = self.wild(len(self.sizes))
        kind, power = ("Mul", 1) if self.rng.random() < 0.5 else ("Div", -1)
        self.y = self.op(kind, self.y, self.const((wanted / self.sizes)[:, None, None] ** power))
        self.sizes = wanted

    def mix(self):
        """A linear layer with the channels last."""
        wanted = self.wild(6)
        weight = self.rng.normal(0, 0.4, (len(self.sizes), 6)) * wanted / self.sizes[:, None]
        y = self.op("MatMul", self.op("Transpose", self.y, perm=[0, 2, 3, 1]), self.const(weight))
        y = self.op("Add", y, self.const(0.3 * wanted))
        self.y, self.sizes = self.op("Transpose", y, perm=[0, 3, 1, 2]), wanted

    def classify(self):
        y, sizes = self.op("Flatten", self.y), np.repeat(self.sizes, self.SIDE**2)
        if self.rng.random() < 0.5:
            y, sizes = self.op("ReduceMax", self.y, self.ints(2, 3), keepdims=0), self.sizes
        weight = self.rng.normal(0, 1 / np.sqrt(len(sizes)), (5, len(sizes))) / sizes
        self.y = self.op("Gemm", y, self.const(weight), self.const(np.ones(5)), transB=1)
        self.sizes = None

    def rectify(self):
        kind = self.rng.choice(["Relu", "LeakyRelu", "PRelu", "Abs"])
        slopes = [self.const(self.rng.uniform(0, 0.5, (len(self.sizes), 1, 1)))] * (kind == "PRelu")
        self.y = self.op(kind, self.y, *slopes)

    def pool(self):
        kind = self.rng.choice(["MaxPool", "AveragePool"])
        self.y = self.op(kind, self.y, kernel_shape=[2, 2], pads=[0, 0, 1, 1])

    def resize(self):
        y = self.op("Resize", self.y, "", self.const([1, 1, 2, 2]), mode="linear")
        self.y = self.op("Resize", y, "", "", self.ints(*self.shape()))

    def pad(self):
        y = self.op("Pad", self.y, self.ints(0, 0, 1, 1, 0, 0, 0, 0))
        self.y = self.op("Slice", y, self.ints(0, 0), self.ints(-1, -1), self.ints(2, 3))

    def cut(self):
        if len(self.sizes) > 4:
            self.y = self.op("Slice", self.y, self.ints(1), self.ints(-1), self.ints(1))
            self.sizes = self.sizes[1:-1]

    def shift(self):
        kind = self.rng.choice(["Add", "Sub", "Max"])
        self.y = self.op(kind, self.y, self.const(-0.3 * self.sizes[:, None, None]))

    def residual(self):
        y, sizes = self.y, self.sizes
        self.convolve()
        self.rectify()
        self.convolve(sizes)
        self.y = self.op("Add", y, self.y)

    def join(self):
        y, sizes = self.y, self.sizes
        self.convolve()
        self.y = self.op("Concat", self.y, y, axis=1)
        self.sizes = np.concatenate([self.sizes, sizes])

    def gate(self):
        pooled = self.op("GlobalAveragePool", self.y)
        gate = self.op("Sigmoid", self.layer(pooled, self.sizes, np.ones(len(self.sizes))))
        self.y = self.op("Mul", *self.rng.permutation([self.y, gate]))

    def shuffle(self):
        self.convolve(self.wild(1) * np.ones(6))
        y = self.op("Reshape", self.y, self.ints(1, 2, 3, self.SIDE, self.SIDE))
        y = self.op("Transpose", y, perm=[0, 2, 1, 3, 4])
        self.y = self.op("Reshape", y, self.ints(*self.shape()))

    def bend(self):
        """x sigmoid(x) is x/2 for small x and a ReLU for large, but no factor passes it."""
        self.y = self.op("Mul", self.y, self.op("Sigmoid", self.y))

    def expose(self):
        if self.y not in (output.name for output in self.outputs):
            self.output(self.y, self.shape())
            self.rectify()
