import numpy as np
import pytest
from scipy import stats

from capsbench.report.claims import CLAIMS, rule
from capsbench.verdicts.statistics import SAME, judge, sampling_error, welch_interval


def test_verdicts_by_hand():
    # Means 2, -20 and 0, each with a standard error of 1 / sqrt(3); t(0.975, 2) is 4.303.
    small, large, none = judge([[1, 2, 3], [-19, -20, -21], [-1, 0, 1]], resolution=0.01)
    assert small.interval == pytest.approx((2 - 2.484, 2 + 2.484), abs=1e-3)
    assert [small.word, large.word, none.word] == [SAME, "worse", SAME]
    raw = [stats.ttest_1samp(values, 0).pvalue for values in ([1, 2, 3], [-19, -20, -21])]
    assert [small.p_holm, large.p_holm, none.p_holm] == pytest.approx([2 * raw[0], 3 * raw[1], 1])
    assert judge([[0.01] * 3], resolution=0.01)[0].word == SAME  # one image each, thrice, is no proof


@pytest.mark.parametrize(("seeds", "images"), [(3, 100), (3, 10_000), (5, 10_000)])
def test_equal_routers_are_called_different_at_most_one_time_in_twenty(seeds, images):
    generator, trials = np.random.default_rng(0), 20_000
    luck = generator.normal(0, 0.005, (trials, 1, seeds))  # a seed's batches help all routers alike
    accuracy = generator.binomial(images, 0.9 + luck, (trials, 4, seeds)) / images
    families = (accuracy[:, 1:] - accuracy[:, :1]).tolist()
    alarms = sum(any(verdict.word != SAME for verdict in judge(family, 1 / images)) for family in families)
    assert alarms <= stats.binom.ppf(0.99, trials, 0.05)  # 5%, up to the simulation's own noise


def test_the_detectable_difference_is_detected_four_times_in_five():
    noise = np.random.default_rng(0).normal(size=(1500, 5))
    detectable = judge([noise[0] / noise[0].std(ddof=1)], 1e-9)[0].detectable
    assert np.mean([judge([row + detectable], 1e-9)[0].word == "better" for row in noise]) == pytest.approx(
        0.8, abs=0.03
    )


def test_sampling_error_and_welch():
    assert sampling_error(0.5, 10_000) == pytest.approx(0.0098, abs=1e-5) and sampling_error(1, 100) > 0
    ours, theirs = [1, 2, 4, 5], [0, 1, 2]
    assert welch_interval(ours, 1, 1, 3) == pytest.approx(
        stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    )


@pytest.mark.parametrize(
    ("errors", "verdict"),
    [
        ([0.25], "inconclusive"),
        ([0.24, 0.25, 0.27], "reproduced"),
        ([0.34, 0.35, 0.36], "not reproduced: ours is worse"),
        ([0.14, 0.15, 0.16], "not reproduced: ours is better"),
        ([0.1, 0.25, 0.5], "inconclusive"),
    ],
)
def test_the_rule_for_claims(errors, verdict):
    assert rule(errors, next(claim for claim in CLAIMS if claim.error == 0.25)) == verdict
