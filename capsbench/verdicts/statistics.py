"""The statistics behind the verdicts, as small functions of numbers."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

ALPHA, POWER, LEAST_PAIRS, MOST_SEEDS = 0.05, 0.8, 3, 1000
BETTER, WORSE, NEGLIGIBLE, EQUIVALENT, UNDECIDED = "better", "worse", "negligible", "equivalent", "undecided"


class Verdict(NamedTuple):
    word: str
    difference: float
    interval: tuple[float, float]  # 95%, for this comparison alone
    p: float  # that there is no difference, after Holm's correction
    detectable: float  # the true difference that these seeds would find 80% of the time
    seeds_to_decide: int | None  # if it is undecided

    @property
    def is_real(self) -> bool:
        return self.word in (BETTER, WORSE, NEGLIGIBLE)


def judge(
    family: Sequence[Sequence[float]], resolution: float, margin: float, folds: Sequence[int | None] = ()
) -> list[Verdict | None]:
    """A verdict for each list of paired differences. One with too few has none, and still counts in the correction.

    Folds share training images, so the variance of their mean gains a term (Nadeau and Bengio 2003).
    """
    pairs = np.array([len(differences) for differences in family])
    means, spreads = np.array([_moments(differences, resolution) for differences in family]).T
    shared = np.array([1 / (count - 1) if count else 0 for count in folds or [None] * len(family)])
    spreads = spreads * np.sqrt(1 + pairs * shared)
    p_different, p_equivalent = p_values(means, spreads, pairs, margin)
    verdicts: list[Verdict | None] = []
    for n, mean, spread, p, word, has_folds in zip(
        pairs, means, spreads, p_different, words(means, p_different, p_equivalent), shared, strict=True
    ):
        if n < LEAST_PAIRS:
            verdicts.append(None)
            continue
        error, strictest = spread / math.sqrt(n), ALPHA / len(family)
        reach = _critical(n - 1, ALPHA) * error
        detectable = _detectable_t(n - 1, strictest) * error
        seeds_help = word == UNDECIDED and not has_folds
        needed = max(n + 1, _seeds_to_decide(mean, spread, margin, strictest)) if seeds_help else None
        interval = float(mean - reach), float(mean + reach)
        verdicts.append(Verdict(str(word), float(mean), interval, float(p), detectable, needed and int(needed)))
    return verdicts


def p_values(means: np.ndarray, spreads: np.ndarray, pairs: np.ndarray, margin: float) -> list[np.ndarray]:
    """Of a paired t-test, and of two one-sided tests against the margin. The last axis is Holm's family."""
    errors, freedoms = spreads / np.sqrt(pairs.clip(min=1)), (pairs - 1).clip(min=1)
    different = 2 * stats.t.sf(abs(means) / errors, freedoms)
    equivalent = stats.t.sf((margin - abs(means)) / errors, freedoms)
    return [holm(np.where(pairs < LEAST_PAIRS, 1, p)) for p in (different, equivalent)]


def words(means: np.ndarray, p_different: np.ndarray, p_equivalent: np.ndarray) -> np.ndarray:
    is_real, is_small = p_different < ALPHA, p_equivalent < ALPHA
    cases = {NEGLIGIBLE: is_real & is_small, BETTER: is_real & (means > 0), WORSE: is_real, EQUIVALENT: is_small}
    return np.select(list(cases.values()), list(cases), UNDECIDED)


def holm(p_values: np.ndarray) -> np.ndarray:
    """statsmodels has this too, but collects the garbage of the whole process at each call."""
    order = p_values.argsort(axis=-1)
    stepped = np.take_along_axis(p_values, order, -1) * np.arange(order.shape[-1], 0, -1)
    return np.take_along_axis(np.maximum.accumulate(stepped, axis=-1).clip(max=1), order.argsort(axis=-1), -1)


def paired_interval(differences: Sequence[float], resolution: float) -> tuple[float, float]:
    """95%, uncorrected."""
    mean, spread = _moments(differences, resolution)
    reach = _critical(len(differences) - 1, ALPHA) * spread / math.sqrt(len(differences))
    return mean - reach, mean + reach


def sampling_error(accuracy: float, images: int) -> float:
    """Half the width of the 95% Wilson interval that a finite test set leaves around an accuracy."""
    interval = stats.binomtest(round(accuracy * images), images).proportion_ci(method="wilson")
    return float(interval.high - interval.low) / 2


def welch_interval(ours: Sequence[float], mean: float, spread: float | None, trials: int) -> tuple[float, float]:
    """95%, for our mean less a published one. Without a published spread, theirs is one run with our spread."""
    n, variance = len(ours), stdev(ours) ** 2
    if spread is None:
        total, freedom = variance / n + variance, n - 1.0
    else:
        a, b = variance / n, spread**2 / trials
        total, freedom = a + b, (a + b) ** 2 / (a**2 / (n - 1) + b**2 / (trials - 1))
    reach = _critical(freedom, ALPHA) * math.sqrt(total)
    return fmean(ours) - mean - reach, fmean(ours) - mean + reach


def _moments(differences: Sequence[float], resolution: float) -> tuple[float, float]:
    """Accuracies move in steps of one test image, so a few seeds can agree by chance. No spread is less than a step."""
    spread = stdev(differences) if len(differences) > 1 else 0
    return fmean(differences) if len(differences) else 0, max(spread, resolution)


def _seeds_to_decide(mean: float, spread: float, margin: float, alpha: float) -> int:
    """Were the true difference and spread the observed ones: until some verdict would come 80% of the time."""
    seeds = np.arange(LEAST_PAIRS, MOST_SEEDS + 1)
    error, t = spread / np.sqrt(seeds), stats.t(seeds - 1)
    # A mean is undecided if its size lies between these.
    least, most = (margin - t.isf(alpha) * error).clip(min=0), t.isf(alpha / 2) * error
    undecided = sum(t.cdf((most - centre) / error) - t.cdf((least - centre) / error) for centre in (mean, -mean))
    return int(np.append(seeds[undecided <= 1 - POWER], MOST_SEEDS)[0])


@cache
def _critical(freedom: float, alpha: float) -> float:
    return float(stats.t.isf(alpha / 2, freedom))


@cache
def _detectable_t(freedom: int, alpha: float) -> float:
    critical = _critical(freedom, alpha)
    return optimize.brentq(lambda shift: stats.nct.sf(critical, freedom, shift) - POWER, 0, 2 * critical + 1)
