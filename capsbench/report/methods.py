"""A methods section, written from the records."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from capsbench.records.tuning import RATIO
from capsbench.settings.definition import CHOICES
from capsbench.settings.wording import assignments, typed
from capsbench.verdicts.arms import Arm, group
from capsbench.verdicts.studies import JudgedStudy

STATISTICS = (
    "At a given seed, all routers share the split, the batch order, the augmentation and the starting convolutions and "
    "decoder. The model of the last step is scored, and the test set chooses nothing. Routers are compared by "
    "two-sided paired t-tests over seeds, at the 5% level after Holm's correction over a study's comparisons on "
    "each data set. They are called equivalent if two one-sided tests, corrected alike, place the difference within "
    "the study's margin."
)
_NAMED_APART = ("router", "dataset", "preset", "seed")


def methods(studies: Sequence[JudgedStudy]) -> list[str]:
    paragraphs = [_study(study, finished) for study in studies if (finished := [arm for arm in study.arms if arm.done])]
    finished = [arm for study in studies for arm in study.arms if arm.done]
    return [*paragraphs, _data(finished), STATISTICS, _environment(finished)] if finished else []


def _study(study: JudgedStudy, arms: Sequence[Arm]) -> str:
    datasets, rows = group(arms, lambda arm: arm.dataset), group(arms, lambda arm: arm.label)
    settings = {name: _settings(own) for name, own in datasets.items()}
    first, *others = settings.values()
    common = {name: value for name, value in first.items() if all(own.get(name) == value for own in others)}
    sentences = [
        f"Protocol {study.title}. Settings: {assignments(common)}.",
        f"The margin is {study.statement.margin:g} points.",
    ]
    for name, own in datasets.items():
        seeds = ", ".join(map(str, sorted({seed for arm in own for seed in arm.accuracies})))
        special = assignments({key: value for key, value in settings[name].items() if key not in common})
        sentences.append(
            f"On {name}: {special}{', ' * bool(special)}{own[0].done[0].total_steps:,} steps, seeds {seeds}."
        )
    for label, own in rows.items():
        start = {"weight_std": "calibrated"} if own[0].settings.capsule_layers > 1 else {}
        name, options = own[0].settings.method, assignments(own[0].options | start)
        what = f"the router {name} with {options}" if own[0].settings.has_router else f"the network {name}"
        sentences.append(f"The row {label} is {what}.")
    return " ".join([*sentences, _tuning(arms)])


def _settings(arms: Sequence[Arm]) -> Mapping[str, Any]:
    """Of one data set's arms, but for what is chosen for each."""
    arm = min(arms, key=lambda arm: (not arm.settings.has_router, len(arm.conditions)))
    apart = (*_NAMED_APART, arm.tuning and arm.tuning.setting)
    has_momentum = "momentum" in arm.settings.extension("optimiser").declared("takes", ())
    idle = [name for name in CHOICES if not arm.settings.takes(name)] + ([] if has_momentum else ["momentum"])
    return {name: arm.value_of(name) for name in CHOICES if name not in (*apart, *idle)}


def _tuning(arms: Sequence[Arm]) -> str:
    if not (tuned := {arm: arm.tuning for arm in arms if arm.tuning}):
        return "Nothing was tuned: all routers share these settings."
    name, _, is_search, *_ = next(iter(tuned.values()))

    def chosen(arm: Arm) -> str:
        source = f", from the search with {assignments(tuned[arm].proxy)}" if tuned[arm].proxy else ""
        return f"{arm.label} on {arm.dataset}, {typed(arm.value_of(name))} (of {len(tuned[arm].scores)}{source})"

    how = (
        f"Each router's learning rate was chosen by validation accuracy on a seed kept for tuning, from three rates a "
        f"factor of {RATIO} apart, and more while the best lay at an edge"
        if is_search
        else f"{name} was chosen for each router by its mean validation accuracy"
    )
    return f"{how}: {'; '.join(map(chosen, tuned))}."


def _data(arms: Sequence[Arm]) -> str:
    def described(arm: Arm) -> str:
        data = arm.done[0].data
        assert data
        sizes = (
            f"{data.train_images:,} training and {data.test_images or data.independent_test_images or 0:,} test images"
        )
        return f"{arm.dataset}, {len(data.classes)} classes, {sizes} of {'x'.join(map(str, data.image))}"

    return f"Data: {_distinct(map(described, arms))}."


def _environment(arms: Sequence[Arm]) -> str:
    found = [record.environment for arm in arms for record in arm.done if record.environment]
    code = (
        " ".join(filter(None, (f"capsbench {e.code.get('version', '')}".strip(), e.code.get("commit")))) for e in found
    )
    libraries = (f"{name} {version}" for e in found for name, version in e.libraries.items())
    kernels = _distinct(name for arm in arms for record in arm.done for name in record.execution.kernels)
    software = "; ".join(filter(None, (_distinct(code), _distinct(libraries))))
    return (
        f"Software: {software}. Hardware: {_distinct(e.hardware.label for e in found)}. Kernels: {kernels or 'torch'}."
    )


def _distinct(texts: Iterable[str]) -> str:
    return "; ".join(sorted(set(texts)))
