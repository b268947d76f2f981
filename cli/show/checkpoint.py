"""What `inspect` shows for a checkpoint."""

import shlex
from pathlib import Path

from normfold.cli.show.terminal import count, emit_json, say, table


def show_checkpoint(path: Path, as_json: bool) -> None:
    from normfold.converter.sources.checkpoints import inspect_checkpoint

    report = inspect_checkpoint(path)
    if as_json:
        emit_json(report)
        return
    norms = report.norms
    frameworks = " and ".join(sorted({norm.framework for norm in norms}))
    say(
        f"{path}: a checkpoint with {count(report.tensors, 'tensor')} and "
        + (f"{count(len(norms), 'norm')}, named as in {frameworks}" if norms else "no batch norms")
    )
    for note in report.notes:
        say(note)
    if not norms:
        return
    rows = (
        (
            norm.name,
            norm.channels,
            ", ".join(["gamma"] * norm.has_gamma + ["beta"] * norm.has_beta) or "neither",
            f"{norm.epsilon:g} ({'stored' if norm.epsilon_stored else 'default'})",
            "; ".join([*(f"UNUSABLE: {fault}" for fault in norm.faults), *norm.warnings]) or "ok",
        )
        for norm in norms
    )
    table(("norm", "channels", "has", "epsilon", "health"), rows)
    shape = f"1,{norms[0].channels},32,32" if norms[0].axis == 1 else f"1,32,32,{norms[0].channels}"
    say(
        f"To write one: normfold convert {shlex.quote(str(path))} "
        f"--layer {shlex.quote(norms[0].name)} --neuron relu "
        f"--shape {shape} -o norm.onnx"
    )
