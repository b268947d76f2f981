"""The `normfold` command. A subcommand's module loads only when it is used."""

import importlib
from typing import Any

import click

from normfold.cli.show.terminal import printable
from normfold.runtime.base.errors import NormfoldError
from normfold.runtime.formats.coreml.apple import skip_frameworks

COMMANDS = ("convert", "verify", "run", "inspect", "bench", "adapt", "train", "devices")


class Refusal(click.ClickException):
    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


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
            raise Refusal(str(error)) from error
        except KeyboardInterrupt:  # Click would exit with 1, which means that parity failed.
            click.echo("Interrupted.", err=True)
            ctx.exit(130)
        except MemoryError as error:
            raise Refusal("There is not enough memory for this model and its inputs.") from error
        except Exception as error:
            if ctx.params["debug"]:
                raise
            detail = " ".join(str(error).split())[:300]
            raise Refusal(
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
    main()
