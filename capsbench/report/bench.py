"""The tables of `capsbench bench`. Every ratio is within one benchmark."""

from capsbench.console import counted
from capsbench.records.bench import Bench, Measurement, Size, Timing
from capsbench.report.table import BLANK, Entry, Table
from capsbench.settings.names import BASELINE

LABELS = ["Size", "Router", "Path"]


def bench_tables(bench: Bench, name: str) -> list[Table]:
    title = name.replace("bench", "Benchmark").replace("-", " ")
    if bench.layers:
        return [_layers_table(bench, f"{name}-layers", f"{title}, the layer alone: {bench.environment.hardware.label}")]
    network = next((m.backbone for m in bench.measurements if m.backbone), f"{bench.preset} network")
    where = f"{network} on {bench.environment.hardware.label}"
    notes = [
        f"Median of {counted(bench.rounds, 'interleaved round')}, the range, and the multiple of the floor: the "
        f"plain arithmetic at {bench.matmul_flops_per_second / 1e9:,.0f} GFLOP/s, and in a step Adam's traffic at "
        f"{bench.copy_bytes_per_second / 1e9:,.0f} GB/s. On a CPU the tuned path needs fewer products, and may "
        "multiply faster than PyTorch does, so it can pass below the floor.",
        f"Command: {bench.command}{'' if bench.complete else ' (stopped before its end)'}",
    ]
    times = [
        "Step (ms)",
        "Against plain",
        f"Step time over {BASELINE}",
        "Images/s",
        "Inference (ms)",
        "Router alone (ms)",
    ]
    costs = ["Step memory (MB)", "Router memory (MB)", "First step (s)", "Fused passes", "MFLOPs"]
    passes = ["B × I × K × J × D", "Pass", "Back end", "Forward and backward (ms)", "Against torch"]
    tables = [
        Table(f"{name}-time", f"{title}, time: {where}", LABELS + times, _time_rows(bench), 3, notes),
        Table(f"{name}-memory", f"{title}, memory and start-up: {where}", LABELS + costs, _cost_rows(bench), 3),
        Table(f"{name}-passes", f"{title}, one pass alone: {where}", passes, _pass_rows(bench), 3),
    ]
    return tables if bench.passes else tables[:2]


def _layers_table(bench: Bench, name: str, title: str) -> Table:
    rows = [
        [
            *map(Entry, ("shared" if m.is_shared else "for each child", " × ".join(map(str, m.sizes)), m.way)),
            *map(_time, m.timings),
            _ratio(*reversed(m.timings)),
            *(_number(value, 1e-6, 1) for value in m.memory_bytes),
        ]
        for m in bench.layers
    ]
    columns = ["W", "B × I × K × J × D", "Way", "Default (ms)", "einsum (ms)", "Against einsum"]
    note = f"Three passes of dynamic routing, forward and backward. Command: {bench.command}"
    return Table(name, title, [*columns, "Default (MB)", "einsum (MB)"], rows, 2, [note])


def _time_rows(bench: Bench) -> list[list[Entry]]:
    steps = {(_size(m.size), m.router, m.path): m.timings.get("step") for m in bench.measurements}
    rows = []
    for m in bench.measurements:
        size, step = _size(m.size), m.timings.get("step")
        if step is None:
            rows.append(
                [
                    *_labels(m),
                    Entry("out of memory" if "does not fit" in str(m.error) else "failed"),
                    *[Entry(BLANK)] * 5,
                ]
            )
            continue
        ratios = _ratio(steps.get((size, m.router, "plain")), step), _ratio(step, steps.get((size, BASELINE, m.path)))
        others = (_time(m.timings.get(name)) for name in ("inference", "router"))
        rows.append([*_labels(m), _time(step), *ratios, _number(m.size.batch / step.median, 1, 0), *others])
    return rows


def _cost_rows(bench: Bench) -> list[list[Entry]]:
    rows = []
    for m in bench.measurements:
        if not m.error and m.path != "peer":
            how = [*m.execution.kernels, "CUDA graph"] if m.execution.cuda_graph else m.execution.kernels
            memory = [_number(value, 1e-6, 0) for value in (m.peak_memory_bytes, m.router_memory_bytes)]
            start, flops = _number(m.first_step_seconds, 1, 1), _number(m.flops, 1e-6, 1)
            rows.append([*_labels(m), *memory, start, Entry(", ".join(how) or BLANK), flops])
    return rows


def _pass_rows(bench: Bench) -> list[list[Entry]]:
    in_torch = {(m.sizes, m.kind): m.timing for m in bench.passes if m.backend == "torch"}
    return [
        [
            *map(Entry, (" × ".join(map(str, m.sizes)), m.kind, m.backend)),
            _time(m.timing),
            _ratio(in_torch[m.sizes, m.kind], m.timing),
        ]
        for m in bench.passes
    ]


def _size(size: Size) -> str:
    depth = f", {counted(size.capsule_layers, 'layer')}" if size.capsule_layers else ""
    return f"{size.batch} × {size.dataset or f'{size.image_size} px'}, {size.classes} classes{depth}"


def _labels(measurement: Measurement) -> list[Entry]:
    return [Entry(_size(measurement.size)), Entry(measurement.router), Entry(measurement.path)]


def _time(timing: Timing | None) -> Entry:
    if timing is None:
        return Entry(BLANK)
    digits = 0 if timing.median >= 0.1 else 1 if timing.median >= 0.01 else 2
    median, least, most = (f"{1000 * value:.{digits}f}" for value in (timing.median, timing.least, timing.most))
    over_floor = f", {timing.median / timing.floor:.1f}×" if timing.floor else ""
    return Entry(f"{median} ({least} to {most}){over_floor}", 1000 * timing.median)


def _ratio(above: Timing | None, below: Timing | None) -> Entry:
    if above is None or below is None:
        return Entry(BLANK)
    return Entry(f"{above.median / below.median:.2f}×", above.median / below.median)


def _number(value: float | None, scale: float, digits: int) -> Entry:
    return Entry(BLANK) if value is None else Entry(f"{scale * value:,.{digits}f}", scale * value)
