"""Run coremltools' own op tests with normfold's emulation in place of Apple's runtime.

Those tests ship in the coremltools wheel, and Apple runs them on Macs, so their expected values
are the nearest thing to a device that Linux has. Needs PyTorch.

    python benchmarks/apple_op_tests.py [--cases N] [--show] [SUITE...] [-k EXPRESSION]
"""

import argparse
import collections
import contextlib
import io
import os
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest

from normfold.runtime.coreml import apple, features
from normfold.runtime.coreml.read import has_implied_batch, read_coreml
from normfold.runtime.errors import NormfoldError
from normfold.runtime.interface import input_specs
from normfold.runtime.ort import exact_runner

SUITES = {
    "ops": ["converters/mil/mil/ops/tests"],
    "layers": [
        "test/neural_network/test_numpy_nn_layers.py",
        "test/neural_network/test_nn_builder.py",
    ],
}
PREDICTIONS = 100  # Of one test: some loop over thousands of models.


class Enough(Exception):
    """Ends a test whose first predictions have all agreed."""


class Emulation:
    """A pytest plugin that samples the cases and sorts each by what our reader made of it."""

    def __init__(self, cases):
        self.cases = cases
        self.outcomes = collections.defaultdict(list)
        self.predicted, self.refusal = 0, None

    def predict(self, mlmodel, data, state=None):
        if self.predicted == PREDICTIONS:
            raise Enough
        self.predicted += 1
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "m.mlpackage" if mlmodel.is_package else "m.mlmodel")
            mlmodel.save(str(path))
            try:
                model = read_coreml(path)
            except NormfoldError as error:
                self.refusal = error if "not supported" in str(error) else None
                raise
            implied = has_implied_batch(mlmodel.get_spec())
            feeds = {spec.name: self.feed(data[spec.name], spec) for spec in input_specs(model)}
            outputs = exact_runner(model, rounding=True)(feeds)
        return {name: y[0] if implied and len(y) == 1 else y for name, y in outputs.items()}

    def feed(self, given, spec):
        x = np.asarray(given).astype(spec.dtype)
        if spec.image is not None:
            x = np.moveaxis(np.atleast_3d(x)[..., :3], -1, 0)[None]
            return x[:, ::-1] if spec.image.layout == "BGR" else x
        if spec.shape[0] == features.BATCH and x.ndim == 5 and len(x) > 1:
            self.refusal = NormfoldError("a sequence fed to a legacy network")
            raise self.refusal
        sizes = [size if isinstance(size, int) else -1 for size in spec.shape]
        if sizes.count(-1) < 2 and x.size:
            return x.reshape(sizes)
        return x.reshape((1, *x.shape)[-len(sizes) :])

    def pytest_collection_modifyitems(self, items):
        """A few cases of each test and format, in float32 where possible, which is stricter."""
        groups = collections.defaultdict(list)
        for item in items:
            if "gpu" in item.name.lower() or item.get_closest_marker("slow"):
                continue  # The same models again.
            backend = str(getattr(getattr(item, "callspec", None), "params", {}).get("backend"))
            groups[item.nodeid.split("[")[0], "neuralnetwork" in backend].append((item, backend))
        items.clear()
        for group in groups.values():
            cases = [item for item, backend in group if "fp16" not in backend]
            cases = cases or [item for item, _ in group]
            items += random.Random(0).sample(cases, min(self.cases, len(cases)))

    def pytest_runtest_setup(self):
        self.predicted, self.refusal = 0, None
        np.random.seed(0)
        random.seed(0)

    def pytest_runtest_logreport(self, report):
        if report.when != "call" or not self.predicted or hasattr(report, "wasxfail"):
            return
        reason = self.refusal or getattr(report.longrepr, "reprcrash", None)
        text = " ".join(str(getattr(reason, "message", reason)).split())
        agreed = report.passed or text.endswith(Enough.__name__)
        outcome = "agree" if agreed else "refused" if self.refusal else "differ"
        self.outcomes[outcome].append(f"{report.nodeid.split('/')[-1]}: {text[:330]}")


def pose_as_a_mac(ct):
    ct._deps._IS_MACOS = True
    ct.utils._is_macos = lambda: True
    ct.utils._macos_version = lambda: (26, 0)
    ct.models.MLModel.make_state = lambda self: None
    os.environ["INCLUDE_MIL_FP32_UNIT_TESTS"] = "1"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suites", nargs="*", default=list(SUITES), help=", ".join(SUITES))
    parser.add_argument("--cases", type=int, default=2, help="cases of each test and format")
    parser.add_argument("--show", action="store_true", help="list the refused cases too")
    parser.add_argument("-k", default="", help="pytest's filter")
    arguments = parser.parse_args()
    ct = apple.coremltools()
    pose_as_a_mac(ct)
    root, listed = Path(ct.__file__).parent, []
    print("| Suite | Cases that predict | Agree | Refused | Differ |\n|---|---:|---:|---:|---:|")
    for suite in arguments.suites:
        plugin = Emulation(arguments.cases)
        ct.models.MLModel.predict = lambda *args, plugin=plugin, **kw: plugin.predict(*args, **kw)
        options = ["-c", os.devnull, "-p", "no:cacheprovider", "--tb=line", "--assert=plain"]
        options += [f"--rootdir={root}", "--continue-on-collection-errors", "-k", arguments.k]
        with contextlib.redirect_stdout(io.StringIO()), apple.quiet():
            pytest.main([*options, *(str(root / part) for part in SUITES[suite])], [plugin])
        counts = [len(plugin.outcomes[outcome]) for outcome in ("agree", "refused", "differ")]
        print(f"| {suite} | {sum(counts)} | " + " | ".join(map(str, counts)) + " |")
        for outcome in ["differ", "refused"][: 1 + arguments.show]:
            listed += [f"- {outcome}: {case}" for case in plugin.outcomes[outcome]]
    print("", *listed, sep="\n")


if __name__ == "__main__":
    main()
