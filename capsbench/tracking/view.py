"""The tables that MLflow opens on: saved views, which are tags of the experiment."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from capsbench.records.plans import Plan, merged
from capsbench.settings.definition import CHOICES, digest
from capsbench.tracking.content import SEED, study_tag

ACCURACY = "metrics.`test_accuracy`"
MOST_VARIED, IN_SIGHT = 5, 3  # settings; a laptop shows so many before the accuracy
_OTHERS = {"metrics.`train_images_per_second`": 190, "tags.`device`": 85}


class SavedView(NamedTuple):
    key: str
    name: str
    columns: dict[str, int]  # and their widths
    search: dict[str, object]
    name_width: int = 270

    @property
    def tag(self) -> tuple[str, str]:
        widths = {"attributes.`Run Name`": self.name_width, "runDateAndNestInfo": 125} | self.columns
        state = {"selectedColumns": list(self.columns), "columnOrder": list(widths), "columnWidths": widths}
        saved = {"name": self.name, "createdAt": 0, "state": json.dumps(state | self.search)}
        return f"mlflow.sharedViewState.{self.key}", json.dumps(saved)


# The newest come first, so that a run in training is in sight.
ALL_RUNS = SavedView(
    "capsbench-runs",
    "All runs",
    {
        ACCURACY: 130,
        "params.`router`": 100,
        "params.`seed`": 70,
        **_OTHERS,
        "attributes.`Dataset`": 170,
        "tags.`study`": 110,
    },
    {"orderByKey": "attributes.start_time", "orderByAsc": False},
)


def saved_views(plans: Iterable[Plan]) -> list[SavedView]:
    return [ALL_RUNS, *(_of_study(plan) for plan in merged(list(plans)).values() if plan.has_comparisons)]


def _of_study(plan: Plan) -> SavedView:
    """Its seeds without its tuning, and first the settings that it varies."""
    rows = [
        r.router_options | r.settings.model_dump(include=set(CHOICES)) | {"router": r.settings.method}
        for r in plan.rows
    ]
    names = dict.fromkeys(["router", "dataset", *(name for row in rows for name in row)])
    given = {name for row in plan.rows for name in row.settings.options} | CHOICES.keys() - {"model", "seed", "lr"}
    varied = [name for name in names if name in given and len({repr(row.get(name)) for row in rows}) > 1]
    first, later = (
        {f"params.`{name}`": 120 for name in own} for own in (varied[:IN_SIGHT], varied[IN_SIGHT:MOST_VARIED])
    )
    columns = first | {ACCURACY: 130} | later | {"params.`seed`": 70} | _OTHERS
    tag = study_tag(str(plan.name))
    search = {"searchFilter": f"tags.`{tag}` = '{SEED}'", "orderByKey": ACCURACY, "orderByAsc": False}
    return SavedView(
        f"capsbench-{digest([tag.removeprefix('study.'), list(columns)])[:8]}", str(plan.name), columns, search, 190
    )
