"""The report as a folder: its web pages, every format, and each table and figure for a paper."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from pathlib import Path

from matplotlib.figure import Figure

from capsbench.console import counted, progress_bar, say
from capsbench.files import make_writable_folder, write_atomically
from capsbench.records.schema import Record
from capsbench.report.build import Report
from capsbench.report.figures import draw_figures
from capsbench.report.formats import FORMATS, to_csv, to_markdown
from capsbench.report.latex import latex_figure, latex_methods, latex_table
from capsbench.report.leaderboard import citations, own_citation, placing
from capsbench.report.site import Picture, site_pages
from capsbench.report.style import each_saved, house_style, saved
from capsbench.verdicts.studies import JudgedStudy

TABLE = "table.tex"  # of an entry
INSPECTED = {
    "pose-sweep": "A pose, changed one dimension at a time",
    "reconstructions": "Inputs and their reconstructions",
    "couplings": "Couplings of the last pass",
}


def write_report(report: Report, folder: Path, reproduce: str, own_images: bool = False) -> Path:
    """`reproduce` is the command that trains a run again, less its id. Returns the first page."""
    say(f"Writing {counted(len(report.tables), 'table')}, and drawing the figures.")
    private = {
        run.run_id for study in report.studies for arm in study.arms for run in arm.done if run.settings.is_on_own_data
    }
    if not own_images and private & report.folders.keys():  # the site is made to be published
        say("It shows no image of your own data. --own-images adds them.")
        report = replace(report, folders={run: own for run, own in report.folders.items() if run not in private})
    files = {f"report.{suffix}": render(report) for suffix, render in FORMATS.values()}
    for table in report.tables:
        files[f"tables/{table.name}.tex"] = latex_table(table)
        files[f"tables/{table.name}.csv"] = to_csv(replace(report, tables=[table], problems=[]))
    _write(folder, files | ({"methods.tex": latex_methods(report.methods)} if report.methods else {}))

    pictures: list[Picture] = []
    figures: dict[str, Figure] = {}
    with house_style(), progress_bar() as bar:
        for study in [*report.studies, None]:
            for name, caption, figure in draw_figures(report, [study]):
                figures[name] = figure
                _write(folder, {f"figures/{name}.tex": latex_figure(name, caption)})
                pictures.append(Picture(name, caption, study))
            pictures += _copy_pictures(study, report, folder) if study else []
        for name, forms in zip(bar.track(figures, description="Drawing"), each_saved([*figures.values()]), strict=True):
            _write(folder, {f"{name}.{suffix}": content for suffix, content in forms.items()})
    _write(folder, dict(site_pages(report, pictures, reproduce)) | {".nojekyll": ""})
    return folder / "index.html"


def entry_table(report: Report) -> str:
    return "".join(latex_table(table, cite=True) for table in report.leaderboards)


def write_entry(report: Report, folder: Path) -> None:
    """What a paper needs of a report on one entry."""
    (study,), version = report.studies, report.studies[0].statement.version
    cited = citations(name for arm in study.arms for name in (arm.settings.method, arm.settings.dataset))
    files: dict[str, str | bytes] = {TABLE: entry_table(report)}
    files["references.bib"] = "\n\n".join([own_citation(version), *cited.values()]) + "\n"
    files["methods.tex"] = latex_methods(report.methods[:1], cite="capsbench")
    summary = replace(report.only(["leaderboard"]), answers=report.answers)
    files["README.md"] = f"{to_markdown(summary)}\n{placing(study)} `capsbench verify` checks this folder.\n"
    with house_style():
        for _, caption, figure in islice(draw_figures(report, [study]), 1):
            files |= {f"figure.{suffix}": content for suffix, content in saved(figure).items()}
            files["figure.tex"] = latex_figure("figure", caption)
    _write(folder, files)


def _copy_pictures(study: JudgedStudy, report: Report, folder: Path) -> Iterator[Picture]:
    """What `inspect` drew of its runs. Where the decoder varies, also what each run drew as it ended."""
    varies_decoder = len({arm.settings.has_decoder for arm in study.arms if arm.settings.has_router}) > 1

    def found(record: Record) -> dict[Path, str]:
        own = report.folders[record.run_id]
        inspected = {own.path / "inspect" / f"{name}.png": caption for name, caption in INSPECTED.items()}
        if varies_decoder and not any(map(Path.exists, inspected)):
            inspected = {own.picture: "Test images, above their reconstructions"}
        return {file: caption for file, caption in inspected.items() if file.exists()}

    for arm in study.arms:
        for record in [record for record in arm.done if record.run_id in report.folders and found(record)][:1]:
            for file, caption in found(record).items():
                name = f"pictures/{record.run_id}-{file.stem}"
                copies = [file, *file.parent.glob(f"{file.stem}.pdf")]
                _write(folder, {f"{name}{copy.suffix}": copy.read_bytes() for copy in copies})
                yield Picture(name, f"{caption}: {arm.label} on {arm.dataset}.", study, False, len(copies) > 1)


def _write(folder: Path, files: Mapping[str, str | bytes]) -> None:
    for name, content in files.items():
        make_writable_folder((path := folder / name).parent)
        write_atomically(path, content.encode() if isinstance(content, str) else content)
