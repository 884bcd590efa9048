"""A rough time for the cells that are left."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import median

from capsbench.model.flops import count_flops
from capsbench.records.schema import Record
from capsbench.runs.environment import device_name
from capsbench.runs.execute import Place, prepare
from capsbench.settings.schema import Settings
from capsbench.training.device import find_device, matmul_rate
from capsbench.training.loop import task_of
from capsbench.training.schedule import Schedule

OVERHEAD = 1.2  # evaluation and saving, on top of the steps
SHARE_OF_MATMUL_RATE = {"cpu": 0.6}  # that a step reaches; elsewhere a tenth
_SHAPING = {"model", "backbone", "channels", "types", "padding", "data_hash", "crop"}


def estimate_seconds(cells: Sequence[Settings], records: Iterable[Record], place: Place) -> float:
    """On one device: from like runs on it where there are any, else from the cells' arithmetic."""
    device = find_device(place.device)
    name = device_name(device)
    measured: dict[str, list[float]] = {}
    for record in records:
        if record.metrics and record.environment and record.environment.hardware.name == name:
            key = record.settings.model_dump_json(include=_SHAPING | {"router", "options", "path"})
            measured.setdefault(key, []).append(record.metrics.train_images_per_second)

    flop_rate = matmul_rate(device) * SHARE_OF_MATMUL_RATE.get(device.type, 0.1)
    flops: dict[str, int] = {}
    seconds = 0.0
    counts = Counter(cell.model_dump_json(exclude={"seed", "lr"}) for cell in cells)
    for text, count in counts.items():
        cell = Settings.model_validate_json(text)
        splits = prepare(cell, place.data_dir)
        if rates := measured.get(cell.model_dump_json(include=_SHAPING | {"router", "options", "path"})):
            rate = median(rates)
        else:
            key = cell.model_dump_json(include=_SHAPING)
            flops[key] = flops.get(key) or count_flops(cell, task_of(splits)).step
            rate = flop_rate / flops[key]
        schedule = Schedule(cell, len(splits.train.labels))
        seconds += count * OVERHEAD * schedule.total_steps * schedule.batch / rate
    return seconds
