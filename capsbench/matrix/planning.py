"""From a study's grids to cells that are checked, named and ready to run."""

from collections.abc import Sequence
from pathlib import Path

from capsbench.console import say
from capsbench.data.catalog import data_hash, is_present, load_dataset, pinned_hash
from capsbench.errors import UserError, describe
from capsbench.records.plans import ABSENT, Plan, Row
from capsbench.runs.execute import prepare
from capsbench.runs.resolve import all_options, resolve_leniently
from capsbench.settings.schema import Settings
from capsbench.settings.study import Grid, combinations


def resolve_study(grids: Sequence[Grid], bf16: bool) -> Plan:
    """A choice that means nothing to a cell is dropped there. One that means nothing to any cell is refused."""
    rows, effective = [], {"router"}  # every study has routers, even one of the CNN alone
    messages: dict[str, str] = {}
    for grid in grids:
        for choices in combinations(grid):
            settings, idle = resolve_leniently(choices, bf16)
            rows.append(Row(settings=settings, router_options=all_options(settings), seeds=list(grid["seed"])))
            effective |= choices.keys() - idle.keys()
            messages |= idle
    for name in messages.keys() - effective:
        raise UserError(messages[name])
    return Plan(rows=rows)


def attach_data(plan: Plan, data_dir: Path, fetch: bool) -> set[str]:
    """Give each row the hash of its data. Returns the hashes of data sets that cannot be had, after saying why."""
    hashes: dict[tuple[object, ...], str] = {}
    unavailable = set()
    for row in plan.rows:
        settings = row.settings
        key = settings.dataset, settings.data_path, settings.image_size
        if key not in hashes:
            if obstacle := _obstacle(settings, data_dir, fetch):
                say(obstacle)
                hashes[key] = pinned_hash(settings, data_dir) or ABSENT + settings.dataset
                unavailable.add(hashes[key])
            else:
                hashes[key] = data_hash(settings, data_dir)
        row.settings = settings.model_copy(update={"data_hash": hashes[key]})
        if hashes[key] not in unavailable:
            prepare(row.settings, data_dir)
    return unavailable


def _obstacle(settings: Settings, data_dir: Path, fetch: bool) -> str | None:
    if not fetch and not is_present(settings, data_dir):
        return f"{settings.dataset} is not in {data_dir} yet."
    try:
        load_dataset(settings, data_dir)
    except (UserError, OSError) as error:
        return f"{settings.dataset} cannot be had, so its cells are left out: {describe(error)}"
    return None
