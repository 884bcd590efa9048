"""The statistics behind the verdicts, as small functions of numbers."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import nctdtrinc, stdtr, stdtrit  # of the t distributions. scipy.stats takes a second to import.

ALPHA, POWER, LEAST_SEEDS, MOST_SEEDS = 0.05, 0.8, 3, 1000
BETTER, WORSE, NEGLIGIBLE, EQUIVALENT, UNDECIDED = "better", "worse", "negligible", "equivalent", "undecided"


class Estimate(NamedTuple):
    """A weighted sum of the means of independent samples, as in Welch's test."""

    mean: float
    variances: tuple[float, ...]  # of each sample's term
    sizes: tuple[int, ...]
    lasting: float = 0  # the variance that more seeds do not shrink: the test set's own

    @classmethod
    def of(cls, sample: Sequence[float], resolution: float = 0) -> "Estimate":
        """Accuracies move in steps of one test image, so a few seeds can agree by chance. No spread is under a step."""
        spread = max(_variance(sample) if sample[1:] else 0, resolution**2)
        return cls(fmean(sample or [0]), (spread / max(len(sample), 1),), (len(sample),))

    @property
    def seeds(self) -> int:
        return min(self.sizes)

    @property
    def error(self) -> float:
        return math.sqrt(sum(self.variances) + self.lasting)

    @property
    def freedom(self) -> int:
        """Welch's, rounded down; or the smallest sample's, if sizes differ. Otherwise false verdicts pass 5%."""
        least, spread = max(self.seeds - 1, 1), sum(own**2 for own in self.variances)
        return int(self.error**4 / spread * least + 1e-9) if spread and len(set(self.sizes)) == 1 else least

    @property
    def interval(self) -> tuple[float, float]:
        """95%, uncorrected."""
        reach = _critical(self.freedom, ALPHA) * self.error
        return self.mean - reach, self.mean + reach


class Verdict(NamedTuple):
    word: str
    p: float  # that there is no difference, after Holm's correction
    detectable: float  # the true difference that these seeds would find 80% of the time
    seeds_to_decide: int | None  # if it is undecided

    @property
    def is_real(self) -> bool:
        return self.word in (BETTER, WORSE, NEGLIGIBLE)


def weighted_sum(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    terms = list(zip(estimates, weights, strict=True))
    return Estimate(
        sum(weight * own.mean for own, weight in terms),
        tuple(weight**2 * part for own, weight in terms for part in own.variances),
        tuple(size for own in estimates for size in own.sizes),
        sum(weight**2 * own.lasting for own, weight in terms),
    )


def image_variance(rights: Sequence[np.ndarray], weights: Sequence[float]) -> float:
    """Of a contrast, from one test image to the next, were there endless seeds. Each array is [seeds, images].

    With few seeds their luck on each image adds to that variance, and their own spread has counted it already.
    """
    terms = list(zip(rights, weights, strict=True))
    contrast = np.sum([weight * right.mean(0) for right, weight in terms], axis=0)
    luck = sum(weight**2 * right.var(0, ddof=1).mean() / len(right) for right, weight in terms)
    return max(0.0, float(contrast.var() - luck))


def judge(family: Sequence[Estimate], margin: float) -> list[Verdict | None]:
    """A verdict for each. One with too few seeds has none, and still counts in the correction."""
    means, errors, freedoms, seeds = np.array([(own.mean, own.error, own.freedom, own.seeds) for own in family]).T
    p_different, p_equivalent = p_values(means, errors, freedoms, margin, seeds >= LEAST_SEEDS)
    strictest = ALPHA / len(family)

    def verdict(own: Estimate, word: str, p: float) -> Verdict:
        needed = _seeds_to_decide(own, margin, strictest) if word == UNDECIDED else None
        return Verdict(str(word), float(p), _detectable_t(own.freedom, strictest) * own.error, needed)

    found = zip(family, words(means, p_different, p_equivalent), p_different, strict=True)
    return [verdict(own, word, p) if own.seeds >= LEAST_SEEDS else None for own, word, p in found]


def p_values(
    means: np.ndarray, errors: np.ndarray, freedoms: np.ndarray, margin: float, is_tested: np.ndarray
) -> list[np.ndarray]:
    """Of a t-test, and of two one-sided tests against the margin. The last axis is Holm's family."""
    different = 2 * stdtr(freedoms, -abs(means) / errors)
    equivalent = stdtr(freedoms, (abs(means) - margin) / errors)
    return [holm(np.where(is_tested, p, 1)) for p in (different, equivalent)]


def words(means: np.ndarray, p_different: np.ndarray, p_equivalent: np.ndarray) -> np.ndarray:
    is_real, is_small = p_different < ALPHA, p_equivalent < ALPHA
    cases = {NEGLIGIBLE: is_real & is_small, BETTER: is_real & (means > 0), WORSE: is_real, EQUIVALENT: is_small}
    return np.select(list(cases.values()), list(cases), UNDECIDED)


def holm(p_values: np.ndarray) -> np.ndarray:
    """statsmodels has this too, but collects the garbage of the whole process at each call."""
    order = p_values.argsort(axis=-1)
    stepped = np.take_along_axis(p_values, order, -1) * np.arange(order.shape[-1], 0, -1)
    return np.take_along_axis(np.maximum.accumulate(stepped, axis=-1).clip(max=1), order.argsort(axis=-1), -1)


def against_published(ours: Sequence[float], mean: float, spread: float | None, trials: int) -> Estimate:
    """Our mean less a published one. Without a published spread, theirs is one run with our spread."""
    own = Estimate.of(ours)
    if spread is None:
        return Estimate(own.mean - mean, (_variance(ours) * (1 + 1 / len(ours)),), own.sizes)
    return weighted_sum([own, Estimate(mean, (spread**2 / trials,), (trials,))], [1, -1])


def _seeds_to_decide(estimate: Estimate, margin: float, alpha: float) -> int:
    """Were the true difference and spreads the observed ones: until some verdict would come 80% of the time."""

    def is_enough(seeds: int) -> bool:
        error = math.sqrt(spread / seeds + estimate.lasting)
        freedom = estimate.freedom * (seeds - 1) / (estimate.seeds - 1)
        # A mean is undecided if its size lies between these.
        least, most = max(0, margin - _critical(freedom, 2 * alpha) * error), _critical(freedom, alpha) * error
        centres = estimate.mean, -estimate.mean
        undecided = sum(stdtr(freedom, (most - own) / error) - stdtr(freedom, (least - own) / error) for own in centres)
        return bool(undecided <= 1 - POWER)

    spread = float(np.dot(estimate.variances, estimate.sizes))
    return bisect_left(range(MOST_SEEDS), True, lo=min(estimate.seeds + 1, MOST_SEEDS), key=is_enough)


def _variance(sample: Sequence[float]) -> float:
    mean = fmean(sample)
    return math.fsum((value - mean) ** 2 for value in sample) / (len(sample) - 1)


@cache
def _critical(freedom: float, alpha: float) -> float:
    return -float(stdtrit(freedom, alpha / 2))


@cache
def _detectable_t(freedom: int, alpha: float) -> float:
    return float(nctdtrinc(freedom, 1 - POWER, _critical(freedom, alpha)))
