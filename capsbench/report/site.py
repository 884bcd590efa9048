"""The report as web pages: the questions first, then a page for each study. They need no server and no network."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from capsbench.records.schema import Couplings, Record
from capsbench.report.answers import Answer, answers
from capsbench.report.build import Report
from capsbench.report.explorer import explorer_page
from capsbench.report.pages import render
from capsbench.report.table import Entry, Table, file_stem, slug
from capsbench.settings.definition import EXTENSIBLE
from capsbench.verdicts.arms import Arm
from capsbench.verdicts.studies import EXPLORATORY, JudgedStudy

FOLDS = {
    "Verdicts": ("verdicts", "ranking"),
    "More on accuracy": ("accuracy", "ablations"),
    "Attacks and corruptions": ("probes",),
    "What routing does": ("evidence",),
    "Cost": ("cost",),
}
FOLD_OF_FIGURE = {"probe": "Attacks and corruptions", "throughput": "Cost", "assignment": "What routing does"}
CLAIMS, LOOSE, EXPLORER = "The papers' claims", "Exploratory runs", "Routing explorer"
OTHER_PAGES = {CLAIMS: ("claims", "not-run"), "Benchmarks": ("bench",), "Tuning": ("tuning",)}


class Picture(NamedTuple):
    """A PNG file in the report's folder."""

    name: str
    caption: str
    study: JudgedStudy | None
    is_chart: bool = True  # otherwise a run's own picture
    has_pdf: bool = True


@dataclass
class Block:
    title: str
    tables: list[Table] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list)
    paragraphs: list[str] = field(default_factory=list)


class StudyPart(NamedTuple):
    study: JudgedStudy
    answers: list[Answer]
    leads: dict[str, list[str]]
    top: Block
    drawn: list[Picture]  # by its runs
    folds: list[Block]
    names: dict[str, str]


def site_pages(report: Report, pictures: Sequence[Picture], reproduce: str) -> Iterator[tuple[str, str]]:
    """Each page's file name and text. `reproduce` is the command that trains a run again, less its id."""
    parts = [part for study in report.studies if (part := _study_part(study, report, pictures))]
    declared = [part for part in parts if part.study.status != EXPLORATORY]
    loose = [part for part in parts if part.study.status == EXPLORATORY]
    files = {part.study.name: f"{file_stem(part.study)}.html" for part in declared}

    others = [Block(title, [t for t in report.tables if t.section in own]) for title, own in OTHER_PAGES.items()]
    others[-1].pictures = [picture for picture in pictures if picture.study is None]
    others, explored = [block for block in others if block.tables], _explored(report)
    titles = [
        *([EXPLORER] if explored else []),
        *(block.title for block in others),
        *([LOOSE] * bool(loose and declared)),
    ]
    suites = sorted(
        (part.study for part in declared if part.study.is_ranked), key=lambda own: own.statement.version or 0
    )
    links = {"The answer": "index.html"} | ({"Leaderboard": files[suites[-1].name]} if suites else {})
    links |= {title: f"{slug(title.replace(chr(39), ''))}.html" for title in titles}
    tables = {table.name: table for table in report.tables}

    def page(template: str, title: str, **content: Any) -> str:
        return render(template, title=title, links=links, runs=_RunsBehind(reproduce), **content)

    yield (
        "index.html",
        page(
            "index.html",
            "Does routing help?" if "leaders" in tables else "Results",
            report=report,
            tables=tables,
            files=files,
            parts=[] if declared else loose,
            names=_names([arm for study in report.studies for arm in study.arms if arm.done]),
        ),
    )
    for part in declared:
        yield files[part.study.name], page("studies.html", part.study.question, parts=[part])
    for block in others:
        yield links[block.title], page("tables.html", block.title, block=block)
    if LOOSE in links:
        yield links[LOOSE], page("studies.html", LOOSE, parts=loose)
    if explored:
        yield links[EXPLORER], explorer_page(explored, links)


def _study_part(study: JudgedStudy, report: Report, pictures: Sequence[Picture]) -> StudyPart | None:
    tables = [table for table in report.tables if table.study is study]
    charts = [picture for picture in pictures if picture.study is study and picture.is_chart]
    if not tables and study.status == EXPLORATORY:
        return None
    first = [t for t in tables if t.section == "leaderboard"] or [t for t in tables if t.section == "accuracy"][:1]
    top = Block("", first or tables[:1], charts[:1])
    folds = {title: Block(title) for title in FOLDS}
    for title, sections in FOLDS.items():
        folds[title].tables = [table for table in tables if table.section in sections and table not in top.tables]
    for chart in charts[1:]:
        folds[FOLD_OF_FIGURE.get(chart.name.partition("-")[0], "More on accuracy")].pictures.append(chart)
    blocks = [*folds.values(), Block("Methods", paragraphs=report.methods_by_study.get(study, []))]
    return StudyPart(
        study,
        [answer for answer in report.answers if answer.study == study.name],
        answers(study, report.benches),
        top,
        [picture for picture in pictures if picture.study is study and not picture.is_chart],
        [block for block in blocks if block.tables or block.pictures or block.paragraphs],
        _names(study.arms),
    )


def _names(arms: Sequence[Arm]) -> dict[str, str]:
    """What each router and data set is, as its own file says."""
    methods = {arm.name or arm.settings.method: arm.settings.method_extension for arm in arms}
    datasets = {arm.settings.dataset: arm.settings.extension("dataset") for arm in arms}
    return {name: text.replace("`", "") for name, own in (methods | datasets).items() if (text := own.summary)}


def _explored(report: Report) -> list[tuple[Record, Couplings]]:
    """For each arm, the first seed that has its couplings stored."""
    found: dict[str, tuple[Record, Couplings]] = {}
    for arm in (arm for study in report.studies for arm in study.arms):
        for record in (record for record in arm.done if arm.key not in found and record.run_id in report.folders):
            if couplings := report.folders[record.run_id].read_couplings(record):
                found[arm.key] = record, couplings
    return list({record.run_id: (record, couplings) for record, couplings in found.values()}.values())


class _RunsBehind:
    """What a page shows when a number is clicked: every arm that it is computed from."""

    def __init__(self, reproduce: str) -> None:
        self.reproduce = reproduce
        self.arms: dict[Arm, int] = {}
        self.entries: list[Mapping[str, Any]] = []

    def add(self, entry: Entry, table: Table, column: str) -> int:
        arms = [self.arms.setdefault(arm, len(self.arms)) for arm in (entry.arm, *entry.against) if arm]
        values = ", ".join(f"seed {seed}: {value:.4g}" for seed, value in entry.by_seed.items())
        self.entries.append({"arms": arms, "what": f"{table.heading}, {column}: {entry.text}", "seeds": values})
        return len(self.entries) - 1

    def content(self) -> dict[str, Any]:
        return {"arms": list(map(self._about, self.arms)), "entries": self.entries}

    def _about(self, arm: Arm) -> dict[str, str]:
        """Only its records hold a user's own code, so only `reproduce` can train such an arm on another machine."""
        has_code = any(arm.settings.extension(kind).source for kind in EXTENSIBLE)
        is_shipped = not (has_code or arm.settings.data_path) and arm.dataset == arm.settings.dataset
        runs = (
            f"{self.reproduce} {r.run_id}{' --trust-source' * has_code}  # seed {seed}: "
            + (f"{r.metrics.test_accuracy:.2%}" if r.metrics else r.status)
            for seed, r in sorted(arm.runs.items())
        )
        title = f"{arm.router} on {arm.dataset}, {arm.protocol}"
        return {"title": title, "matrix": arm.command(arm.seeds) if is_shipped else "", "reproduce": "\n".join(runs)}
