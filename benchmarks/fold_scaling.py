"""How conversion time grows with the graph, for several shapes of graph.

python benchmarks/fold_scaling.py

Times are the processor's, for `normfold.convert` to ONNX without the parity check, which is ONNX
Runtime's work.
"""

import sys
import tempfile
import time
from pathlib import Path

import onnx

import normfold

sys.path.insert(0, str(Path(__file__).parents[1] / "fixtures"))
from fold_cases import Net

SHAPE, SIZES = [1, 4, 4, 4], (1_000, 10_000)


def conv(net, x, taps=3):
    return net.conv(x, 4, 4, taps, taps, pads=[taps // 2] * 4)


def plain(net, x):
    return net.op("Relu", net.bn(conv(net, x), 4))


def branches(net, x):
    total = net.op("Add", net.bn(conv(net, x), 4), net.bn(conv(net, x, 1), 4))
    return net.op("Relu", net.op("Add", total, net.bn(x, 4)))


def pre_activation(net, x):
    """One long residual sum, with a norm that must stay at each step."""
    return net.op("Add", x, conv(net, net.op("Relu", net.bn(x, 4))))


def fan_out(net, x):
    """Every branch reads the input, and all merge into one."""
    return net.op("Add", x, net.bn(conv(net, "x"), 4))


def norms_in_a_row(net, x):
    stats = net.stats(4)
    return net.bn(x, stats | {"gamma": stats["var"] ** 0.5})


def seconds(block, nodes, folder):
    net = Net(block.__name__)
    x = net.input(SHAPE)
    while len(net.nodes) < nodes:
        x = block(net, x)
    net.output(x, SHAPE)
    onnx.save(net.model(), folder / "source.onnx")
    start = time.process_time()
    normfold.convert(folder / "source.onnx", folder / "folded.onnx", check=False)
    return time.process_time() - start


def main():
    print("| Graph | 1,000 nodes | 10,000 nodes | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        seconds(plain, 10, Path(folder))  # Imports.
        for block in (plain, branches, pre_activation, fan_out, norms_in_a_row):
            small, large = (seconds(block, nodes, Path(folder)) for nodes in SIZES)
            name = block.__name__.replace("_", " ")
            print(f"| {name} | {small:.2f} s | {large:.2f} s | {large / small:.1f} |", flush=True)


if __name__ == "__main__":
    main()
