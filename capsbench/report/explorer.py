"""The routing explorer: one page that holds the stored couplings of some runs."""

from collections.abc import Sequence
from typing import Any

from capsbench.probes.results import COLOUR_REACH, LEVELS_A_DOUBLING, UNIFORM_LEVEL
from capsbench.records.schema import Couplings, Record
from capsbench.report.pages import render
from capsbench.settings.names import BASELINE
from capsbench.settings.presets import departures, option_departures
from capsbench.settings.wording import qualified
from capsbench.verdicts.arms import dataset_order, group, without

SCENE = {"picture", "places", "labels", "wholes"}  # the fields of an example that no router changes


def explorer_page(runs: Sequence[tuple[Record, Couplings]], links: dict[str, str] | None = None) -> str:
    """Runs of one preset that saw the same examples stand side by side."""

    def setting(run: tuple[Record, Couplings]) -> tuple[object, ...]:
        settings = run[0].settings
        scenes = [example.model_dump_json(include=SCENE) for example in run[1].examples]
        return dataset_order(settings.dataset), settings.preset, settings.is_pretrained, *scenes

    sets = [_side_by_side(alike) for _, alike in sorted(group(runs, setting).items())]
    scale = {"uniform": UNIFORM_LEVEL, "doubling": LEVELS_A_DOUBLING, "reach": COLOUR_REACH}
    return render("explorer.html", title="Routing explorer", links=links or {}, content={"sets": sets, "scale": scale})


def _side_by_side(runs: Sequence[tuple[Record, Couplings]]) -> dict[str, Any]:
    changes = [departures(record.settings) | {"seed": record.settings.seed} for record, _ in runs]
    shared = [name for name, value in changes[0].items() if all(own.get(name) == value for own in changes)]
    routers = [
        {
            "name": qualified(s.method, option_departures(s, record.router_options) | without(own, "lr", *shared)),
            "run": record.run_id,
            "accuracy": record.metrics and record.metrics.test_accuracy,
            "examples": [example.model_dump(exclude=SCENE) for example in couplings.examples],
        }
        for (record, couplings), own in zip(runs, changes, strict=True)
        for s in [record.settings]
    ]
    first, couplings = runs[0]
    network = first.settings.backbone if first.settings.is_pretrained else first.settings.preset
    return {
        "name": f"{qualified(first.settings.dataset, {'scenes': first.settings.scenes})}, {network}",
        "classes": first.data and first.data.classes,
        "scenes": [example.model_dump(include=SCENE) for example in couplings.examples],
        "routers": sorted(routers, key=lambda own: ("(" in str(own["name"]), own["name"] != BASELINE, own["name"])),
    }
