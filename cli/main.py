"""The `normfold` command. A subcommand's module loads only when it is used."""

import atexit
import gc
import importlib
import io
import signal
import sys
from typing import Any

import click

from normfold.cli.show.terminal import printable
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.formats.coreml.apple import skip_frameworks

COMMANDS = ("convert", "verify", "run", "inspect", "evaluate", "bench", "adapt", "train", "devices")


class BadInput(click.ClickException):
    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class Terminated(KeyboardInterrupt):
    """A signal to stop, which unwinds as Ctrl-C does so that drafts are removed."""

    def __init__(self, number: int) -> None:
        self.number = number


def _terminate(number: int, frame: object) -> None:
    raise Terminated(number)


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(
            f"normfold.cli.commands.{cmd_name}"
        ).command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError):
            raise
        except NormfoldError as error:
            raise BadInput(str(error)) from error
        except KeyboardInterrupt as stop:  # Click would exit with 1, which means a failed check.
            click.echo("Interrupted.", err=True)
            ctx.exit(128 + (stop.number if isinstance(stop, Terminated) else signal.SIGINT))
        except MemoryError as error:
            raise BadInput("There is not enough memory for this model and its inputs.") from error
        except Exception as error:
            if ctx.params["debug"]:
                raise
            detail = " ".join(str(error).split())[:300]
            raise BadInput(
                f"normfold did not expect this {type(error).__name__}: {detail}. "
                "`normfold --debug ...` shows where it arose."
            ) from error


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="normfold")
@click.option("--debug", is_flag=True, help="Show the traceback of an unexpected error.")
def main(debug: bool) -> None:
    """Fold batch norm into ONNX and Core ML models, run them, and prove parity.

    Exit status: 0 done, 1 parity failed, 2 bad input or usage.
    """


def start() -> None:
    """The console script: a process of our own, where coremltools need not import PyTorch."""
    skip_frameworks()
    gc.set_threshold(50_000)  # Imports and graphs are many objects, and few of them garbage.
    atexit.register(gc.freeze)  # Spares the interpreter a last walk over them.
    for name in ("SIGTERM", "SIGHUP"):  # Windows lacks the second, and nohup has it ignored.
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), _terminate)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A console's code page may lack a class's name.
        sys.stdout.reconfigure(errors="backslashreplace")
    main()
