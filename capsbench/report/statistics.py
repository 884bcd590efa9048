"""The statistics behind the verdicts, as small functions of numbers."""

import math
from collections.abc import Sequence
from functools import cache
from statistics import fmean, stdev
from typing import NamedTuple

import numpy as np
from scipy import optimize, stats

ALPHA, POWER, LEAST_PAIRS = 0.05, 0.8, 3
BETTER, WORSE, SAME = "better", "worse", "no detectable difference"


class Verdict(NamedTuple):
    word: str
    difference: float
    interval: tuple[float, float]  # 95%, for this comparison alone
    p_holm: float
    detectable: float  # the true difference that these seeds would find 80% of the time


def judge(family: Sequence[Sequence[float]], resolution: float) -> list[Verdict]:
    """Paired t-tests on each list of differences, with Holm's correction over the lists.

    Accuracies move in steps of one test image, `resolution`, so a few seeds can agree exactly by
    chance. The spread is therefore never taken as less than one step.
    """
    means = [fmean(differences) for differences in family]
    errors = [max(stdev(differences), resolution) / math.sqrt(len(differences)) for differences in family]
    freedoms = [len(differences) - 1 for differences in family]
    p_values = 2 * stats.t.sf([abs(mean) / error for mean, error in zip(means, errors, strict=True)], freedoms)
    verdicts = []
    for mean, error, freedom, p in zip(means, errors, freedoms, holm(p_values), strict=True):
        reach = _critical(freedom, ALPHA) * error
        word = SAME if p >= ALPHA else BETTER if mean > 0 else WORSE
        detectable = _detectable_t(freedom, ALPHA / len(family)) * error
        verdicts.append(Verdict(word, mean, (mean - reach, mean + reach), float(p), detectable))
    return verdicts


def holm(p_values: np.ndarray) -> np.ndarray:
    """statsmodels has this too, but collects the garbage of the whole process at each call."""
    order = p_values.argsort()
    stepped = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return stepped.clip(max=1)[order.argsort()]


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


@cache
def _critical(freedom: float, alpha: float) -> float:
    return float(stats.t.isf(alpha / 2, freedom))


@cache
def _detectable_t(freedom: int, alpha: float) -> float:
    critical = _critical(freedom, alpha)
    return optimize.brentq(lambda shift: stats.nct.sf(critical, freedom, shift) - POWER, 0, 2 * critical + 1)
