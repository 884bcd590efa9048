"""An entry: the published suite with one more router, which is compared with each of the others."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from capsbench.console import say
from capsbench.errors import UserError
from capsbench.extensions.finding import find
from capsbench.settings.names import BASELINE, find_dataset
from capsbench.settings.study import Grid, Study, declare

SUITES = ("leaderboard", "small")  # an entry goes to the first that has its data sets
PRETRAINED = "pretrained"  # or to this one, if it asks
REHEARSAL: dict[str, Grid] = {"digits": {"max_steps": [60], "batch_size": [32]}, "parts": {"max_steps": [150]}}


def entry(router: str, options: Grid, datasets: Sequence[str] = (), is_pretrained: bool = False) -> Study:
    wanted = [find_dataset(dataset).name for dataset in datasets]
    suites = [declare(name) for name in ([PRETRAINED] if is_pretrained else SUITES)]
    study = next((suite for suite in suites if set(wanted) <= set(datasets_of(suite))), None)
    if study is None:
        known = "; or ".join(", ".join(datasets_of(suite)) for suite in suites)
        raise UserError(f"No published study has runs on {' and '.join(wanted)}. Choose from: {known}.")
    kept = _within_reach(router, wanted or datasets_of(study))
    grids = [grid | {"dataset": own} for grid in study.grids if (own := [d for d in grid["dataset"] if d in kept])]
    rows = dict.fromkeys(name for grid in grids for name in (*grid["router"], *grid.get("model", [])[1:]))
    rivals = [rival for rival in rows if options or rival != find("router", router).label]
    return _with_entrant(study, grids, router, options, rivals).model_copy(update={"published": rivals})


def rehearsal(router: str, options: Grid) -> Study:
    """Every step of an entry, on very short runs that need no download. Its one rival is trained too."""
    study = declare(SUITES[0], seeds=3, trials=4)
    grid = {name: values for name, values in study.grids[0].items() if name != "model"} | {"test_limit": [200]}
    grids = [grid | {"dataset": [name]} | REHEARSAL[name] for name in _within_reach(router, REHEARSAL)]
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
    """The first of a grid's networks takes a router, and its others are controls."""
    name, both = find("router", router).name, []
    for grid in grids:
        network = {"model": grid["model"][:1]} if "model" in grid else {}
        theirs = [rival for rival in grid["router"] if rival in rivals]
        both += [grid | {"router": theirs}, grid | network | {"router": [router]} | options]
    stated = {
        "name": f"entry of {name}{' on pretrained features' * (study.name == PRETRAINED)}",
        "question": f"How does {name} compare with the published routers?",
    }
    compared = {"entrant": name, "comparisons": [f"{name} vs {rival}" for rival in rivals], "claims": [], "grids": both}
    return study.model_copy(update=stated | compared)
