"""`normfold train`"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from normfold.cli.options.common import FRACTION, PATH
from normfold.cli.options.outputs import tuning_options
from normfold.cli.show.conversion import parity_exit, show_conversion
from normfold.cli.show.terminal import count, emit_json, progress, say, table, warn

if TYPE_CHECKING:
    from normfold.converter.jobs.new_head import HeadReport
    from normfold.converter.jobs.train import TrainReport
    from normfold.runtime.samples.folders import ClassFolders
    from normfold.runtime.training.trainer import Epoch, TrainingStep

_AMOUNT = click.FloatRange(0)
_SHOWN_FOLDERS = 20
_MATCHED_BY = {"name": "class name", "number": "number", "order": "sorted order"}


def _choice(flag: str, *choices: str, purpose: str | None = None) -> Callable[[Any], Any]:
    kind = click.Choice(choices)
    return click.option(flag, type=kind, default=choices[0], show_default=True, help=purpose)


@click.command("train")
@tuning_options
@click.option("--labels", metavar="KEY", help="The labels in --inputs; class folders need none.")
@_choice(
    "--params",
    *("norms", "all", "head", "head+norms", "head+all"),
    purpose="Train gamma and beta, or every weight, or a new last layer for new classes.",
)
@click.option("--epochs", type=click.IntRange(1), default=3, show_default=True)
@click.option(
    "--lr", type=_AMOUNT, help="The learning rate.  [default: 1e-3; Adam's is 1e-5 for head+all]"
)
@_choice("--optimizer", "adam", "sgd")
@click.option("--momentum", type=FRACTION, help="SGD's momentum or Adam's beta1.  [default: 0.9]")
@click.option("--clip", type=_AMOUNT, default=0.0, help="Clip each gradient to ± this.")
@click.option("--weight-decay", type=_AMOUNT, default=0.0, help="L2 decay, added after clipping.")
@_choice("--loss", "cross-entropy", "squared-error")
@click.option("--loss-weight", type=float, default=1.0, help="Multiplies the loss.")
@click.option("--target", metavar="NAME", help="The output, or any other tensor, to train.")
@click.option(
    "--statistics",
    type=click.Choice(["live", "frozen"]),
    help="Normalise by each batch, or as stored.  [default: live, but frozen after a new head]",
)
@click.option("--validation", type=FRACTION, default=0.0, help="The share of samples to hold out.")
@click.option(
    "--checkpoint",
    type=PATH,
    help="Where to keep the checkpoint.  [default: OUT.checkpoint, removed on success]",
)
@click.option(
    "--checkpoint-every",
    type=click.IntRange(1),
    metavar="STEPS",
    help="Besides after each epoch.  [default: each minute]",
)
@click.option("--resume", is_flag=True, help="Go on from the checkpoint.")
def command(
    source: Path,
    outputs: tuple[Path, ...],
    optimizer: str,
    momentum: float | None,
    clip: float,
    weight_decay: float,
    as_json: bool,
    **flags: Any,
) -> None:
    """Fine-tune a model on labelled samples, or teach it new classes.

    MODEL is an .onnx, .mlpackage or .mlmodel file.
    """
    from normfold.converter.jobs.train import train
    from normfold.runtime.layer.kernels.optimizers import SGD, Adam
    from normfold.runtime.training.recipe import usual_rate

    settings = {"weight_decay": weight_decay, "gradient_clipping": clip}
    if momentum is not None:
        settings["momentum" if optimizer == "sgd" else "beta1"] = momentum
    chosen = (
        SGD(**settings) if optimizer == "sgd" else Adam(usual_rate(flags["params"]), **settings)
    )
    with _reporting(flags["resume"]) as bars, parity_exit(as_json):
        report = train(source, *outputs, optimizer=chosen, **bars, **flags)
    if as_json:
        emit_json(report)
    else:
        if report.head is not None:
            _show_head(report, report.head)
        if report.epochs:
            _show_steps(report)
        show_conversion(report.conversion)
    for warning in report.conversion.warnings:
        warn(warning)


def _show_head(report: "TrainReport", head: "HeadReport") -> None:
    place = "on the model's end" if head.replaced is None else f"in place of '{head.replaced}'"
    say(
        f"Fitted a head for {len(head.classes):,} classes to {count(report.samples, 'sample')}, "
        f"with {count(head.features, 'feature')}, {place}"
    )
    if head.preprocessing is not None:
        say(f"  Chosen for the pictures, and saved with the model: {head.preprocessing}")
    if head.accuracy is None or head.interval is None:
        say("  Its accuracy is unknown: no class has a sample to spare.")
    else:
        low, high = head.interval
        say(f"  Cross-validated accuracy: {head.accuracy:.1%} (likely {low:.0%} to {high:.0%})")
    if head.validation_accuracy is not None:
        held_out = count(report.validation_samples, "validation sample")
        say(f"  On {held_out}: {head.validation_accuracy:.1%}")
    shown = head.classes
    if len(shown) > _SHOWN_FOLDERS:
        shown = sorted(shown, key=lambda c: c.right / c.tested if c.tested else 1)[:_SHOWN_FOLDERS]
    table(
        ("Class" if shown is head.classes else "Hardest classes", "Samples", "Right when held out"),
        ((c.name, f"{c.samples:,}", f"{c.right:,} of {c.tested:,}") for c in shown),
    )


def _show_steps(report: "TrainReport") -> None:
    resumed = "" if report.resumed_at is None else f", resumed after step {report.resumed_at:,}"
    say(
        f"Trained {count(report.parameters, 'parameter')} on {count(report.samples, 'sample')} "
        f"for {count(len(report.epochs), 'epoch')}{resumed}"
    )
    if report.class_folders is not None and report.head is None:
        say(f"  {_mapping(report.class_folders)}")
    say(f"  Last epoch: {_scores(report.epochs[-1])}")


@contextmanager
def _reporting(saved: bool) -> Iterator[dict[str, Any]]:
    """The callbacks for a bar during each pass over the samples, and a line after each epoch.

    `saved`: there is a checkpoint already.
    """
    bars: list[Callable[..., None]] = []

    def show(done: int, total: int, line: str = "Computing features") -> None:
        if not bars:
            bars.append(stack.enter_context(progress(line)))
        bars[0](done, total, line)

    def advance(now: "TrainingStep") -> None:
        nonlocal saved
        saved |= now.saved
        line = f"Epoch {now.epoch.number}: {_scores(now.epoch)}"
        if now.finished:
            stack.close()
            bars.clear()
            click.echo(line, err=True)
        else:
            show(now.step, now.steps, line)

    try:
        with ExitStack() as stack:
            yield {"progress": advance, "head_progress": show}
    except (KeyboardInterrupt, SystemExit):  # A failed check does not lose the training either.
        if saved:
            click.echo("Add --resume to go on from the last checkpoint.", err=True)
        raise


def _mapping(folders: "ClassFolders") -> str:
    pairs = sorted(folders.outputs.items(), key=lambda pair: pair[1])
    shown = ", ".join(f"{name} = {output}" for name, output in pairs[:_SHOWN_FOLDERS])
    if len(pairs) > _SHOWN_FOLDERS:
        shown += f", ... (--json has all {len(pairs):,})"
    return f"Folders to outputs, by {_MATCHED_BY[folders.matched_by]}: {shown}"


def _scores(epoch: "Epoch") -> str:
    def pair(loss: float, accuracy: float | None) -> str:
        return f"loss {loss:.4g}" + ("" if accuracy is None else f", accuracy {accuracy:.1%}")

    text = pair(epoch.loss, epoch.accuracy)
    if epoch.validation_loss is not None:
        text += f"; validation {pair(epoch.validation_loss, epoch.validation_accuracy)}"
    return text
