"""An entry: the published suite with one more router, which is compared with each of the others."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from capsbench.console import say
from capsbench.errors import UserError
from capsbench.extensions.finding import find
from capsbench.settings.names import BASELINE, find_dataset
from capsbench.settings.study import Grid, Study, declare

SUITES = ("leaderboard", "small")  # an entry goes to the first that has its data sets
REHEARSAL: dict[str, Grid] = {"digits": {"max_steps": [60], "batch_size": [32]}, "parts": {"max_steps": [150]}}


def entry(router: str, options: Grid, datasets: Sequence[str] = ()) -> Study:
    wanted = [find_dataset(dataset).name for dataset in datasets]
    suites = [declare(name) for name in SUITES]
    study = next((suite for suite in suites if set(wanted) <= set(datasets_of(suite))), None)
    if study is None:
        known = "; or ".join(", ".join(datasets_of(suite)) for suite in suites)
        raise UserError(f"No published study has runs on {' and '.join(wanted)}. Choose from: {known}.")
    rivals = [rival for rival in study.grids[0]["router"] if options or rival != find("router", router).label]
    kept = _within_reach(router, wanted or datasets_of(study))
    grids = [grid | {"dataset": own} for grid in study.grids if (own := [d for d in grid["dataset"] if d in kept])]
    return _with_entrant(study, grids, router, options, rivals).model_copy(update={"published": rivals})


def rehearsal(router: str, options: Grid) -> Study:
    """Every step of an entry, on very short runs that need no download. Its one rival is trained too."""
    study = declare(SUITES[0], seeds=3)
    grids = [
        study.grids[0] | {"dataset": [name], "test_limit": [200]} | REHEARSAL[name]
        for name in _within_reach(router, REHEARSAL)
    ]
    study = _with_entrant(study, grids, router, options, [BASELINE])
    return study.model_copy(update={"name": f"rehearsal of {study.entrant}", "version": None})


def datasets_of(study: Study) -> list[str]:
    return list(dict.fromkeys(dataset for grid in study.grids for dataset in grid["dataset"]))


def _within_reach(router: str, datasets: Iterable[str]) -> list[str]:
    """Capsules that are given lie on no grid."""
    kept = list(datasets)
    if find("router", router).declared("needs_grid", False):
        kept = [name for name in kept if find("dataset", name).declared("input", "images") == "images"]
        say(f"{Path(router).stem} needs a grid, so it is entered only on images.")
    if not kept:
        raise UserError("That leaves no data set.")
    return kept


def _with_entrant(study: Study, grids: Sequence[Grid], router: str, options: Grid, rivals: Sequence[str]) -> Study:
    name = find("router", router).name
    both = [grid | own for grid in grids for own in ({"router": rivals}, {"router": [router]} | options)]
    stated = {"name": f"entry of {name}", "question": f"How does {name} compare with the published routers?"}
    compared = {"entrant": name, "comparisons": [f"{name} vs {rival}" for rival in rivals], "claims": [], "grids": both}
    return study.model_copy(update=stated | compared)
