"""The tables of cost: from runs, and from `capsbench bench`. Hardware is never pooled."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter

from capsbench.console import counted
from capsbench.records.bench import Bench, Measurement, Timing
from capsbench.records.schema import Record
from capsbench.report.cells import Cell, metrics_of
from capsbench.report.table import BLANK, Entry, Table, by_cell, by_dataset, slug, summary


def machine(record: Record) -> str:
    """The hardware, with any switch that changes its speed."""
    assert record.environment
    hardware, execution = record.environment.hardware, record.execution
    switches = {"compiled": execution.compiled, "deterministic": execution.deterministic and hardware.device != "cpu"}
    return ", ".join([hardware.label, *(name for name, is_on in switches.items() if is_on)])


def had_device_alone(record: Record) -> bool:
    return record.environment is not None and not record.environment.hardware.shared


def cost_tables(cells: Sequence[Cell]) -> list[Table]:
    def speed(name: str) -> Callable[[Cell], Entry]:
        def read(record: Record) -> float | None:
            return getattr(metrics_of(record), name) if had_device_alone(record) else None

        return lambda cell: summary(cell, read, scale=1, digits=0, full=True)

    training = speed("train_images_per_second")
    columns = {
        "Training (images/s)": training,
        "Inference (images/s)": speed("inference_images_per_second"),
        "Peak memory (MB)": lambda cell: summary(cell, attrgetter("metrics.peak_memory_bytes"), 1e-6, 0),
        "Parameters": lambda cell: summary(cell, attrgetter("metrics.parameters"), 1, 0),
    }
    note = "Speeds leave out warm-up, and all runs that shared their device."
    tables = []
    for name in sorted({machine(record) for cell in cells for record in cell.done}):
        here = [replace(c, runs={r.settings.seed: r for r in c.done if machine(r) == name}) for c in cells]
        rates = by_dataset(f"throughput-{slug(name)}", f"Training throughput (images/s) on {name}", here, training)
        costs = by_cell(f"cost-{slug(name)}", f"Cost on {name}", [cell for cell in here if cell.runs], columns)
        tables += [replace(rates, notes=[note]), replace(costs, notes=[f"{note} Memory: the tensors of one step."])]
    return tables


def bench_tables(bench: Bench, name: str) -> list[Table]:
    plain = {(m.size.model_dump_json(), m.router): m for m in bench.measurements if m.path == "plain"}
    times, costs = [], []
    for m in bench.measurements:
        size = f"{m.size.batch} × {m.size.image_size} px, {m.size.classes} classes"
        labels, against = [Entry(size), Entry(m.router), Entry(m.path)], plain.get((m.size.model_dump_json(), m.router))
        if m.error:
            times.append([*labels, Entry("out of memory"), *[Entry(BLANK)] * 3])
            continue
        times.append(
            [
                *labels,
                _time(m.timings["step"]),
                _gain(m, against),
                *(_time(m.timings[k]) for k in ("inference", "router")),
            ]
        )
        how = [*m.execution.kernels, *["CUDA graph"] * m.execution.cuda_graph]
        memory = [_number(value, 1e-6, 0) for value in (m.peak_memory_bytes, m.router_memory_bytes)]
        costs.append([*labels, *memory, _number(m.first_step_seconds, 1, 1), Entry(", ".join(how) or BLANK)])
    where, first = f"{bench.preset} network on {bench.environment.hardware.label}", ["Size", "Router", "Path"]
    notes = [
        f"Median of {counted(bench.rounds, 'interleaved round')}, the range, and the multiple of the floor: the "
        f"plain arithmetic at {bench.matmul_flops_per_second / 1e9:,.0f} GFLOP/s, and in a step Adam's traffic at "
        f"{bench.copy_bytes_per_second / 1e9:,.0f} GB/s. On a CPU the tuned convolution needs fewer products, so it "
        "can pass below the floor.",
        f"Command: {bench.command}",
    ]
    time_columns = [*first, "Step (ms)", "Against plain", "Inference (ms)", "Router alone (ms)"]
    cost_columns = [*first, "Step memory (MB)", "Router memory (MB)", "First step (s)", "Fused passes"]
    return [
        Table(f"{name}-time", f"Benchmark, time: {where}", time_columns, times, 3, notes),
        Table(f"{name}-memory", f"Benchmark, memory and start-up: {where}", cost_columns, costs, 3),
    ]


def _time(timing: Timing) -> Entry:
    digits = 0 if timing.median >= 0.1 else 1 if timing.median >= 0.01 else 2
    median, least, most = (f"{1000 * value:.{digits}f}" for value in (timing.median, timing.least, timing.most))
    return Entry(f"{median} ({least} to {most}), {timing.median / timing.floor:.1f}×", 1000 * timing.median)


def _gain(measurement: Measurement, plain: Measurement | None) -> Entry:
    if plain is None or plain.error:
        return Entry(BLANK)
    ratio = plain.timings["step"].median / measurement.timings["step"].median
    return Entry(f"{ratio:.2f}×", ratio)


def _number(value: float | None, scale: float, digits: int) -> Entry:
    return Entry(BLANK) if value is None else Entry(f"{scale * value:,.{digits}f}", scale * value)
