"""The report as a folder: every format, each table and figure for a paper, and one self-contained page."""

import base64
import io
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment
from matplotlib.figure import Figure

from capsbench.files import make_writable_folder, write_atomically
from capsbench.report.build import Report
from capsbench.report.figures import draw_figures
from capsbench.report.formats import FORMATS
from capsbench.report.latex import latex_figure, latex_methods, latex_table
from capsbench.report.style import house_style


def write_report(report: Report, folder: Path, reproduce: str) -> Path:
    """`reproduce` is the command that trains a run again, less its id. Returns the page."""
    for own in (folder, folder / "tables", folder / "figures"):
        make_writable_folder(own)
    texts = {f"report.{suffix}": render(report) for suffix, render in FORMATS.values()}
    texts |= {f"tables/{table.name}.tex": latex_table(table) for table in report.tables}
    texts |= {"methods.tex": latex_methods(report.methods)} if report.methods else {}
    pictures = []
    with house_style():
        for name, caption, figure in draw_figures(report):
            write_atomically(folder / f"{name}.png", png := _saved(figure, "png"))
            write_atomically(folder / f"{name}.pdf", _saved(figure, "pdf", metadata={"CreationDate": None}))
            texts[f"figures/{name}.tex"] = latex_figure(name, caption)
            pictures.append((name, caption, base64.b64encode(png).decode()))
    for name, text in (texts | {"index.html": _page(report, pictures, reproduce)}).items():
        write_atomically(folder / name, text.encode())
    return folder / "index.html"


def _saved(figure: Figure, format: str, **options: Any) -> bytes:
    figure.savefig(content := io.BytesIO(), format=format, **options)
    return content.getvalue()


def _page(report: Report, pictures: list[tuple[str, str, str]], reproduce: str) -> str:
    linked = {entry.arm: None for table in report.tables for row in table.rows for entry in row if entry.arm}
    anchors: dict[tuple[str, ...], int] = {}
    links = {arm: anchors.setdefault((arm.command(arm.seeds), *map(str, arm.runs)), len(anchors)) for arm in linked}
    template = Environment(autoescape=True, trim_blocks=True).from_string(
        files("capsbench.report").joinpath("page.html.jinja").read_text(encoding="utf-8")
    )
    targets = {number: arm for arm, number in reversed(links.items())}
    return template.render(report=report, pictures=pictures, links=links, targets=targets, reproduce=reproduce)
