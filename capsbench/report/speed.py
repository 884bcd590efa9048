"""The tables of cost, from runs. Hardware is never pooled."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from statistics import median

from capsbench.records.bench import Bench, Measurement
from capsbench.records.schema import Record
from capsbench.report.cells import Cell, metrics_of
from capsbench.report.table import Entry, Table, by_cell, by_dataset, slug, summary
from capsbench.settings.presets import preset_of
from capsbench.settings.wording import qualified


def machine(record: Record) -> str:
    """The hardware, with any switch that changes its speed."""
    assert record.environment
    hardware, execution = record.environment.hardware, record.execution
    switches = {"compiled": execution.compiled, "deterministic": execution.deterministic and hardware.device != "cpu"}
    may_be_native = hardware.device == "cpu" and record.settings.has_router and record.settings.path == "tuned"
    switches["no native kernels"] = may_be_native and not any(name.startswith("native") for name in execution.kernels)
    return ", ".join([hardware.label, *(name for name, is_on in switches.items() if is_on)])


def had_device_alone(record: Record) -> bool:
    return record.environment is not None and not record.environment.hardware.shared


def throughputs(cell: Cell, benches: Sequence[Bench]) -> dict[str, dict[int, float]]:
    """By machine and seed: from runs that had their device alone, or else from a benchmark of the same step."""
    found: dict[str, dict[int, float]] = {}
    for record in filter(had_device_alone, cell.done):
        found.setdefault(machine(record), {})[record.settings.seed] = metrics_of(record).train_images_per_second
    for bench, timed in _benchmarked(cell, benches) if not found else ():
        speed = timed.size.batch / timed.timings["step"].median
        found[f"{bench.environment.hardware.label}, by benchmark"] = dict.fromkeys(cell.accuracies, speed)
    return found


def step_time_ratio(cell: Cell, control: Cell, benches: Sequence[Bench]) -> float | None:
    """On the machines that timed both."""
    ours, theirs = throughputs(cell, benches), throughputs(control, benches)
    ratios = [median(theirs[name].values()) / median(ours[name].values()) for name in ours if name in theirs]
    return median(ratios) if ratios else None


def _benchmarked(cell: Cell, benches: Sequence[Bench]) -> list[tuple[Bench, Measurement]]:
    settings = cell.settings
    if not cell.done or cell.changes.keys() - {"lr", "epochs", "max_steps", "batch_size", "capsule_layers"}:
        return []
    own = (
        settings.preset,
        settings.dataset,
        settings.batch_size,
        qualified(settings.method, settings.options),
        "tuned",
    )
    depth = preset_of(settings)["capsule_layers"]
    return [
        (bench, m)
        for bench in benches
        for m in bench.measurements
        if (bench.preset, m.size.dataset, m.size.batch, m.router, m.path) == own and "step" in m.timings
        if (m.size.capsule_layers or depth) == settings.capsule_layers
    ]


def cost_tables(cells: Sequence[Cell], benches: Sequence[Bench] = ()) -> list[Table]:
    def speed(name: str) -> Callable[[Cell], Entry]:
        def read(record: Record) -> float | None:
            return getattr(metrics_of(record), name) if had_device_alone(record) else None

        return lambda cell: summary(cell, read, scale=1, digits=0, full=True)

    def flops(cell: Cell) -> Entry:
        counted = next((timed.flops for _, timed in _benchmarked(cell, benches)), None)
        return summary(cell, lambda record: metrics_of(record).flops or counted, 1e-6, 1)

    training = speed("train_images_per_second")
    columns = {
        "Training (images/s)": training,
        "Inference (images/s)": speed("inference_images_per_second"),
        "Peak memory (MB)": lambda cell: summary(cell, attrgetter("metrics.peak_memory_bytes"), 1e-6, 0),
        "Parameters": lambda cell: summary(cell, attrgetter("classifier_parameters"), 1, 0),
        "MFLOPs": flops,
    }
    note = "Speeds leave out warm-up, and all runs that shared their device."
    tables = []
    for name in sorted({machine(record) for cell in cells for record in cell.done}):
        here = [replace(c, runs={r.settings.seed: r for r in c.done if machine(r) == name}) for c in cells]
        rates = by_dataset(f"throughput-{slug(name)}", f"Training throughput (images/s) on {name}", here, training)
        costs = by_cell(f"cost-{slug(name)}", f"Cost on {name}", [cell for cell in here if cell.runs], columns)
        units = (
            "Memory: the tensors of one step, and on CUDA the libraries' workspaces. Parameters: without the decoder. "
            "MFLOPs: the convolutions and matrix products that classify one image."
        )
        tables += [replace(rates, notes=[note]), replace(costs, notes=[f"{note} {units}"])]
    return tables
