"""From a study's statement to its plan: rows that are checked, named and ready to run."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import median

import torch

from capsbench.console import counted, say
from capsbench.data.catalog import data_hash, is_present, load_dataset, pinned_hash
from capsbench.errors import UserError, describe, unknown
from capsbench.model.flops import count_flops
from capsbench.model.networks import Task
from capsbench.records.identity import RunIndex
from capsbench.records.plans import ABSENT, Plan, Row
from capsbench.records.schema import Record
from capsbench.records.tuning import Alternative
from capsbench.routing.registry import router_class
from capsbench.runs.environment import device_name
from capsbench.runs.prepare import prepare, simplified
from capsbench.runs.pretrained import with_weights
from capsbench.runs.resolve import all_options, each_that_can_run, resolve_leniently
from capsbench.settings.choices import OPTION, Choices, router_options
from capsbench.settings.definition import TUNING_SEED, Settings
from capsbench.settings.presets import FAIR_PRESETS
from capsbench.settings.study import TRIALS, TUNE, TUNE_ON, USUAL_TRIALS, Study, beside, combinations
from capsbench.training.loop import task_of
from capsbench.training.measuring import matmul_rate
from capsbench.training.schedule import Schedule
from capsbench.verdicts.arms import arms_of, dataset_names, group, without
from capsbench.verdicts.claims import CLAIMS
from capsbench.verdicts.pairing import completed

COMMON_LOSS = "softmax"  # every arm may try it, so that no router gains by that loss alone
LEAST_PROXY = 0.25  # of the steps of a run
OVERHEAD = 1.2  # evaluation and saving, on top of the steps
CALL_SECONDS = 0.004  # of any step, however small
SHARE_OF_MATMUL_RATE = {"cpu": 0.6}  # that a step reaches; elsewhere a tenth
WINOGRAD_SAVES = 0.95  # of the time of the convolutions
NETWORK = {"model", "backbone", "channels", "types", "capsule_layers", "hidden_types", "padding", "sources"}
NETWORK |= {"data_hash", "crop", "stride", "backbone_size", "backbone_lr"}
SPEED = NETWORK | {"router", "router_source", "options", "path"}


def plan_study(study: Study, bf16: bool) -> Plan:
    """A choice that means nothing to a row is dropped there. One that means nothing to any row is refused."""
    effective = {"router"}  # every study has routers, even one of a network that takes none
    messages: dict[str, str] = {}

    def row_of(cell: Choices, seeds: Sequence[int]) -> tuple[Row, Choices]:
        settings, idle = resolve_leniently(choices := without(cell, TUNE, TUNE_ON, TRIALS), bf16)
        effective.update(choices.keys() - idle.keys())
        messages.update(idle)
        row = Row(settings=settings, router_options=all_options(settings), seeds=list(seeds))
        row.is_published = settings.method in study.published and not router_options(choices)
        return row, cell

    cells = each_that_can_run(partial(row_of, c, grid["seed"]) for grid in study.grids for c in combinations(grid))
    arms_on = group(
        {repr(row.settings): row.settings for row, _ in cells}.values(), lambda own: (own.data_reference, own.scenes)
    )
    is_comparison = any(own[1:] for own in arms_on.values())
    rows = [own for row, cell in cells for own in _tuned(row, cell, is_comparison, bf16)]
    if ignored := sorted(messages.keys() - effective):
        raise UserError(messages[ignored[0]])
    if others := [name for name in study.claims if name not in CLAIMS]:
        raise unknown("claim", others[0], CLAIMS)
    unloaded = [
        _with_hash(row, f"{own.data_reference} {own.image_size} {own.scenes}") for row in rows for own in [row.settings]
    ]
    arms = arms_of(unloaded, RunIndex([]), dataset_names(row.settings for row in unloaded))
    return Plan(study=completed(study, arms), declared=datetime.now(UTC), rows=rows)


def _tuned(row: Row, cell: Choices, is_comparison: bool, bf16: bool) -> list[Row]:
    """By default a comparison is tuned, unless its rate is given, or is part of a paper's recipe."""
    is_free = "lr" not in cell and row.settings.preset in FAIR_PRESETS and row.settings.validation
    if not cell.get(TUNE, is_comparison and is_free):
        return [row]
    if TUNING_SEED in row.seeds:
        raise UserError(f"The seed {TUNING_SEED} is kept for tuning.")
    choices = without(cell, TUNE, TUNE_ON, TRIALS) | cell.get(TUNE_ON, {})
    row.tuned_on = searched = resolve_leniently(choices, bf16)[0]
    row.trials = cell.get(TRIALS, USUAL_TRIALS)
    row.alternatives = _alternatives(searched, choices, bf16) if row.trials else []
    if not searched.folds:
        return [row]
    # Each fold has a search of its own, since one fold's validation images are another's test images.
    folds = {seed: searched.model_copy(update={"fold": seed}) for seed in row.seeds}
    return [row.model_copy(update={"seeds": [seed], "tuned_on": own}) for seed, own in folds.items()]


def _alternatives(start: Settings, choices: Choices, bf16: bool) -> list[Alternative]:
    """The router's own, and then the loss that all may try. What the user or a paper's preset chose is not tuned."""
    if start.preset not in FAIR_PRESETS:
        return []
    tunable = router_class(start.extension("router")).tunable if start.has_router else {}
    folder = Path(start.router_path or "").parent
    losses = [beside(folder, loss) for loss in tunable.get("loss", [])]
    pairs = [(OPTION + name, value) for name, values in tunable.items() if name != "loss" for value in values]
    found = []
    for name, value in [*pairs, *(("loss", loss) for loss in dict.fromkeys([*losses, COMMON_LOSS]))]:
        if name not in choices and (other := resolve_leniently(choices | {name: value}, bf16)[0]) != start:
            if name == "loss":
                _, loss, source, path = other.extension("loss")
                found.append(Alternative(name=name, value=loss, source=source, path=path))
            else:
                option = name.removeprefix(OPTION)
                found.append(
                    Alternative(name=name, value=all_options(other)[option], is_default=option not in other.options)
                )
    return found


def attach_data(plan: Plan, data_dir: Path, results_dir: Path, fetch: bool) -> set[str]:
    """Give each row the hash of its data. Returns the hashes of data sets that cannot be had, after saying why."""
    hashes: dict[tuple[object, ...], str] = {}
    unavailable = set()

    def attached(settings: Settings) -> Settings:
        reading = settings.image_size, settings.group, settings.label_column, settings.as_given, settings.scenes
        key = settings.extension("dataset"), settings.data_path, reading
        if key not in hashes:
            if obstacle := _obstacle(settings, data_dir, fetch):
                say(obstacle)
                hashes[key] = pinned_hash(settings, data_dir) or ABSENT + settings.dataset
                unavailable.add(hashes[key])
            else:
                hashes[key] = data_hash(settings, data_dir)
        settings = with_weights(settings, results_dir).model_copy(update={"data_hash": hashes[key]})
        return settings if hashes[key] in unavailable else simplified(settings, data_dir)

    for row in plan.rows:
        row.settings = attached(row.settings)
        row.tuned_on = proxy = row.tuned_on and attached(row.tuned_on)
        if proxy and not unavailable & {proxy.data_hash, row.settings.data_hash}:
            _check_proxy(proxy, row, data_dir)
    return unavailable


def _check_proxy(proxy: Settings, row: Row, data_dir: Path) -> None:
    if not prepare(proxy, data_dir).validation_images:
        raise UserError(
            f"Tuning goes by validation images, and these settings hold none of {proxy.dataset} out. "
            "It takes --validation true, and at least ten training images. Or give --no-tune."
        )
    short, whole = (_schedule(run, _size_of(run, data_dir)[1]).total_steps for run in (proxy, row.settings))
    if row.trials and short < (least := math.ceil(LEAST_PROXY * whole)):
        raise UserError(
            f"Tuning on {counted(short, 'step')} is too short for runs of {whole:,} on {row.settings.dataset}, since "
            f"it would choose a rate near collapse. Give it a quarter of the run or more: --tune-on max_steps={least}."
        )


def shard_of(rows: Sequence[Row], part: int, parts: int) -> list[Row]:
    """All that will be paired, a data set's runs at one seed, goes to one shard. They are counted from 1.

    Each shard needs the tuning of its data sets, so tuned shards get neighbouring groups, and others take turns.
    """
    groups = list(dict.fromkeys((row.settings.dataset, seed) for row in rows for seed in row.seeds))
    if any(row.tuned_on for row in rows):
        own = {group for number, group in enumerate(groups) if number * parts // len(groups) == part - 1}
    else:
        own = set(groups[part - 1 :: parts])
    rows = [
        row.model_copy(update={"seeds": [s for s in row.seeds if (row.settings.dataset, s) in own]}) for row in rows
    ]
    return [row for row in rows if row.seeds]


def estimate_seconds(
    runs: Sequence[Settings], records: Iterable[Record], device: torch.device, data_dir: Path
) -> float:
    """Roughly, on one device: from like runs on it where there are any, else from the runs' arithmetic."""
    name, measured = device_name(device), defaultdict(list)
    for record in records:
        if record.metrics and record.environment and record.environment.hardware.name == name:
            share = record.environment.hardware.threads / torch.get_num_threads() if device.type == "cpu" else 1
            speed = record.settings.model_dump_json(include=SPEED)
            measured[speed].append(record.metrics.train_images_per_second / share)
    rates = {key: median(values) for key, values in measured.items()}

    seconds = 0.0
    flop_rate = matmul_rate(device) * SHARE_OF_MATMUL_RATE.get(device.type, 0.1)
    for run in runs:
        task, images = _size_of(run, data_dir)
        speed, network = (run.model_dump_json(include=names) for names in (SPEED, NETWORK))
        if speed not in rates and network not in rates:
            flops = count_flops(run, task)
            is_winograd = device.type == "cpu" and run.path == "tuned" and run.takes("types") and run.backbone == "conv"
            products = flops.step - is_winograd * WINOGRAD_SAVES * flops.convolutions
            rates[network] = 1 / (products / flop_rate + CALL_SECONDS / run.batch_size)
        schedule = _schedule(run, images)
        seconds += OVERHEAD * schedule.total_steps * schedule.batch / (rates.get(speed) or rates[network])
    return seconds


def _schedule(run: Settings, images: int) -> Schedule:
    return Schedule(images, run.batch_size, run.epochs, run.max_steps)


def _size_of(run: Settings, data_dir: Path) -> tuple[Task, int]:
    """A built-in data set that is not here yet is taken to have ten classes and 50,000 images."""
    if (image := run.extension("dataset").declared("image", None)) and not is_present(run, data_dir):
        return Task((image[0], image[1], image[1]), 10), 50_000
    splits = prepare(run.model_copy(update={"redraw": False}), data_dir)  # all worlds are of one size
    return task_of(splits), len(splits.train.labels)


def _with_hash(row: Row, content: str) -> Row:
    return row.model_copy(update={"settings": row.settings.model_copy(update={"data_hash": content})})


def _obstacle(settings: Settings, data_dir: Path, fetch: bool) -> str | None:
    if not fetch and not is_present(settings, data_dir):
        return f"{settings.dataset} is not in {data_dir} yet."
    try:
        load_dataset(settings, data_dir)
    except (UserError, OSError) as error:
        return f"{settings.dataset} cannot be had, so its cells are left out: {describe(error)}"
    return None
