"""Rewrites the figures and pictures of the docs, and the tables in results/, from the published records.

`make published` runs it. A page marks each figure with `<!-- figure: NAME -->` and `<!-- end -->`,
where NAME is a function here.
"""

import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from pathlib import Path
from statistics import median

from pandas import DataFrame

from capsbench.api.results import make_report
from capsbench.records.bench import Bench, LayerMeasurement, Measurement
from capsbench.records.results import Results, read_results
from capsbench.report.build import Report
from capsbench.report.table import Table, file_stem
from capsbench.verdicts.studies import EXPLORATORY, JudgedStudy

ROOT = Path(__file__).parents[1]
MARKED = re.compile(r"(<!-- figure: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
ROUTERS = ("none", "attention", "dynamic", "em")
MAIN_JOB = "c2bd5e12eeca"  # dynamic on cifar10, with no other setting
PICTURES = ("reconstructions", "pose-sweep")  # from `inspect`, of one run of the study `full`
FIGURES: dict[str, Callable[[], str]] = {}


def figure(make: Callable[[], str]) -> Callable[[], str]:
    FIGURES[make.__name__] = make
    return make


def pages() -> Iterator[tuple[Path, str]]:
    """Each page, with the text that it should have."""
    for page in [ROOT / "README.md", ROOT / "results/README.md", *sorted(ROOT.glob("docs/*.md"))]:
        yield page, MARKED.sub(lambda m: f"{m[1]}{FIGURES[m[2]]()}\n{m[3]}", page.read_text(encoding="utf-8"))


def csv_files() -> Iterator[tuple[Path, str]]:
    """Each test run and each verdict of the declared studies. Accuracies are in percent."""
    declared = [own for own in report().studies if own.status != EXPLORATORY]
    runs = [
        (own.name, arm.dataset, arm.label, seed, arm.runs[seed].settings.lr, 100 * accuracy, arm.runs[seed].run_id)
        for own in declared
        for arm in own.arms
        for seed, accuracy in arm.accuracies.items()
        if arm.runs[seed].metrics
    ]
    judged = [
        (own.name, c.arm.dataset, c.arm.label, c.control.label, *points, c.wording)
        for own in declared
        for c in own.comparisons
        if c.verdict
        for points in [[round(100 * value, 2) + 0 for value in (c.estimate.mean, *c.estimate.interval)]]
    ]
    for name, rows, columns in [
        ("runs", runs, ["seed", "lr", "test_accuracy", "run_id"]),
        ("verdicts", judged, ["against", "difference", "low", "high", "verdict"]),
    ]:
        frame = DataFrame(rows, columns=["study", "dataset", "router", *columns])
        yield ROOT / f"results/{name}.csv", frame.to_csv(index=False, float_format="%g", lineterminator="\n")


def copy_pictures() -> None:
    folders = (published().folders[run.run_id].path / "inspect" for arm in study("full").arms for run in arm.done)
    (folder,) = filter(Path.exists, folders)
    for kind in PICTURES:
        shutil.copy(folder / f"{kind}.png", ROOT / f"docs/images/full-{kind}.png")


@cache
def published() -> Results:
    return read_results(ROOT / "results/published")


@cache
def report() -> Report:
    return make_report(published())


def study(name: str) -> JudgedStudy:
    (found,) = (study for study in report().studies if study.name == name)
    return found


def markdown(columns: Iterable[object], rows: Iterable[Iterable[object]]) -> str:
    head, *body = (f"| {' | '.join(map(str, row))} |" for row in (columns, *rows))
    return "\n".join([head, "|" + "---|" * (head.count("|") - 1), *body])


def table_of(name: str, kind: str) -> Table:
    """A study's table of some kind; or, with no name, one of the whole report's."""
    wanted = f"{kind}-{file_stem(study(name))}" if name else kind
    return next(table for table in report().tables if table.name == wanted)


def report_rows(study: str, kind: str, routers: Collection[str] = ()) -> list[dict[str, str]]:
    """The rows of that table, or those of some routers."""
    table = table_of(study, kind)
    columns = [column.removesuffix(" or control") for column in table.columns]
    rows = [{column: entry.text for column, entry in zip(columns, row, strict=True)} for row in table.rows]
    return [row for row in rows if not routers or row["Router"] in routers]


def report_table(study: str, kind: str, routers: Collection[str] = ()) -> str:
    """Those rows as Markdown, with the columns that they fill."""
    rows = report_rows(study, kind, routers)
    shown = [column for column in rows[0] if any(row[column] for row in rows)]
    return markdown(shown, (map(row.get, shown) for row in rows))


def bench(flags: str) -> Bench:
    """The benchmark on a CPU whose command holds these flags."""
    (found,) = (b for b in published().benches if flags in b.command and b.environment.hardware.device == "cpu")
    return found


def method(benchmark: Bench) -> str:
    return f"\n\nOn {benchmark.environment.hardware.label}:\n\n```sh\n{benchmark.command}\n```"


def step(measurement: Measurement) -> float:
    return 1000 * measurement.timings["step"].median


def standard_steps() -> dict[tuple[str, str], Measurement]:
    return {(m.router, m.path): m for m in bench("--peer").measurements}


@figure
def every_study() -> str:
    begun = (own for own in report().studies if own.status != EXPLORATORY and any(arm.done for arm in own.arms))
    return "\n\n".join(
        f"## {own.name}\n\n{own.question} Protocol: {own.protocol}.\n\n{report_table(own.name, 'accuracy')}"
        for own in begun
    )


@figure
def full_accuracy() -> str:
    return report_table("full", "accuracy", routers=(*ROUTERS, "cnn-matched"))


@figure
def leaderboard() -> str:
    shown = [("leaderboard 2", "leaderboard-scenes"), ("leaderboard", "leaderboard-single-images")]
    parts = ([f"**{table_of(*own).heading}**", report_table(*own), *table_of(*own).notes] for own in shown)
    return "\n\n".join(text for part in parts for text in part)


@figure
def conclusions() -> str:
    columns = "Conclusion", "Authors' gap", "Ours", "Verdict", "In other studies"
    return markdown(columns, (map(row.get, columns) for row in report_rows("", "conclusions")))


@figure
def headline_speed() -> str:
    steps, hardware = standard_steps(), bench("--peer").environment.hardware.label
    ours = steps["dynamic", "tuned"]
    peer = min((m for m in steps.values() if m.path == "peer"), key=step)
    return (
        f"On {hardware}, a full-size `dynamic` step at {ours.size.image_size} px takes {step(ours):,.0f} ms: "
        f"{step(peer) / step(ours):.1f} times as fast as\n"
        f"{peer.router}'s CapsNet, the faster of the two public ones timed beside it."
    )


@figure
def main_job() -> str:
    (run,) = (r for r in published().index.records if r.run_id == MAIN_JOB)
    assert run.finished and run.metrics
    minutes = (run.finished - run.started).total_seconds() / 60
    return (
        f"On that machine, `capsbench run --router dynamic --dataset cifar10` takes {minutes:.0f} minutes\n"
        f"for its {run.settings.epochs} epochs, and scores {100 * run.metrics.test_accuracy:.1f}% (one seed)."
    )


@figure
def layer_grid() -> str:
    def ratios(layers: Iterable[LayerMeasurement]) -> str:
        found = [m.timings[1].median / m.timings[0].median for m in layers]
        return f"{median(found):.1f}× ({min(found):.1f} to {max(found):.0f})"

    layers = bench("--layers").layers
    widths = sorted({m.sizes[2] for m in layers})
    rows = (
        [name, *(ratios(m for m in layers if (m.is_shared, m.sizes[2]) == (is_shared, width)) for width in widths)]
        for name, is_shared in (("Shared", True), ("For each child", False))
    )
    return (
        f"This is how many times as fast `dynamic` is as `einsum`, forward and backward, at {len(layers)} shapes\n"
        "of 16 to 4,096 children and 2 to 1,000 parents. Each cell gives the median and the range.\n\n"
        f"{markdown(['W', *(f'K = {width}' for width in widths)], rows)}{method(bench('--layers'))}"
    )


@figure
def standard_step() -> str:
    steps, rows = standard_steps(), []
    for (router, path), m in steps.items():
        if path == "tuned":
            plain = steps[router, "plain"]
            memory = " → ".join(f"{(x.router_memory_bytes or 0) / 1e6:,.0f}" for x in (plain, m))
            times = f"{step(plain):,.0f}", f"{step(m):,.0f}", f"{step(plain) / step(m):.1f}×"
            rows.append([f"`{router}`", *times, memory, f"{m.first_step_seconds:.1f}"])
        elif path == "peer":
            against = f"{step(m) / step(steps['dynamic', 'tuned']):.1f}× our tuned `dynamic`"
            rows.append([router, f"{step(m):,.0f}", "", against, "", ""])
    columns = ["Router", "Plain step (ms)", "Tuned step (ms)", "Ratio", "Router memory (MB)", "First step (s)"]
    return markdown(columns, rows) + method(bench("--peer"))


if __name__ == "__main__":
    for path, text in [*pages(), *csv_files()]:
        path.write_text(text, encoding="utf-8")
    copy_pictures()
