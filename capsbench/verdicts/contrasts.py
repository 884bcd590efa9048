"""A weighted sum of arms' mean scores, with all that makes it uncertain: their seeds, and their test set."""

from collections.abc import Mapping, Sequence

from capsbench.verdicts.arms import Arm
from capsbench.verdicts.statistics import Estimate, image_variance, weighted_sum

Scores = Mapping[int, float]  # by seed


def contrast(arms: Sequence[Arm], weights: Sequence[float]) -> Estimate:
    """Of the verdicts' measure, on the arms' one data set."""
    images = min(arm.test_images for arm in arms)
    found = contrast_of([arm.scores for arm in arms], weights, arms, images)
    if not counts_test_set(arms):
        return found
    return found._replace(lasting=image_variance([arm.rights for arm in arms], weights) / images)


def contrast_of(scores: Sequence[Scores], weights: Sequence[float], arms: Sequence[Arm], images: int) -> Estimate:
    """Of any scores of those arms on so many images, as far as their seeds tell."""
    if not are_paired(arms):
        return weighted_sum([Estimate.of(list(own.values()), 1 / images) for own in scores], weights)
    seeds = sorted(set.intersection(*map(set, scores)))
    found = Estimate.of(
        [sum(w * own[seed] for own, w in zip(scores, weights, strict=True)) for seed in seeds], 1 / images
    )
    folds = arms[0].settings.folds
    # Folds share training images, so the variance of their mean gains a term (Nadeau and Bengio 2003).
    return found._replace(variances=(found.variances[0] * (1 + len(seeds) / (folds - 1)),)) if folds else found


def counts_test_set(arms: Sequence[Arm]) -> bool:
    """Not if each seed has its own, nor if the runs did not keep which of the same images they got right."""
    runs, images = zip(*(arm.rights.shape for arm in arms), strict=True)
    return not are_paired(arms) and min(runs) > 1 and len(set(images)) == 1


def are_paired(arms: Sequence[Arm]) -> bool:
    """Only if a seed fixes the test set, as a fold or a world. Otherwise pairing by seed only costs power."""
    drawn = {(arm.settings.folds, arm.settings.redraw) for arm in arms}
    return len(drawn) == 1 and any(drawn.pop())
