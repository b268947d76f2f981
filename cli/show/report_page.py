"""`verify --report`: one HTML page that needs nothing else, and holds no script."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from pathlib import Path
from string import Template

from normfold.cli.show.compression import loss_lines
from normfold.cli.show.faults import describe_fault
from normfold.cli.show.parity import agreement, answers, divergence_lines, headline, number
from normfold.cli.show.report_charts import error_chart, range_chart
from normfold.cli.show.terminal import count, printable
from normfold.converter.parity.results import Parity
from normfold.converter.passes.compress.report import recorded_losses
from normfold.converter.pipeline.reports import recorded_changes
from normfold.runtime.base.files import staged
from normfold.runtime.formats.table import read_model


def write_report(path: Path, parity: Parity, reference: Path, candidate: Path) -> None:
    sections = [
        f"<p><code>{_text(candidate.name)}</code> against <code>{_text(reference.name)}</code>: "
        f"{_text(headline(parity))}.</p>",
        _table("questions", ("Question", "Answer", "Why"), answers(parity)),
        *(f'<p class="faint">{_text(note)}</p>' for note in parity.notes),
        *(f"<p>{_text(describe_fault(fault))}</p>" for fault in parity.device_faults),
        *_findings(parity),
        *_changes(candidate),
    ]
    page = Template(
        files("normfold.cli.show").joinpath("report.html").read_text("utf-8")
    ).substitute(
        title=_text(candidate.name),
        verdict="passed" if parity.passed else "failed",
        body="\n".join(sections),
    )
    with staged(path) as draft:
        draft.write_text(page, "utf-8")


def _text(value: object) -> str:
    """Every name from a model or the command line goes through here."""
    return escape(printable(str(value)))


def _table(name: str, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(f"<th>{header}</th>" for header in headers)
    body = ("".join(f"<td>{_text(cell)}</td>" for cell in row) for row in rows)
    lines = "".join(f"<tr>{cells}</tr>\n" for cells in body)
    return f'<div class="wide"><table id="{name}"><tr>{head}</tr>\n{lines}</table></div>'


def _findings(parity: Parity) -> Iterator[str]:
    if parity.first_divergence is not None:
        title, *details = map(_text, divergence_lines(parity.first_divergence))
        lines = "".join(f"<p>{line}</p>" for line in details)
        yield f'<div id="divergence"><p><strong>{title}</strong></p>{lines}</div>'
    yield "<h2>Outputs</h2>"
    yield _table(
        "outputs",
        ("Output", "Error", "Limit", "Largest difference", "Top-1 agreement", "Verdict"),
        (
            (
                output.name,
                *map(number, (output.error, output.tolerance, output.max_difference)),
                agreement(output),
                output.problem or ("passed" if output.passed else "failed"),
            )
            for output in parity.outputs
        ),
    )
    if not parity.layers:
        return
    yield f"<h2>Error along the network</h2>{error_chart(parity.layers)}"
    yield f"<h2>Largest value of each layer</h2>{range_chart(parity.layers)}"
    rows = (
        (
            layer.node,
            layer.op,
            *map(number, (layer.local_error, layer.limit, layer.error)),
            f"{layer.reference_peak:.3g}",
            f"{layer.candidate_peak:.3g}",
            "diverges" if layer.diverges else "",
        )
        for layer in parity.layers
    )
    headers = ("Node", "Op", "Made here", "Limit", "So far", "Reference peak", "Candidate peak", "")
    summary = f"<summary>{count(len(parity.layers), 'layer')} in figures</summary>"
    yield f"<details>{summary}{_table('layers', headers, rows)}</details>"


def _changes(candidate: Path) -> Iterator[str]:
    model = read_model(candidate)
    if (losses := recorded_losses(model)) is not None:
        lines = "".join(f"<p>{_text(line)}</p>" for line in loss_lines(*losses))
        yield f'<h2>Loss when it was compressed</h2><div id="losses">{lines}</div>'
    yield "<h2>Folded and repaired</h2>"
    if (changes := recorded_changes(model)) is None:
        left = sum(node.op_type == "BatchNormalization" for node in model.graph.all_nodes())
        yield f"<p>The candidate has no record of its conversion. Norms in it: {left}.</p>"
        return
    norms, repairs = changes
    folded = sum(norm.folded for norm in norms)
    yield f"<p>{folded} of {count(len(norms), 'norm')} folded; {count(len(repairs), 'repair')}.</p>"
    if repairs:
        cells = ((repair.node, repair.detail, repair.cost) for repair in repairs)
        yield _table("repairs", ("Node", "Repair for float16", "Cost"), cells)
    if norms:
        rows = (
            (norm.name, "folded" if norm.folded else "kept", norm.reason, norm.neuron or "")
            for norm in sorted(norms, key=lambda norm: norm.folded)
        )
        table = _table("norms", ("Norm", "Fate", "Reason", "Neuron"), rows)
        yield f"<details><summary>Each norm</summary>{table}</details>"
