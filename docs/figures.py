"""Rewrites the figures and pictures of the docs, and the tables in results/, from the published records.

`make published` runs it. A page marks each figure with `<!-- figure: NAME -->` and `<!-- end -->`,
where NAME is a function here.
"""

import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from pandas import DataFrame

from capsbench.api.results import make_report
from capsbench.records.bench import Bench, Measurement
from capsbench.records.results import Results, read_results
from capsbench.report.answers import answers
from capsbench.report.build import Report
from capsbench.report.figures import draw_figures
from capsbench.report.leaderboard import relative_times
from capsbench.report.speed import by_coverage, step_time_ratio
from capsbench.report.style import house_style
from capsbench.report.table import BLANK, Table, in_points, signed, slug
from capsbench.report.verdicts import seeds_to_decide
from capsbench.settings.definition import TUNING_SEED
from capsbench.verdicts.comparisons import Comparison
from capsbench.verdicts.probes import compare_under, probe_groups
from capsbench.verdicts.studies import EXPLORATORY, JudgedStudy

ROOT = Path(__file__).parents[1]
IMAGES, DPI = ROOT / "docs/images", 130
MARKED = re.compile(r"(<!-- figure: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
ROUTERS = ("none", "attention", "dynamic", "em")
MAIN_JOB = "c2bd5e12eeca"  # dynamic on cifar10, with no other setting
VERDICT = ("Seeds", "Difference", "95% interval", "Verdict")
COUPLINGS = ("Entropy by pass", "Accuracy (%)", "Forced uniform (%)")
AFFINE = ("Router", "Familiar, at the end", "Affine, at the end")
PROBES = ("strongest-attack", "pgd", "vote-attack", "noise", "blur", "occlusion", "contrast")
CHARTS = {  # by study, the kinds of chart that the docs show
    "ladder": ["ladder-objects", "ladder-clutter", "ladder-noise"],
    "passes": ["iterations", "assignment"],
    "small": ["differences", *(f"probe-{probe}-1000" for probe in PROBES)],
    "depth": ["capsule-layers"],
    "leaderboard": ["cost"],
}
INSPECTED = {"full": ["reconstructions", "pose-sweep", "couplings"], "small-multimnist": ["reconstructions"]}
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
        for seed, accuracy in sorted(arm.accuracies.items())
    ]
    judged = [
        (own.name, c.arm.dataset, c.arm.label, c.control.label, *points, c.wording)
        for own in declared
        for c in own.comparisons
        if c.verdict
        for points in [[round(100 * value, 2) + 0 for value in (c.verdict.difference, *c.verdict.interval)]]
    ]
    for name, rows, columns in [
        ("runs", runs, ["seed", "lr", "test_accuracy", "run_id"]),
        ("verdicts", judged, ["against", "difference", "low", "high", "verdict"]),
    ]:
        frame = DataFrame(rows, columns=["study", "dataset", "router", *columns])
        yield ROOT / f"results/{name}.csv", frame.to_csv(index=False, float_format="%g", lineterminator="\n")


def draw_images() -> None:
    """Each is named for its study and its kind."""
    with house_style():
        for name, kinds in CHARTS.items():
            own = study(name)
            alone = replace(report(), studies=[own])  # beside others, it would leave out what they show
            drawn = {chart.name: chart.figure for chart in draw_figures(alone, [own])}
            for kind in kinds:
                drawn[f"{kind}-{slug(own.protocol)}"].savefig(IMAGES / f"{name}-{kind}.png", dpi=DPI)
    for name, kinds in INSPECTED.items():
        folders = (published().folders[run.run_id].path / "inspect" for arm in study(name).arms for run in arm.done)
        (folder,) = filter(Path.exists, folders)
        for kind in kinds:
            shutil.copy(folder / f"{kind}.png", IMAGES / f"{name}-{kind}.png")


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
    """A study's table of some kind; or, with no name, one of the whole report's. Its name may go on to say whose."""
    own = study(name) if name else None
    protocols = ["", f"-{slug(own.protocol)}"] if own else [""]
    names = {f"{kind}{protocol}{whose}" for protocol in protocols for whose in ("", f"-{slug(name)}")}
    (found,) = (table for table in report().tables if table.study is own and table.name in names)
    return found


def report_rows(study: str, kind: str, routers: Collection[str] = ()) -> list[dict[str, str]]:
    """The rows of that table, or those of some routers."""
    table = table_of(study, kind)
    columns = [column.removesuffix(" or control") for column in table.columns]
    rows = [{column: entry.text for column, entry in zip(columns, row, strict=True)} for row in table.rows]
    return [row for row in rows if not routers or row["Router"] in routers]


def report_table(study: str, kind: str, *columns: str, routers: Collection[str] = ()) -> str:
    """Those rows as Markdown, with some columns, or all that they fill."""
    rows = report_rows(study, kind, routers)
    shown = columns or [column for column in rows[0] if any(row[column] for row in rows)]
    return markdown(shown, (map(row.get, shown) for row in rows))


def verdicts_of(name: str, is_shown: Callable[[Comparison], bool] = bool) -> str:
    def row(comparison: Comparison) -> list[str]:
        arm, control, differences, verdict, *_ = comparison
        assert verdict
        size = f"{signed(100 * verdict.difference)} {in_points(verdict.interval)}, n={len(differences)}"
        time = step_time_ratio(arm, control, benches)
        seeds = seeds_to_decide(comparison)
        wording = f"{comparison.wording}; {seeds} seeds would decide" if seeds else comparison.wording
        return [arm.dataset, f"`{arm.label}`", f"`{control.label}`", size, wording, f"{time:.2f}×" if time else ""]

    benches = by_coverage(study(name).arms, report().benches)
    rows = map(row, filter(is_shown, study(name).comparisons))
    return markdown(["Data set", "Router", "Against", "Difference", "Verdict", "Step time"], rows)


def bench(flags: str) -> Bench:
    """The benchmark on a CPU whose command holds these flags."""
    (found,) = (b for b in published().benches if flags in b.command and b.environment.hardware.device == "cpu")
    return found


def method(benchmark: Bench) -> str:
    return f"\n\nOn {benchmark.environment.hardware.label}:\n\n```bash\n{benchmark.command}\n```"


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
def full_verdicts() -> str:
    return verdicts_of("full")


@figure
def full_affine() -> str:
    return report_table("full", "affine", *AFFINE)


@figure
def full_decoder() -> str:
    return report_table("full-reconstruction", "decoder")


@figure
def full_couplings() -> str:
    return report_table("full", "routing", "Data set", "Router", *COUPLINGS, routers=ROUTERS[1:])


@figure
def full_attack() -> str:
    return report_table("full", "probe-strongest-attack-1000")


@figure
def ladder() -> str:
    rows = [row for row in report_rows("ladder", "assignment") if row["Accuracy (%)"] != BLANK]
    means = {(row["Data set"], row["Router"]): row["Accuracy (%)"].split()[0] for row in rows}
    rungs, routers = (list(dict.fromkeys(column)) for column in zip(*means, strict=True))
    return markdown(["Rung", *routers], ([rung, *(means[rung, router] for router in routers)] for rung in rungs))


@figure
def assignment() -> str:
    timed, assigned = relative_times(study("leaderboard"), report().benches), "Assigned (%), by pass"
    times = {arm.label: f"{time:.1f}×" for arm, time in timed.items() if arm.dataset == "parts"}
    rows = (
        (row["Router"], row["Accuracy (%)"], row[assigned], times.get(row["Router"], ""))
        for row in report_rows("ladder", "assignment")
        if row["Data set"] == "parts"
    )
    return markdown(["Router", "Accuracy (%)", assigned, "Step time"], rows)


@figure
def more_passes() -> str:
    return report_table("passes", "iterations", "Router", "1", "2", "3", "5")


@figure
def multimnist() -> str:
    return verdicts_of("small-multimnist")


@figure
def multimnist_couplings() -> str:
    return report_table("small-multimnist", "routing", "Router", *COUPLINGS)


@figure
def accuracy() -> str:
    return report_table("small", "accuracy", routers=ROUTERS)


@figure
def leaderboard() -> str:
    tables = {kind: table_of("leaderboard", kind) for kind in ("leaderboard-single-images", "leaderboard-scenes")}
    boards = (f"**{table.heading}**\n\n{report_table('leaderboard', kind)}" for kind, table in tables.items())
    return "\n\n".join([*boards, *dict.fromkeys(note for table in tables.values() for note in table.notes)])


@figure
def verdicts() -> str:
    return verdicts_of("small")


@figure
def controls() -> str:
    return verdicts_of("small-controls")


@figure
def ranking() -> str:
    return "\n".join(f"- {lead}" for lead in answers(study("small"), []))


@figure
def conclusions() -> str:
    return report_table("", "conclusions", "Conclusion", "Study", "Authors' gap", "Ours", "Verdict")


@figure
def affine() -> str:
    return report_table("small-shared-weights", "affine", *AFFINE)


@figure
def shared_weights() -> str:
    shared = [f"{router} (shared_weights=true)" for router in ROUTERS]
    return report_table("small-shared-weights", "verdicts", "Router", "Against", *VERDICT, routers=shared)


@figure
def decoder() -> str:
    return report_table("small-reconstruction", "verdicts", "Router", *VERDICT)


@figure
def tuning() -> str:
    tried = study("small").arms[0].done[0].settings.model_copy(update={"seed": TUNING_SEED}).run_id
    (protocol,) = (name for name, arms in report().tuning.items() if tried in {arm.settings.run_id for arm in arms})
    return report_table("", f"tuning-{slug(protocol)}", routers=ROUTERS)


@figure
def couplings() -> str:
    return report_table("small", "routing", "Data set", "Router", *COUPLINGS)


@figure
def starting_weights() -> str:
    return report_table("small-starting-weights", "routing", "Router", *COUPLINGS)


@figure
def why_dynamic() -> str:
    return report_table("why-dynamic", "verdicts", "Router", "Against", *VERDICT)


@figure
def depth_accuracy() -> str:
    return report_table("depth", "ablation-capsule-layers", "Router", "1", "2", "4")


@figure
def depth_verdicts() -> str:
    return verdicts_of("depth", lambda comparison: comparison.arm.settings.capsule_layers > 1)


@figure
def depth_layers() -> str:
    by_layer = "Entropy", "Saturated (%)", "Forced uniform (%)"

    def row(depth: int, router: str) -> list[object]:
        label = [f"{router} (capsule_layers={depth})"]
        (network,) = report_rows("depth", "routing", label)
        layers = report_rows("depth", "layers", label)
        listed = (", ".join(layer[column] for layer in layers) for column in by_layer)
        return [depth, router, network["Accuracy (%)"], *listed]

    rows = (row(depth, router) for depth in (2, 4) for router in ROUTERS)
    return markdown(["Layers", "Router", "Accuracy (%)", *by_layer], rows)


@figure
def strongest_attack() -> str:
    return report_table("small", "probe-strongest-attack-1000")


@figure
def robustness() -> str:
    groups = [probes for probes in probe_groups(study("small").arms) if not probes.is_one_attack]
    found = [c for probes in groups for c in compare_under(probes, study("small")) if c.verdict]
    rows = [
        (c.probe, c.strength, f"`{c.arm.label}`", signed(100 * c.verdict.difference, 1), c.wording)
        for c in found
        if c.verdict and c.verdict.is_real
    ]
    table = markdown(["Probe", "Strength", "Router", "Points over `none`", "Verdict"], rows)
    return f"Of {len(found)} comparisons with `none`, these find a difference:\n\n{table}"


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


@figure
def standard_sizes() -> str:
    measured = bench("em,cnn-matched")
    speeds = {
        (m.router, m.size.dataset): f"{m.size.batch / m.timings['step'].median:,.0f}" for m in measured.measurements
    }
    routers, datasets = (list(dict.fromkeys(column)) for column in zip(*speeds, strict=True))
    rows = [(f"`{router}`", *(speeds[router, dataset] for dataset in datasets)) for router in routers]
    return markdown(["Router", *datasets], rows) + method(measured)


@figure
def quick_step() -> str:
    none, *_ = measured = bench("--pass-size").measurements
    rows = [(f"`{m.router}`", f"{step(m):.0f}", f"{step(m) / step(none):.2f}×") for m in measured]
    return markdown(["Router", "Step (ms)", "Over `none`"], rows)


@figure
def passes() -> str:
    measured = bench("--pass-size").passes
    rows = [
        (" × ".join(map(str, ours.sizes)), ours.kind, f"{1000 * a:.1f}", f"{1000 * b:.1f}", f"{a / b:.1f}×")
        for plain, ours in zip(measured[::2], measured[1::2], strict=True)
        for a, b in [(plain.timing.median, ours.timing.median)]
    ]
    columns = ["B × I × K × J × D", "Pass", "PyTorch (ms)", f"`{measured[1].backend}` (ms)", "Ratio"]
    return markdown(columns, rows) + method(bench("--pass-size"))


@figure
def growth() -> str:
    base, *larger = bench("32,320").measurements
    rows = [
        (axis, f"{step(m) / step(base):.1f}×", f"{(m.peak_memory_bytes or 0) / (base.peak_memory_bytes or 1):.1f}×")
        for axis, m in zip(("images", "children", "classes"), larger, strict=True)
    ]
    return markdown(["Ten times the", "Step time", "Step memory"], rows) + method(bench("32,320"))


@figure
def many_classes() -> str:
    (m,) = bench("--classes 100 ").measurements
    held = f"With 100 classes at 32 px, a `dynamic` step holds {(m.peak_memory_bytes or 0) / 1e9:.2f} GB of tensors."
    return held + method(bench("--classes 100 "))


@figure
def four_layers() -> str:
    command = "capsbench matrix --preset quick --dataset fashion-mnist --capsule-layers 4 --seeds 1 --router "
    arms = [arm for judged in report().studies for arm in judged.arms if arm.settings.preset == "quick"]
    arms = [arm for arm in arms if arm.settings.capsule_layers == 4]
    table = markdown((f"`{arm.router}`" for arm in arms), [[f"{100 * arm.accuracies[0]:.1f}" for arm in arms]])
    return f"{table}\n\n```bash\n{command}{','.join(arm.router for arm in arms)}\n```"


@figure
def depth_cost() -> str:
    measured = {(m.router, m.size.capsule_layers): m for m in bench("--capsule-layers").measurements}
    routers, depths = (list(dict.fromkeys(column)) for column in zip(*measured, strict=True))

    def cost(m: Measurement) -> str:
        ratio = step(m) / step(measured["none", m.size.capsule_layers])
        return f"{step(m):.0f} ms, {ratio:.2f}×, {(m.peak_memory_bytes or 0) / 1e6:.0f} MB"

    rows = [(depth, *(cost(measured[router, depth]) for router in routers)) for depth in depths]
    return markdown(["Layers", *(f"`{router}`" for router in routers)], rows) + method(bench("--capsule-layers"))


@figure
def sinkhorn() -> str:
    source = (ROOT / "examples/sinkhorn.py").read_text(encoding="utf-8")
    return f"```py\n{source[source.index('class ') :]}```"


if __name__ == "__main__":
    for path, text in [*pages(), *csv_files()]:
        path.write_text(text, encoding="utf-8")
    draw_images()
