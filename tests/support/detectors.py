"""Small detectors in each family's layouts, and an oracle that shares no code with normfold."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper
from PIL import Image

HEIGHT, WIDTH, CELL = 48, 80, 8
BOXES = (HEIGHT // CELL) * (WIDTH // CELL)
NAMES = ["cat", "dog", "owl"]


def picture(seed, size=(WIDTH, HEIGHT)):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 10, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


def pixels(image):
    return np.asarray(image, np.float32).transpose(2, 0, 1)[None]


class Heads:
    """A graph under construction. Each head is a convolution, with a row for each cell."""

    def __init__(self, size=(HEIGHT, WIDTH)):
        self.size, self.nodes, self.weights = size, [], []
        self.rng = np.random.default_rng(0)

    def op(self, kind, *inputs, **attributes):
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, x):
        array = np.array(x, np.int64 if isinstance(x, list) else np.float32)
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def head(self, width, gain=1.0, bias=0.0):
        weight = self.rng.standard_normal((width, 3, 1, 1)) * gain
        cells = self.op("AveragePool", "image", kernel_shape=[CELL] * 2, strides=[CELL] * 2)
        y = self.op("Conv", cells, weight, bias - weight.sum(axis=(1, 2, 3)) / 2)
        return self.op("Transpose", self.op("Reshape", y, [1, width, -1]), perm=[0, 2, 1])

    def boxes(self, corners=False, in_pixels=True, y_first=False, sizes=20.0):
        height, width = self.size
        y, x = np.mgrid[: height // CELL, : width // CELL].reshape(2, -1) * CELL + CELL / 2
        centre = self.op("Add", self.head(2, 3), np.stack([x, y], 1))
        size = self.op("Mul", self.op("Exp", self.head(2, 0.5)), sizes)
        if corners:
            half = self.op("Mul", size, 0.5)
            centre, size = self.op("Sub", centre, half), self.op("Add", centre, half)
        boxes = self.join(centre, size)
        boxes = boxes if in_pixels else self.op("Div", boxes, (width, height) * 2)
        return self.op("Gather", boxes, [1, 0, 3, 2], axis=2) if y_first else boxes

    def scores(self, width=3, bias=-2.0):
        return self.op("Sigmoid", self.head(width, 6, bias))

    def softmax(self, width=4, background=0):
        bias = 3.0 * (np.arange(width) == background % width)
        return self.op("Softmax", self.head(width, 4, bias + bias * (background < 0)), axis=2)

    def join(self, *parts):
        return self.op("Concat", *parts, axis=2)

    def turn(self, x):
        return self.op("Transpose", x, perm=[0, 2, 1])

    def save(self, path, shape=None, **outputs):
        nodes = self.nodes + [helper.make_node("Identity", [x], [n]) for n, x in outputs.items()]
        image = helper.make_tensor_value_info("image", 1, shape or [1, 3, *self.size])
        ends = [helper.make_tensor_value_info(name, 1, None) for name in outputs]
        graph = helper.make_graph(nodes, "detector", [image], ends, self.weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        onnx.save(onnx.shape_inference.infer_shapes(model), path)
        return path


def yolov8(path):
    g = Heads()
    return g.save(path, output0=g.turn(g.join(g.boxes(), g.scores())))


def yolov8_candidates(outputs):
    rows = outputs[0][0].T
    return rows[:, 4:], rows[:, :4] / ([WIDTH, HEIGHT] * 2)


def run_onnx(path, array):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    session = ort.InferenceSession(path, options)
    return session.run(None, {session.get_inputs()[0].name: array.astype(np.float32)})


def centred(corners):
    return np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])


def iou(a, b):
    across = min(a[0] + a[2] / 2, b[0] + b[2] / 2) - max(a[0] - a[2] / 2, b[0] - b[2] / 2)
    down = min(a[1] + a[3] / 2, b[1] + b[3] / 2) - max(a[1] - a[3] / 2, b[1] - b[3] / 2)
    shared = max(across, 0) * max(down, 0)
    return shared / (a[2] * a[3] + b[2] * b[3] - shared)


def plain_suppression(scores, boxes, overlap=0.45, least=0.25, per_class=True):
    kept = []
    for i in sorted(range(len(scores)), key=lambda i: -scores[i].max()):
        rivals = (k for k in kept if not per_class or scores[k].argmax() == scores[i].argmax())
        if scores[i].max() >= least and all(iou(boxes[i], boxes[k]) <= overlap for k in rivals):
            kept.append(i)
    return scores[kept], boxes[kept]


def assert_detects(found, expected, within=1e-4, names=("confidence", "coordinates")):
    assert len(expected[0]), "the oracle finds nothing, so the test would show nothing"
    for name, wanted in zip(names, expected, strict=True):
        assert found[name].shape == wanted.shape
        np.testing.assert_allclose(found[name], wanted, atol=within)
