"""The tables of cost, from runs. Hardware is never pooled."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean, median

from capsbench.records.bench import Bench, Measurement, Size
from capsbench.report.table import BLANK, Entry, Table, by_arm, by_dataset, mean_of, slug, summary
from capsbench.settings.presets import preset_of
from capsbench.settings.wording import backbone_of, qualified
from capsbench.verdicts.arms import Arm

# Settings that a benchmark either matches, or that leave the time of a step as it is.
BENCHMARKED = {"preset", "batch_size", "capsule_layers", "chosen", "lr", "epochs", "max_steps", "test_limit"}
BENCHMARKED |= {"redraw", "read_out", "backbone", "backbone_size", "backbone_lr"}


def by_coverage(arms: Sequence[Arm], benches: Sequence[Bench]) -> list[Bench]:
    """The one that timed most of these arms comes last, and so serves. Processors of one name differ in speed."""
    return sorted(benches, key=lambda bench: sum(bool(_benchmarked(arm, [bench])) for arm in arms))


def throughputs(arm: Arm, benches: Sequence[Bench]) -> dict[str, dict[int, float]]:
    """By machine and seed: from runs that had their device alone, or else from the last benchmark of that step."""
    found: dict[str, dict[int, float]] = {}
    for seed, speed in arm.values("train_images_per_second", where="alone").items():
        found.setdefault(arm.rows[seed]["machine"], {})[seed] = speed
    for bench, timed in _benchmarked(arm, benches) if not found else ():
        speed = timed.size.batch / timed.timings["step"].median
        found[f"{bench.environment.hardware.label}, by benchmark"] = dict.fromkeys(arm.accuracies, speed)
    return found


def step_time_ratio(arm: Arm, control: Arm, benches: Sequence[Bench]) -> float | None:
    """Within the last benchmark that timed both; or else from runs on the machines that had both alone."""
    ours, theirs = (
        {id(b): m.timings["step"].median for b, m in _benchmarked(side, benches)} for side in (arm, control)
    )
    if both := [bench for bench in ours if bench in theirs]:
        return ours[both[-1]] / theirs[both[-1]]
    fast, faster = throughputs(arm, ()), throughputs(control, ())
    ratios = [median(faster[name].values()) / median(fast[name].values()) for name in fast if name in faster]
    return median(ratios) if ratios else None


def _benchmarked(arm: Arm, benches: Sequence[Bench]) -> list[tuple[Bench, Measurement]]:
    settings = arm.settings
    if (
        not arm.done
        or arm.conditions.keys() - BENCHMARKED
        or (settings.backbone != "conv" and not settings.is_pretrained)
    ):
        return []
    own = settings.preset, settings.batch_size, qualified(settings.method, settings.options), backbone_of(settings)
    depth, data = preset_of(settings)["capsule_layers"], arm.done[0].data

    def has_shape(size: Size) -> bool:
        if settings.is_pretrained:  # its tokens are the same for all images
            return data is not None and size.classes == len(data.classes)
        return size.dataset == settings.dataset and not settings.scenes

    return [
        (bench, m)
        for bench in benches
        for m in bench.measurements
        if (bench.preset, m.size.batch, m.router, m.backbone) == own and m.path == "tuned" and "step" in m.timings
        if (m.size.capsule_layers or depth) == settings.capsule_layers and has_shape(m.size)
    ]


def throughput_tables(arms: Sequence[Arm], benches: Sequence[Bench]) -> list[Table]:
    """For the arms of one study, on each machine."""

    def entry(name: str, arm: Arm) -> Entry:
        if not (speeds := found[arm].get(name)):
            return Entry(BLANK)
        return Entry(f"{fmean(speeds.values()):,.0f}", fmean(speeds.values()), arm=arm)

    benches = by_coverage(arms, benches)
    found = {arm: throughputs(arm, benches) for arm in arms}
    return [
        by_dataset(f"throughput-{slug(name)}", f"Training throughput (images/s) on {name}", timed, partial(entry, name))
        for name in sorted({name for speeds in found.values() for name in speeds})
        for timed in [[arm for arm in arms if name in found[arm]]]
    ]


def cost_tables(arms: Sequence[Arm], benches: Sequence[Bench] = ()) -> list[Table]:
    def speed(column: str, arm: Arm) -> Entry:
        return mean_of(arm, arm.values(column, where="alone"), scale=1, digits=0, full=True)

    def flops(arm: Arm) -> Entry:
        counted = next((timed.flops for _, timed in _benchmarked(arm, benches)), None)
        return mean_of(arm, dict.fromkeys(arm.rows, counted) | arm.values("flops"), 1e-6, 1)

    columns: dict[str, Callable[[Arm], Entry]] = {
        "Training (images/s)": partial(speed, "train_images_per_second"),
        "Inference (images/s)": partial(speed, "inference_images_per_second"),
        "Peak memory (MB)": lambda arm: summary(arm, "peak_memory_bytes", 1e-6, 0),
        "Parameters": lambda arm: summary(arm, "classifier_parameters", 1, 0),
        "MFLOPs": flops,
    }
    note = "Speeds leave out warm-up, and all runs that shared their device."
    tables = []
    for name in sorted({record.machine for arm in arms for record in arm.done}):
        here = [replace(c, runs={r.settings.seed: r for r in c.done if r.machine == name}) for c in arms]
        costs = by_arm(f"cost-{slug(name)}", f"Cost on {name}", [arm for arm in here if arm.runs], columns)
        units = (
            "Memory: the tensors of one step, and on CUDA the libraries' workspaces. Parameters: without the decoder. "
            "MFLOPs: the convolutions and matrix products that classify one image."
        )
        tables.append(replace(costs, notes=[f"{note} {units}"]))
    return tables
