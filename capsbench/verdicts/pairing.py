"""Which arms a study's comparisons set against each other."""

from collections.abc import Collection, Iterable, Sequence
from itertools import combinations
from pathlib import Path

from capsbench.errors import UserError
from capsbench.extensions.finding import letters
from capsbench.settings.names import BASELINE
from capsbench.settings.study import ALL, EACH, PRESET, Side, Study, sides_of
from capsbench.settings.wording import typed
from capsbench.verdicts.arms import Arm, common_conditions, group, without

DECODER = ("decoder", "recon_weight")  # one axis, since a weight of 0 leaves no decoder
USUAL_DECODER = " ".join(f"{name}={PRESET}" for name in DECODER)

Pair = tuple[Arm, Arm]  # an arm, and its control


def completed(study: Study, arms: Sequence[Arm]) -> Study:
    """With its baseline and each comparison spelt out, as it is stored. A study of one arm has none."""
    written = [text for text in study.comparisons if text != ALL]
    written += [f"{EACH} vs {study.baseline}"] if study.baseline and not study.comparisons else []
    idle = [text for text in written if not pairs_of([text], arms)]
    if idle and not study.is_altered:
        routers = ", ".join(dict.fromkeys(arm.settings.method_extension.name for arm in arms))
        raise UserError(f"The study has no runs for the comparison {idle[0]!r}. Its routers are {routers}.")
    if study.baseline and pairs_of([f"{EACH} vs {study.baseline}"], arms):
        baseline = study.baseline
    else:
        baseline = _usual_baseline(arms)
    comparisons = [text for text in written if text not in idle]
    if ALL in study.comparisons:
        routers_in_order = sorted(dict.fromkeys(arm.settings.method for arm in arms), key=lambda name: name != baseline)
        comparisons += [f"{later} vs {earlier}" for earlier, later in combinations(routers_in_order, 2)]
    if not comparisons:
        distinct = {tuple(pairs_of([text], arms)): text for text in reversed(usual_comparisons(baseline))}
        comparisons = [text for pairs, text in reversed(distinct.items()) if pairs]
    return study.model_copy(update={"baseline": baseline if comparisons else None, "comparisons": comparisons})


def usual_comparisons(baseline: str) -> list[str]:
    return [f"{EACH} vs {baseline}", f"{EACH} vs {USUAL_DECODER}"]


def pairs_of(comparisons: Iterable[str], arms: Sequence[Arm], controls: Sequence[Arm] = ()) -> list[Pair]:
    """Controls are looked for among the arms, or among `controls` if those are given."""
    by_dataset = group(controls or arms, lambda arm: arm.dataset)
    found = {
        (arm, control): None
        for first, second in map(sides_of, comparisons)
        for arm in arms
        if fits(arm, first) and (control := _control(arm, first, second, by_dataset.get(arm.dataset, [])))
    }
    places = {arm: place for place, arm in enumerate(arms)}
    return sorted(found, key=lambda pair: places[pair[0]])


def fits(arm: Arm, side: Side) -> bool:
    named = letters(Path(side.router).stem if side.router and side.router.endswith(".py") else side.router or "")
    if side.router and named not in map(letters, (arm.settings.method, arm.settings.method_extension.name)):
        return False
    return all(
        name not in arm.conditions | arm.own_options if value == PRESET else arm.value_of(name) == value
        for name, value in side.values.items()
    )


def is_alike(arm: Arm, other: Arm, apart: Collection[str] = ()) -> bool:
    """In all but the router, and the settings `apart`."""
    names = (arm.conditions.keys() | other.conditions.keys()) - set(apart)
    shared = (name for name in names if arm.settings.takes(name) and other.settings.takes(name))
    return arm.dataset == other.dataset and all(
        arm.conditions.get(n, ...) == other.conditions.get(n, ...) for n in shared
    )


def _control(arm: Arm, first: Side, second: Side, candidates: Iterable[Arm]) -> Arm | None:
    """The one that shares most of the arm's options, so that only what the comparison names differs."""
    apart = first.values.keys() | second.values.keys()
    own = without(arm.own_options, *apart).items()

    def suits(control: Arm) -> bool:
        theirs = without(control.own_options, *apart).items()
        is_same_router = control.settings.method == arm.settings.method and theirs == own
        has_options = theirs <= own if second.router else is_same_router
        return control.key != arm.key and has_options and fits(control, second) and is_alike(arm, control, apart)

    return max(filter(suits, candidates), key=lambda control: len(control.own_options), default=None)


def _usual_baseline(arms: Sequence[Arm]) -> str:
    """`none`, a network with no router, or the first router. With only one router, its plainest settings."""
    routers = {arm.settings.method: arm.settings.has_router for arm in arms}
    if len(routers) > 1:
        return min(routers, key=lambda name: (name != BASELINE, routers[name]))
    column = max(group(arms, lambda arm: arm.dataset).values(), key=len)
    varied = {name: None for arm in column for name in arm.conditions if name not in common_conditions(column)}
    varied |= {name: None for arm in column for name in arm.options if arm.options[name] != column[0].options[name]}
    plainest = min(column, key=lambda arm: len(arm.conditions) + len(arm.own_options))
    return " ".join(f"{name}={typed(plainest.value_of(name))}" for name in varied) or next(iter(routers))
