"""`normfold devices`."""

import click

from normfold.cli.show.terminal import emit_json, json_option, table


@click.command("devices")
@json_option
def command(as_json: bool) -> None:
    """List what this machine can run, and why the rest cannot."""
    from normfold.converter.jobs.devices import list_devices

    devices = list_devices()
    if as_json:
        emit_json({"devices": devices})
        return
    rows = [(d.name, d.use, "yes" if d.available else "no", d.detail) for d in devices]
    table(("Device", "For", "Usable", "Detail"), rows)
