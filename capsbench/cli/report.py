"""`report`: tables, verdicts and figures."""

from pathlib import Path
from typing import Annotated

import typer

from capsbench.api.results import gather_results, make_report
from capsbench.api.view import View
from capsbench.cli import flags
from capsbench.console import say
from capsbench.errors import UserError, unknown
from capsbench.records.folders import DEFAULT_RESULTS_DIR
from capsbench.report.sections import SECTIONS

FORMAT_NAMES = ("terminal", "markdown", "csv", "latex", "json")


def report(
    context: typer.Context,
    results_dir: Annotated[list[Path] | None, typer.Option(help="A folder of runs; repeat it for several.")] = None,
    format: Annotated[str, typer.Option(metavar="|".join(FORMAT_NAMES))] = "terminal",
    out: Annotated[Path | None, typer.Option(help="Write every format, the figures and a web page here.")] = None,
    own_images: Annotated[bool, typer.Option("--own-images", help="With --out, show images of your own data.")] = False,
    select: Annotated[str | None, typer.Option(help="Pick this setting, such as lr, by validation accuracy.")] = None,
    baseline: Annotated[
        str | None, typer.Option(help="Compare with this router, in place of each study's own.")
    ] = None,
    study: Annotated[flags.Texts, typer.Option(help="Only these studies; or exploratory.")] = None,
    router: Annotated[flags.Texts, typer.Option(help="Only these routers, and their controls.")] = None,
    dataset: Annotated[flags.Texts, typer.Option(help="Only these data sets.")] = None,
    preset: Annotated[flags.Texts, typer.Option(help="Only these presets.")] = None,
    from_mlflow: Annotated[str | None, typer.Option(metavar="URI", help="Read the runs from this MLflow.")] = None,
    published: Annotated[
        bool, typer.Option("--published", help="Also read the runs that ship with capsbench.")
    ] = False,
    section: Annotated[flags.Texts, typer.Option(help=f"Of: {', '.join(SECTIONS)}; or all.")] = None,
    name: Annotated[flags.Texts, typer.Option(metavar="ROUTER=NAME", help="Show a router under this name.")] = None,
) -> None:
    """Turn the records into tables and verdicts.

    In a terminal it gives the answer on one screen, and the rest by --section. Other formats hold every section.
    """
    sections = flags.split_list(section, "--section")
    if format not in FORMAT_NAMES:
        raise unknown("format", format, FORMAT_NAMES)
    if others := [part for part in sections if part not in (*SECTIONS, "all")]:
        raise unknown("section", others[0], [*SECTIONS, "all"])
    lists = {"--study": study, "--router": router, "--dataset": dataset, "--preset": preset}
    names = dict(assignment.partition("=")[::2] for assignment in name or [])
    view = View(baseline, select, names, *(flags.split_list(texts, flag) for flag, texts in lists.items()))
    in_brief = published and format == "terminal" and not (study or sections or out)
    built = make_report(gather_results(results_dir, published, from_mlflow), view, in_brief)
    if sections and "all" not in sections:
        if not set(sections) & set(built.sections):
            raise UserError(f"These runs give nothing for {sections[0]}. They give {', '.join(built.sections)}.")
        built = built.only(sections)

    from capsbench.report.formats import FORMATS
    from capsbench.report.terminal import answer_lines, overview_lines, section_lines

    folder = results_dir[0] if results_dir else DEFAULT_RESULTS_DIR
    if out:
        from capsbench.report.folder import write_report

        # The site is made to be published, so it names no absolute path.
        reproduce = flags.command_for(DEFAULT_RESULTS_DIR if folder.is_absolute() else folder, "reproduce")
        say(f"Wrote {write_report(built, out, reproduce, own_images)}")
    if format in FORMATS:
        print(FORMATS[format][1](built), end="")
    elif not out:
        lines = section_lines if sections else overview_lines if in_brief else answer_lines
        print(*lines(built), sep="\n")
    if out:
        flags.name_next(folder, "ui")
    else:
        flags.name_next(
            DEFAULT_RESULTS_DIR, "report", *flags.typed_again(context, "format", "section"), "--out", "report"
        )
