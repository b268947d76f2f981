"""`normfold verify`"""

from pathlib import Path
from typing import Any

import click

from normfold.cli.options.common import (
    PATH,
    device_option,
    named_option,
    shape_option,
    verdict_options,
)
from normfold.cli.options.samples import sample_options
from normfold.cli.show.parity import show_parity
from normfold.cli.show.terminal import emit_json, json_option, progress, say
from normfold.runtime.base.errors import NormfoldError


@click.command("verify")
@click.argument("reference", type=PATH)
@click.argument("candidate", type=PATH, required=False)
@sample_options
@click.option("--expected", type=PATH, help="Outputs recorded for --inputs, as the reference.")
@click.option("--partial", is_flag=True, help="Let --expected cover only some of the outputs.")
@verdict_options
@named_option(
    "--pair",
    metavar="REFERENCE=CANDIDATE",
    help="Two inputs or outputs that belong together.  [default: by name, else by value]",
)
@click.option("--classes", type=PATH, help="The true class names, one a line.")
@click.option("--trust", is_flag=True, help="Load a .pt2 reference, which can run any code.")
@click.option("--layers", is_flag=True, help="List the layers, with their float16 errors.")
@click.option("--report", type=PATH, help="Also write an HTML page. Implies --layers.")
@shape_option("The sizes of a generated input.")
@device_option
@json_option
def command(
    reference: Path,
    candidate: Path | None,
    layers: bool,
    report: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Check that CANDIDATE computes what REFERENCE does.

    With --expected, give one model only.
    """
    from normfold.converter.jobs.verify import verify
    from normfold.converter.pipeline.outputs import files_read
    from normfold.runtime.base.files import check_output

    if report is not None:
        if report.suffix.lower() not in (".html", ".htm"):
            raise NormfoldError(f"Cannot write {report}: the name must end in .html.")
        check_output(
            report,
            files_read(
                [reference, candidate, settings["classes"]],
                [settings["inputs"], settings["expected"]],
            ),
        )
        layers |= candidate is not None
    with progress("Comparing") as advance:
        parity = verify(reference, candidate, layers=layers, progress=advance, **settings)
    if not (parity.checked or settings["strict"]):
        raise NormfoldError(f"Not checked. {parity.notes[0]}")
    if report is not None:
        from normfold.cli.show.report_page import write_report

        names = (reference, candidate) if candidate else (settings["expected"], reference)
        write_report(report, parity, *names)
    if as_json:
        emit_json(parity)
    else:
        show_parity(parity)
        if report is not None:
            say(f"Wrote {report}")
    if not parity.passed:
        raise SystemExit(1)
