"""coremltools' own op tests, run from the installed wheel with the emulation as `MLModel.predict`.

Their expected values are what Apple's runtime gives on a Mac, so they are an oracle that shares
nothing with normfold. `judge` starts pytest on them in a process of its own, with this module as a
plugin. A case ends in one of these ways:

  passed    within Apple's tolerance
  close     outside it, but within `CLOSE` of the whole: a device sums in its own order
  wrong     other numbers or shapes, or a crash in normfold
  refused   normfold says that it cannot read or run the file
  not run   the test skips, predicts nothing, or fails for a reason of its own
"""

import gc
import json
import os
import random
import subprocess
import sys
import tempfile
import traceback
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

import normfold

SUITE = "coremltools.converters.mil.mil.ops.tests"
CLOSE = 5e-3

_events, _verdicts = {}, []


def judge(per_test, seed=0, modules=("",), keyword=""):
    """(case, verdict, reason) for up to `per_test` seeded cases of each test function."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "verdicts.json")
        words = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings"]
        words += ["-p", Path(__file__).stem]
        words += ["--per-test", str(per_test), "--seed", str(seed), "--verdicts", str(report)]
        words += ["-k", keyword, "--pyargs", *(f"{SUITE}.{m}".rstrip(".") for m in modules)]
        paths = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        settings = {"INCLUDE_MIL_FP32_UNIT_TESTS": "1", "PYTHONPATH": os.pathsep.join(paths)}
        done = subprocess.run(
            words, cwd=folder, env=os.environ | settings, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
        return json.loads(report.read_text())


def pytest_addoption(parser):
    parser.addoption("--per-test", type=int)
    parser.addoption("--seed", type=int)
    parser.addoption("--verdicts", type=Path)


def pytest_configure():
    import coremltools as ct
    from coremltools.converters.mil import testing_utils

    np.testing.assert_allclose = _allclose
    testing_utils._IS_MACOS = True
    testing_utils.coremltoolsutils._macos_version = ct.utils._macos_version = lambda: (26, 0)
    ct.models.MLModel.predict = _predict


def _predict(model, feeds, state=None):
    suffix = ".mlpackage" if model.get_spec().HasField("mlProgram") else ".mlmodel"
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := str(Path(folder, "m" + suffix)))
        try:
            session = normfold.load(path)
            given = {s.name: np.asarray(feeds[s.alias or s.name], s.dtype) for s in session.inputs}
            outputs = session.run(given)
        except normfold.NormfoldError as error:
            _events["refused"] = str(error).replace(path, "m" + suffix)
            raise
        except Exception as error:
            _events["wrong"] = repr(error)
            raise
    _events["passed"] = ""
    return {s.alias or s.name: outputs[s.name] for s in session.outputs}


def _allclose(actual, desired, *arguments, _strict=np.testing.assert_allclose, **limits):
    try:
        _strict(actual, desired, *arguments, **limits)
    except AssertionError:
        actual, desired = np.asarray(actual, float), np.asarray(desired, float)
        if actual.shape != desired.shape:
            raise
        gap = np.linalg.norm(actual - desired) / np.linalg.norm(desired)
        if not gap <= CLOSE:
            raise
        if "passed" in _events:
            _events["close"] = f"{gap:.1e} off"


def _name(item):
    return item.module.__name__.removeprefix(f"{SUITE}.") + "::" + item.nodeid.partition("::")[2]


def _sample(config, name, choices):
    rng = random.Random(f"{name}{config.option.seed}")
    return rng.sample(choices, min(config.option.per_test, len(choices)))


def _is_half(case):
    """Apple lets these be 0.5 off, so they would show little."""
    parts = case if isinstance(case, tuple | list) else [case]
    return any(getattr(part, "precision", None) == "fp16" for part in parts)


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    """Sampling before pytest builds every case saves most of the time of a short run."""
    marks = metafunc.definition.own_markers
    for index, mark in enumerate(marks):
        if mark.name == "parametrize" and len(mark.args) == 2:
            cases = [case for case in mark.args[1] if not _is_half(case)]
            chosen = _sample(metafunc.config, _name(metafunc.definition), cases)
            marks[index] = pytest.mark.parametrize(mark.args[0], chosen).mark


def pytest_collection_modifyitems(config, items):
    groups = defaultdict(list)
    for item in items:
        if not (hasattr(item, "callspec") and _is_half(list(item.callspec.params.values()))):
            groups[item.module.__name__, item.parent.name, item.originalname].append(item)
    items[:] = [item for name, group in groups.items() for item in _sample(config, name, group)]
    gc.freeze()  # Every conversion collects garbage, which would walk all that is loaded by now.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    _events.clear()
    np.random.seed(zlib.crc32(f"{_name(item)}{item.config.option.seed}".encode()))
    try:
        yield
    except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
        reason = " ".join(str(error).split())[:300]
        if _events.pop("passed", None) is not None and _is_mismatch(error):
            _events.setdefault("wrong", reason)
        _events["not run"] = reason
    order = ("refused", "wrong", "not run", "close", "passed")
    verdict = next((word for word in order if word in _events), "not run")
    _verdicts.append((_name(item), verdict, _events.get(verdict, "it predicts nothing")))


def _is_mismatch(error):
    """Tests also assert things of coremltools' converter, such as how many casts it leaves."""
    frames = traceback.extract_tb(error.__traceback__)
    return any(f.name.startswith(("compare_", "assert_", "_allclose")) for f in frames)


def pytest_sessionfinish(session):
    session.config.option.verdicts.write_text(json.dumps(_verdicts))
