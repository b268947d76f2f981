"""`normfold evaluate`"""

from pathlib import Path
from typing import Any

import click

from normfold.cli.options.common import PATH, device_option
from normfold.cli.options.samples import sample_options
from normfold.cli.show.folders import folder_mapping
from normfold.cli.show.terminal import (
    count,
    emit_json,
    file_size,
    json_option,
    progress,
    say,
    table,
    warn,
)


@click.command("evaluate")
@click.argument("models", type=PATH, nargs=-1, required=True)
@sample_options
@click.option("--labels", metavar="KEY", help="The labels in --inputs; class folders need none.")
@click.option("--classes", type=PATH, help="A file of class names, one a line.")
@click.option("--target", metavar="NAME", help="The output to score, where several could be.")
@device_option
@json_option
def command(models: tuple[Path, ...], as_json: bool, **flags: Any) -> None:
    """Score classifiers side by side: size, top-1 and agreement with the first."""
    from normfold.converter.jobs.evaluate import evaluate

    if flags["inputs"] is None:
        raise click.MissingParameter(param_hint="'--inputs'", param_type="option")
    with progress("Evaluating") as advance:
        report = evaluate(*models, progress=advance, **flags)
    if as_json:
        emit_json(report)
    else:
        say(f"Evaluated on {count(report.samples, 'sample')}")
        rows = (
            (
                model.path,
                file_size(model.size),
                "-" if model.top1 is None else f"{model.top1:.2%}",
                f"{model.agreement:.2%}",
                model.output,
                model.engine,
            )
            for model in report.models
        )
        table(("model", "size", "top-1", "agreement", "output", "engine"), rows)
        if report.class_folders is not None:
            say(folder_mapping(report.class_folders))
        if report.models[0].top1 is None:
            say("Top-1 needs labels: --labels KEY, or a sub-folder for each class.")
        if any(model.emulated for model in report.models):
            say("Emulated results are not from an Apple device, whose rounding differs a little.")
    for warning in report.warnings:
        warn(warning)
