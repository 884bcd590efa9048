"""A methods section in prose, written from the records."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from capsbench.console import counted, listed
from capsbench.records.tuning import RATIO
from capsbench.report.verdicts import rule_note
from capsbench.settings.definition import CHOICES, DECAY, DECAY_STEPS, WARM_UP
from capsbench.settings.wording import assignments, qualified, typed
from capsbench.verdicts.arms import Arm, group
from capsbench.verdicts.studies import JudgedStudy

OPTIMISERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD"}
STANDARDISED = {"dataset": "standardised over the training set", "image": "standardised one by one"}


def methods(study: JudgedStudy) -> list[str]:
    """One paragraph that a paper can take, and one that names every setting."""
    if not (arms := [arm for arm in study.arms if arm.done]):
        return []
    plainest = [
        min(own, key=lambda arm: (not arm.settings.has_router, len(arm.conditions)))
        for own in group(arms, lambda arm: arm.dataset).values()
    ]
    seeds = " or ".join(map(str, sorted({len(arm.done) for arm in arms})))
    sentences = [
        f"We compared {listed(list(dict.fromkeys(arm.label for arm in arms)))}.",
        *(sentence for part in (_network, _data, _training) for sentence in _on_each(plainest, part)),
        *_tuning(arms),
        *(f"For each router, {name} was chosen by its mean validation accuracy." for name in arms[0].selected),
        f"Each was trained with {seeds} seed{'' if seeds == '1' else 's'}. At a given seed, all share the split, the "
        "order of the batches, the augmentation and the starting weights of their common layers. The model of the last "
        "step was scored, so the test set chose nothing.",
        "Differences in test accuracy were judged by two-sided tests at the 5% level, with Holm's correction over the "
        "comparisons on each data set. Two were called equivalent if two one-sided tests, corrected alike, placed "
        f"their difference within {study.statement.margin_text}. {rule_note(study.comparisons)}",
        _environment(arms),
    ]
    return [" ".join(sentences), _every_setting(arms, plainest)]


def _on_each(arms: Sequence[Arm], describe: Callable[[Arm], str]) -> list[str]:
    alike = group(arms, describe).items()
    return [f"On {listed([arm.dataset for arm in own])}, {text}." for text, own in alike]


def _network(arm: Arm) -> str:
    settings, model = arm.settings, arm.value_of("model")
    if settings.is_pretrained:
        training = f"fine-tuned at a peak rate of {typed(settings.backbone_lr)}" if settings.backbone_lr else "frozen"
        head = f", each of which a linear layer turned into {counted(settings.types, 'capsule')}" * settings.has_router
        return (
            f"{settings.backbone} (weights {settings.backbone_sha256[:12]}), {training}, saw the images at "
            f"{settings.backbone_size} px and gave layer-normalised tokens{head}"
        )
    if not settings.takes("types"):
        return (
            "the network was one routed layer on the given capsules"
            if settings.has_router
            else f"the network was {model}"
        )
    parts = [counted(settings.channels, "channel"), f"{counted(settings.types, 'type')} of primary capsule"]
    parts += [counted(settings.capsule_layers, "routed layer")] if settings.has_router else []
    parts += [f"the backbone {arm.value_of('backbone')}"] if "backbone" in arm.conditions else []
    name = "the CapsNet of Sabour et al." if model == "capsnet" else model
    return f"the network was {name}, with {listed(parts)}"


def _data(arm: Arm) -> str:
    settings, data = arm.settings, arm.done[0].data
    assert data
    counts = f"{data.train_images:,} training and {data.test_images or data.independent_test_images or 0:,} test"
    if settings.input == "capsules":
        classes = f"{data.objects} of {len(data.classes)} classes"
        worlds = ", in a world that each seed drew for itself" if settings.redraw else ""
        return f"there were {counts} scenes of {data.image[1]} capsules, each with {classes}{worlds}"
    changes = {
        f"cropped to {settings.crop} px": settings.crop,
        f"shifted by up to {settings.shift} px": settings.shift,
        "drawn equally often from each class": settings.balance,
        "mirrored at random": settings.flip,
        "varied in brightness and contrast": settings.jitter,
        STANDARDISED.get(settings.standardise, ""): settings.standardise in STANDARDISED,
    }
    treated = listed([change for change, is_made in changes.items() if is_made])
    images = f"there were {counts} images of {len(data.classes)} classes at {data.image[1]}×{data.image[2]} px"
    images += f", each a scene of {settings.scenes} overlapping photographs" if settings.scenes else ""
    return f"{images}, which in training were {treated}" if treated else images


def _training(arm: Arm) -> str:
    settings, optimiser = arm.settings, arm.value_of("optimiser")
    loss = f"the {arm.value_of('loss')} loss"
    loss += " (or the one that tuning chose)" if arm.tuning and "loss" in arm.tuning.tuned else ""
    loss += " on a learned read-out" if settings.read_out == "learned" else ""
    loss += (
        f" plus {typed(settings.recon_weight)} times a decoder's summed squared error" if settings.has_decoder else ""
    )
    decay = f" with a weight decay of {typed(settings.weight_decay)}" if settings.weight_decay else ""
    rate = f"rose linearly over the first {WARM_UP:.0%} of the steps and then fell to zero along a cosine"
    if settings.schedule == "exponential":
        rate = f"fell by a factor of {DECAY} every {DECAY_STEPS:,} steps, with no warm-up"
    return (
        f"{OPTIMISERS.get(optimiser, optimiser)}{decay} minimised {loss} for {arm.done[0].total_steps:,} steps at a "
        f"batch size of {settings.batch_size}, in {settings.precision}, and the learning rate {rate}"
    )


def _tuning(arms: Sequence[Arm]) -> Iterator[str]:
    if not any(arm.tuning for arm in arms):
        yield f"No rate was tuned, and the peak learning rate was {_distinct(typed(arm.settings.lr) for arm in arms)}."
    if not (tunings := [arm.tuning for arm in arms if arm.tuning and arm.is_searched]):
        return
    proxies = _distinct(assignments(tuning.proxy) for tuning in tunings if tuning.proxy)
    rates = f"three peak learning rates a factor of {RATIO} apart"
    how = f"from {rates}, and from more while the best lay at an edge"
    if tunings[0].trials:
        how = (
            f"in {_distinct(str(tuning.trials) for tuning in tunings)} trials: {rates}, then each other loss and "
            "option that it allows at the best point so far, and then the rates nearest to the best"
        )
    within = " within each fold" if arms[0].settings.folds and not tunings[0].is_across_folds else ""
    yield f"Each was tuned{within} on validation images, at a seed that was kept for that, {how}."
    if proxies:
        yield f"Some searches ran with {proxies}."


def _environment(arms: Sequence[Arm]) -> str:
    found = [record.environment for arm in arms for record in arm.done if record.environment]
    versions = _distinct(environment.code.get("version", "unknown") for environment in found)
    torches = _distinct(environment.libraries.get("torch", "unknown") for environment in found)
    hardware = _distinct(environment.hardware.name for environment in found)
    return f"The runs were made with capsbench {versions} and torch {torches}, on {hardware}."


def _every_setting(arms: Sequence[Arm], plainest: Sequence[Arm]) -> str:
    def settings(arm: Arm) -> str:
        apart = ["router", "dataset", "preset", "seed", "exact_labels", arm.tuning and "lr", *arm.selected]
        apart += [] if "momentum" in arm.settings.extension("optimiser").declared("takes", ()) else ["momentum"]
        apart += [] if arm.settings.is_pretrained else ["backbone_size", "backbone_lr"]
        return assignments({n: arm.value_of(n) for n in CHOICES if n not in apart and arm.settings.takes(n)})

    sentences = ["In full.", *_on_each(plainest, settings)]
    for label, own in group(arms, lambda arm: arm.label).items():
        start = {"weight_std": "calibrated"} if own[0].settings.capsule_layers > 1 else {}
        chosen = [f"{_chosen(arm)} on {arm.dataset}" for arm in own if arm.tuning or arm.selected]
        if facts := ", ".join(filter(None, [assignments(own[0].options | start), *chosen])):
            sentences.append(f"For {label}: {facts}.")
    records = [record for arm in arms for record in arm.done]
    found = [record.environment for record in records if record.environment]
    sources = {
        "Commits": (environment.code.get("commit", "unknown") for environment in found),
        "Libraries": (f"{name} {version}" for e in found for name, version in e.libraries.items()),
        "Hardware": (environment.hardware.label for environment in found),
        "Kernels": (name for record in records for name in record.execution.kernels or ["torch"]),
    }
    return " ".join([*sentences, *(f"{name}: {'; '.join(sorted(set(own)))}." for name, own in sources.items())])


def _chosen(arm: Arm) -> str:
    names = [*(["lr"] if arm.tuning else []), *arm.selected]
    return qualified(assignments({name: arm.value_of(name) for name in names}), arm.tuning.chosen if arm.tuning else {})


def _distinct(texts: Iterable[str]) -> str:
    return listed(sorted(set(texts)))
