"""`normfold inspect`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from normfold.cli.options.common import PATH, shape_option
from normfold.cli.show.checkpoint import show_checkpoint
from normfold.cli.show.conversion import describe_safe_inputs
from normfold.cli.show.faults import show_faults
from normfold.cli.show.terminal import count, emit_json, json_option, say, table

if TYPE_CHECKING:
    from normfold.converter.jobs.inspect import Inspection
    from normfold.runtime.graph.interface import TensorSpec


@click.command("inspect")
@click.argument("model", type=PATH)
@shape_option("Fix an input's sizes.")
@click.option("--trust", is_flag=True, help="Load a .pt2 file, which can run any code.")
@json_option
def command(model: Path, shape: dict[str, tuple[int, ...]], trust: bool, as_json: bool) -> None:
    """Show a model's inputs, outputs and ops, and what folding would do.

    MODEL is an .onnx, .mlpackage, .mlmodel, .aimodel or .pt2 file, or a checkpoint.
    """
    from normfold.cli.show.placement import show_placement
    from normfold.converter.jobs.inspect import inspect
    from normfold.converter.sources.checkpoints import is_checkpoint
    from normfold.runtime.formats.table import FORMATS

    if is_checkpoint(model):
        show_checkpoint(model, as_json)
        return
    report = inspect(model, shape, trust)
    if as_json:
        emit_json(report)
        return
    opset = "" if report.opset is None else f", opset {report.opset}"
    kind = FORMATS[report.format].title if report.format in FORMATS else "torch.export"
    say(f"{model}: {kind}{opset}, {count(report.parameters, 'parameter')}")
    for title, specs in (("Inputs", report.inputs), ("Outputs", report.outputs)):
        say(f"{title}:")
        for spec in specs:
            say(f"  {spec}{_remarks(spec)}")
    if report.state:
        say("State, kept between predictions:")
        for spec in report.state:
            say(f"  {spec}{_remarks(spec)}")
    if report.app_features:
        say("To an app:")
        rows = (
            (f.role, f.name, f.kind + (", optional" if f.optional else ""))
            for f in report.app_features
        )
        table(("role", "name", "kind"), rows)
    for name, pin in report.pins.items():
        say(f"Pinned: {name} = {pin}")
    if report.safe_inputs:
        say(describe_safe_inputs(report.safe_inputs))
    for name, fits in report.preprocessing.items():
        usual = " or ".join(f"{fit.name} ({fit.flags})" for fit in fits) or "none of the usual"
        say(f"Preprocessing that fits the first norms of '{name}': {usual}")
    if (stage := report.detector) is not None:
        say(f"Detector: {stage}")
        if names := [given.name for given in (stage.iou_input, stage.confidence_input) if given]:
            say(f"  an app may set {' and '.join(names)}")
        if stage.padding:
            say(f"  an app sees {count(len(stage.padding), 'more class')}, which always score 0")
    if report.classes is not None:
        say(f"Classes: {len(report.classes):,}")
    if report.placement is None:
        say(f"Ops: {sum(report.ops.values()):,}; the graph itself cannot be read back")
        table(("op", "count"), report.ops.items())
        return
    _show_ops(report)
    _show_norms(report)
    show_placement(report.placement)
    show_faults(report.device_faults)


def _remarks(spec: "TensorSpec") -> str:
    from normfold.runtime.samples.pixels import describe_preprocessing

    image = "" if spec.image is None else f", image ({describe_preprocessing(spec.image)})"
    if (recipe := spec.recipe) is not None and recipe.resize is not None:
        image += f", from pictures resized to {recipe.resize} ({recipe.interpolation}) and cropped"
    return image + ("" if spec.alias is None else f", saved as {spec.alias}")


def _show_ops(report: "Inspection") -> None:
    before, after = report.ops, report.folded_ops
    say(f"Ops: {sum(before.values()):,} now, {sum(after.values()):,} once folded")
    rows = ((name, before.get(name, 0), after.get(name, 0)) for name in before | after)
    table(("op", "now", "folded"), rows)


def _show_norms(report: "Inspection") -> None:
    norms, merged = report.norms, report.merged_branches
    folded = sum(norm.folded for norm in norms)
    summary = f"{folded:,} of {len(norms):,} would fold" if norms else "none"
    say(f"Norms: {summary}" + (f"; {count(merged, 'branch')} would merge" if merged else ""))
    if norms:
        rows = (
            (
                norm.name
                + ("" if norm.spelling == "BatchNormalization" else f" ({norm.spelling})"),
                norm.neuron or "-",
                "folds" if norm.folded else "kept",
                norm.reason,
            )
            for norm in norms
        )
        table(("norm", "neuron", "fate", "why"), rows)
    if doubtful := [norm for norm in norms if norm.warnings]:
        say(f"Unhealthy statistics in {count(len(doubtful), 'norm')}:")
        for norm in doubtful:
            say(f"  {norm.name}: {'; '.join(norm.warnings)}")
