"""The report's figures: what each shows, and its caption."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from capsbench.probes.results import AMONG
from capsbench.records.schema import Record
from capsbench.records.tuning import validation_score
from capsbench.report import drawing
from capsbench.report.accuracy import ablations, label_without, value_label
from capsbench.report.answers import sides
from capsbench.report.build import Report, has_new_arms, is_probed_first
from capsbench.report.evidence import evidence_of, is_among_owners
from capsbench.report.leaderboard import relative_times
from capsbench.report.probes import ONE_ATTACK_NOTE
from capsbench.report.speed import by_coverage, throughputs
from capsbench.report.style import router_colours
from capsbench.report.table import file_stem, slug
from capsbench.settings.names import spoken
from capsbench.settings.presets import is_small_network
from capsbench.settings.wording import typed
from capsbench.verdicts.arms import Arm, group
from capsbench.verdicts.comparisons import Comparison
from capsbench.verdicts.contrasts import are_paired
from capsbench.verdicts.probes import ProbeGroup, probe_groups
from capsbench.verdicts.studies import JudgedStudy

ACCURACY, THROUGHPUT, STEP_TIME = "Test accuracy (%)", "Training images/s", "Training step (ms)"
EACH_SEED = "the mean, and each seed"
DEPTH, CHILDREN, ORACLE = "capsule_layers", "children", "oracle"

Points = list[tuple[Any, Any]]


class Chart(NamedTuple):
    name: str
    caption: str
    plot: drawing.Plot
    x: str
    y: str
    points: Callable[[Arm], Points]
    below: Callable[[Arm], Points] | None = None  # speed, in a panel of its own
    over_seeds: str = ""  # what it shows of several seeds
    warning: str = ""
    y_below: str = THROUGHPUT


class Drawn(NamedTuple):
    name: str
    caption: str
    figure: Figure


def draw_figures(report: Report, studies: Sequence[JudgedStudy | None] | None = None) -> Iterator[Drawn]:
    """Of these studies, by default all. None stands for the tuning."""
    everyone = [arm for arms in (*(study.arms for study in report.studies), *report.tuning.values()) for arm in arms]
    colours = router_colours(arm.settings.method for arm in everyone)
    rates = _each_run(lambda r: [(r.settings.lr, 100 * a) for a in [validation_score(r)] if a is not None])
    tuning = Chart("tuning", "The tuning", drawing.rates, "Learning rate", "Validation accuracy (%)", rates)
    for study in studies or [*report.studies, None]:
        if study is None:
            for protocol, tried in report.tuning.items():
                yield from _draw(tuning, tried, colours, f"tuning-{slug(protocol)}", protocol)
            continue
        for chart, arms in _charts(report, study):
            yield from _draw(chart, arms, colours, f"{chart.name}-{file_stem(study)}", study.title)


def _draw(chart: Chart, arms: Sequence[Arm], colours: dict[str, str], name: str, protocol: str) -> Iterator[Drawn]:
    """Nothing, if it has no points."""
    layers = [(chart.points, "", ""), *([(chart.below, ", speed", chart.y_below)] if chart.below else [])]
    rows = [
        (
            arm.dataset + suffix,
            y_label,
            arm.label,
            "#000000" if arm.label == ORACLE else colours[arm.settings.method],
            *point,
        )
        for points, suffix, y_label in layers
        for arm in arms
        for point in points(arm)
    ]
    if rows:
        frame = pd.DataFrame(rows, columns=["panel", "y_label", "arm", "colour", "x", "y"])
        figures = drawing.draw(frame, chart.plot, chart.x, chart.y, dict(zip(frame.arm, frame.colour, strict=True)))
        where = f" On {frame.panel[0]}." if frame.panel.nunique() == 1 else ""
        small = ", a small network" if is_small_network(arms[0].settings) else ""
        seeds = chart.over_seeds if any(arm.done[1:] for arm in arms) else "one run each"
        caption = f"{': '.join(filter(None, (chart.caption, seeds)))}.{where} Protocol: {protocol}{small}."
        for number, figure in enumerate(figures, 1):
            part = f"{name}-{number}" if number > 1 else name
            yield Drawn(part, f"{'Continued. ' * (number > 1)}{caption} {chart.warning}".strip(), figure)


def _charts(report: Report, study: JudgedStudy) -> Iterator[tuple[Chart, Sequence[Arm]]]:
    """The first is the one that answers its question."""
    finished = [arm for arm in study.arms if arm.done]
    costs = [(_against_cost(report, study), finished)] if study.is_ranked else []
    is_timed = all(chart.points(arm) for chart, arms in costs for arm in arms)
    yield from costs if is_timed else ()
    yield from () if study.is_ranked else _ladders(finished)
    yield _differences(study)
    yield from () if is_timed else costs  # which leaves some out
    for axis, varied in ablations(finished).items():
        yield _against(report, axis, varied), [replace(arm, label=label_without(arm, axis, varied)) for arm in varied]
    plain = [arm for arm in finished if arm.label == (arm.name or arm.settings.method)] or finished
    probes = probe_groups(finished) if is_probed_first(study, report.studies) else []
    if has_new_arms(study, report.studies):
        yield from ((chart, plain) for chart in _of_routers(report, plain, probes))


def _against_cost(report: Report, study: JudgedStudy) -> Chart:
    def points(arm: Arm) -> Points:
        time = times.get(arm)
        return [(time, 100 * accuracy) for accuracy in arm.accuracies.values() if time]

    times = relative_times(study, report.benches)
    caption = f"Test accuracy against the time of a step, as a multiple of that of {spoken(study.baseline)}"
    return Chart("cost", caption, drawing.means, "Relative step time", ACCURACY, points, None, EACH_SEED)


def _ladders(arms: Sequence[Arm]) -> Iterator[tuple[Chart, Sequence[Arm]]]:
    """Accuracy against each kind of difficulty that the data sets declare, with the oracle where they have one."""

    def oracle(own: Sequence[Arm]) -> Arm:
        return replace(own[0], label=ORACLE, runs={r.settings.seed: r for arm in own for r in arm.done})

    def points(axis: str, arm: Arm) -> Points:
        place = (value := _difficulty(arm)[axis]), typed(value)
        if arm.label == ORACLE:
            found = (own.assignment.oracle_accuracy for own in evidence_of(arm) if own.assignment)
            return [(place, 100 * accuracy) for accuracy in found if accuracy]
        return [(place, 100 * accuracy) for accuracy in arm.accuracies.values()]

    for axis in dict.fromkeys(name for arm in arms for name in _difficulty(arm)):
        rungs = group((arm for arm in arms if axis in _difficulty(arm)), lambda arm: arm.dataset)
        if len(rungs) > 1:
            shown = [arm for own in rungs.values() for arm in (oracle(own), *own)]
            name = f"ladder-{slug(axis)}"
            caption = f"Test accuracy against {axis}"
            of_arm = partial(points, axis)
            chart = Chart(name, caption, drawing.steps, axis.capitalize(), ACCURACY, of_arm, None, EACH_SEED)
            chart = _with_step_times(chart, shown) if axis == CHILDREN else chart
            yield chart, [replace(arm, dataset=next(iter(rungs))) for arm in shown]


def _with_step_times(chart: Chart, arms: Sequence[Arm]) -> Chart:
    """Of the runs on the machine that made the most."""
    name, runs = max(
        group((r for arm in arms for r in arm.done), lambda r: r.machine).items(), key=lambda own: len(own[1])
    )

    def times(arm: Arm) -> Points:
        place = (children := _difficulty(arm)[CHILDREN]), typed(children)
        timed = [record for record in arm.done if record.machine == name and arm.label != ORACLE]
        return [(place, 1000 * record.train_seconds / record.step) for record in timed]

    caption = f"Test accuracy, and the time of a training step on {name}, against the number of children"
    is_shared = any(run.environment and run.environment.hardware.shared for run in runs)
    warning = "Runs shared that device, so the times are rough." if is_shared else ""
    return chart._replace(caption=caption, below=times, y_below=STEP_TIME, warning=warning)


def _difficulty(arm: Arm) -> dict[str, float]:
    """A data set whose test scenes are unlike its others is on no ladder."""
    return {} if arm.values("familiar_accuracy") else arm.settings.extension("dataset").declared("difficulty", {})


def _differences(study: JudgedStudy) -> tuple[Chart, Sequence[Arm]]:
    """A row for each of its comparisons, and a panel for each control on each data set."""

    def points(row: Arm) -> Points:
        arm, control, estimate, verdict, *_ = found[row]
        interval = tuple(100 * end for end in estimate.interval) if verdict else ()
        theirs = (
            control.scores if are_paired([arm, control]) else dict.fromkeys(arm.scores, fmean(control.scores.values()))
        )
        return [(100 * (score - theirs[seed]), interval) for seed, score in arm.scores.items() if seed in theirs]

    every = ((own, sides(own, study)) for own in study.comparisons if own.seeds)
    alike = group(every, lambda pair: (pair[0].arm.dataset, *pair[1][1:])).items()
    named = [pair for (*_, router), own in alike for pair in sorted(own, key=lambda p: router and p[1].ours)]
    controls = {theirs for _, (_, theirs, _) in named}
    found: dict[Arm, Comparison] = {}
    for own, (ours, theirs, router) in named:
        panel = own.arm.dataset + drawing.OVER + theirs if len(controls) > 1 else own.arm.dataset
        found[replace(own.arm, dataset=panel, label=f"{router}: {ours}" if router else own.arm.label)] = own
    control = f"over {controls.pop()}" if len(controls) == 1 else "over the control that each panel names"
    has_interval = any(comparison.verdict for comparison in found.values())
    shown = "the mean, its uncorrected 95% interval, and each seed" if has_interval else EACH_SEED
    return Chart(
        "differences", f"The gain {control}", drawing.rows, f"Points gained {control}", "", points, None, shown
    ), [*found]


def _of_routers(report: Report, arms: Sequence[Arm], probes: Sequence[ProbeGroup]) -> Iterator[Chart]:
    def validation(record: Record) -> Points:
        points = [(e.epoch, 100 * e.validation_accuracy) for e in record.history if e.validation_accuracy is not None]
        return points if len(points) > 2 else []

    def rotation(record: Record) -> Points:
        return [
            (angle, 100 * value)
            for angle, value in (record.evidence.rotation_accuracy if record.evidence else {}).items()
        ]

    def assigned(record: Record) -> Points:
        found = record.evidence and record.evidence.assignment
        shares = found.by_pass if found and found.among_owners == owners else None
        return [(number, 100 * share) for number, share in enumerate(shares or (), 1)]

    def under(probe: ProbeGroup, record: Record) -> Points:
        return [(strength, 100 * accuracy) for strength, accuracy in probe.curve(record).items()]

    def accuracies(arm: Arm) -> Points:
        return [(100 * accuracy, None) for accuracy in arm.accuracies.values()]

    def speeds(machine: str, arm: Arm) -> Points:
        found = throughputs(arm, benches).get(machine, {})
        return [(speed, 100 * arm.accuracies[seed]) for seed, speed in found.items()]

    def curves(name: str, what: str, x: str, y: str, points: Callable[[Record], Points]) -> Chart:
        return Chart(
            name, what, drawing.curves, x, y, _each_run(points), None, "mean and standard deviation over seeds"
        )

    benches, owners = by_coverage(arms, report.benches), is_among_owners(arms)
    yield Chart("accuracy", "Test accuracy", drawing.rows, ACCURACY, "", accuracies, None, EACH_SEED)
    for machine in sorted({machine for arm in arms for machine in throughputs(arm, report.benches)}):
        caption = f"Accuracy against throughput on {machine}"
        yield Chart(
            f"throughput-{slug(machine)}", caption, drawing.scatter, THROUGHPUT, ACCURACY, partial(speeds, machine)
        )
    yield curves("assignment", f"Parts assigned to their true whole, {AMONG[owners]}", "Pass", "Assigned (%)", assigned)
    yield curves("loss", "Training loss", "Step", "Training loss", lambda record: record.loss_curve)
    yield curves("validation", "Validation accuracy", "Epoch", "Validation accuracy (%)", validation)
    yield curves("rotation", "Accuracy on rotated test images", "Angle (degrees)", "Accuracy (%)", rotation)
    for probe in probes:
        name, unit = slug(f"probe {probe.name} {probe.images}"), probe.unit.capitalize()
        chart = curves(name, f"Accuracy under {probe.name}", unit, "Accuracy (%)", partial(under, probe))
        yield chart._replace(warning=ONE_ATTACK_NOTE if probe.is_one_attack else "")


def _against(report: Report, names: tuple[str, ...], arms: Sequence[Arm]) -> Chart:
    """Accuracy against a setting that was swept; for depth, also speed, on the machine that timed the most."""
    name = names[-1]
    machines = [machine for arm in arms for machine in throughputs(arm, report.benches)]
    machine = max(sorted(machines), key=machines.count, default="")
    benches = by_coverage(arms, report.benches)

    def place(arm: Arm) -> tuple[Any, str]:
        return arm.rank(name), value_label(arm, names)

    def speeds(arm: Arm) -> Points:
        return [(place(arm), speed) for speed in throughputs(arm, benches).get(machine, {}).values()]

    def accuracies(arm: Arm) -> Points:
        return [(place(arm), 100 * accuracy) for accuracy in arm.accuracies.values()]

    below = speeds if name == DEPTH and machine else None
    caption = f"Test accuracy{f', and speed on {machine},' if below else ''} against {name}"
    file = {"recon_weight": "decoder", "lr": "learning-rate"}.get(name, slug(name))
    return Chart(file, caption, drawing.steps, name, ACCURACY, accuracies, below, EACH_SEED)


def _each_run(points: Callable[[Record], Points]) -> Callable[[Arm], Points]:
    return lambda arm: [point for record in arm.done for point in points(record)]
