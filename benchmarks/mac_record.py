"""Run normfold's own packages on each compute unit of this Mac, and keep what they give.

Usage: python benchmarks/mac_record.py OUT [--zoo FOLDER] [--only NAME ...]

Each case of fixtures/mac_cases.py gets a folder in OUT, with its package, `inputs-N.npz` and
`UNIT-N.npz`. OUT/results.json has every verdict, and exit 1 means that one failed. Anywhere:

    normfold verify OUT/CASE/model.mlpackage --inputs OUT/CASE/inputs-0.npz \\
        --expected OUT/CASE/ane-0.npz
"""

import argparse
import json
import multiprocessing
import platform
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import normfold
from normfold.runtime.engines.coreml import native
from normfold.runtime.engines.coreml.compute_plan import NEURAL_ENGINE
from normfold.runtime.engines.coreml.placement import saved_placement
from normfold.runtime.formats.table import read_model

sys.path.insert(0, str(Path(__file__).parent.parent / "fixtures"))
from mac_cases import cases

UNITS = {"cpu": None, "gpu": "GPU", "ane": NEURAL_ENGINE, "auto": None}
TIMEOUT = 600  # Seconds. Apple's compiler is known to hang on some graphs.


def record(source, candidate, device, prefix):
    """Keep a file's outputs for each set of inputs in its folder, and judge it by its source."""
    try:
        native.compute_units(device)
    except normfold.NormfoldError as error:
        return "skipped", str(error)
    try:
        if candidate != source and UNITS[device] and native.has_plans():
            plan = saved_placement(candidate, read_model(candidate), device)
            if plan.ops and UNITS[device] not in plan.counts:
                return "skipped", f"Core ML plans no op on the {UNITS[device]}"
        session, verdicts = normfold.load(candidate, device), []
        for inputs in sorted(prefix.parent.glob("inputs-*.npz")):
            np.savez(f"{prefix}{inputs.name.removeprefix('inputs')}", **session.run(inputs))
            verdicts.append(normfold.verify(source, candidate, inputs=inputs, device=device))
    except normfold.NormfoldError as error:
        return "failed", str(error)
    for parity in verdicts:
        if reasons := [parity.reasons[q] for q, a in parity.questions.items() if a == "failed"]:
            return "failed", "; ".join(reasons)
    if not all(parity.passed for parity in verdicts):
        return "failed", "it could not be checked"
    return "passed", f"error {max(parity.error for parity in verdicts):.1e}; {session.engine}"


def _answer(pipe, function, arguments):
    pipe.send(function(*arguments))


def isolated(function, *arguments):
    """Call it in a new process, so that a crash or a hang in Core ML costs one result."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_answer, args=(theirs, function, arguments))
    child.start()
    theirs.close()
    child.join(TIMEOUT)
    if child.exitcode is None:
        child.kill()
        return "failed", f"no answer within {TIMEOUT} s"
    return ("failed", f"it died with code {child.exitcode}") if child.exitcode else ours.recv()


def check(case, out, call=isolated):
    """One result for each way of running the case."""
    folder, source = out / case.name, case.source
    folder.mkdir(parents=True)
    if not isinstance(source, Path):
        onnx.save(case.source, source := folder / "source.onnx")
    for number, inputs in enumerate(case.samples):
        np.savez(folder / f"inputs-{number}.npz", **inputs)
    normfold.convert(source, package := folder / "model.mlpackage", check=False, **case.keywords)
    runs = {device: (package, device) for device in UNITS}
    if case.provider:
        runs |= {f"onnxruntime-{device}": (source, device) for device in ("gpu", "ane")}
    for name, (candidate, device) in runs.items():
        result, detail = call(record, source, candidate, device, folder / name)
        yield {"case": case.name, "run": name, "result": result, "detail": detail}


def main(arguments=None, call=isolated):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--zoo", type=Path, help="a folder that fixtures/make_zoo.py has filled")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run only these cases")
    options = parser.parse_args(arguments)
    if (obstacle := native.why_unavailable()) is not None:
        parser.error(f"nothing can be recorded here: {obstacle}")
    if options.out.exists():
        parser.error(f"{options.out} exists; name a new folder, so that no recording is lost")
    known = {case.name: case for case in cases(options.zoo)}
    if unknown := set(options.only or ()) - set(known):
        parser.error(f"there is no case {min(unknown)}; choose from {', '.join(known)}")

    results = []
    report = {"macos": platform.mac_ver()[0], "machine": platform.machine(), "results": results}
    for name in dict.fromkeys(options.only or known):
        for row in check(known[name], options.out, call):
            print("{case:30} {run:16} {result:8} {detail}".format(**row), flush=True)
            results.append(row)
            (options.out / "results.json").write_text(json.dumps(report, indent=1) + "\n")
    counts = Counter(row["result"] for row in results)
    print(", ".join(f"{number} {result}" for result, number in counts.items()))
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
