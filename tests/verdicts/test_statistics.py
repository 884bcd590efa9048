import numpy as np
import pytest
from scipy import stats

from capsbench.report.claims import FIGURES, rule
from capsbench.verdicts.statistics import (
    Estimate,
    against_published,
    holm,
    image_variance,
    judge,
    p_values,
    weighted_sum,
    words,
)


def welch(ours, theirs, resolution=0):
    return weighted_sum([Estimate.of(list(side), resolution) for side in (ours, theirs)], [1, -1])


def test_verdicts_by_hand():
    # Means 2, -20 and 0, each with a standard error of 1 / sqrt(3); t(0.975, 2) is 4.303.
    family = [Estimate.of(sample) for sample in ([1, 2, 3], [-19, -20, -21], [-1, 0, 1])]
    small, large, none = judge(family, margin=0.5)
    assert family[0].interval == pytest.approx((2 - 2.484, 2 + 2.484), abs=1e-3)
    assert [small.word, large.word, none.word] == ["undecided", "worse", "undecided"]
    raw = [stats.ttest_1samp(values, 0).pvalue for values in ([1, 2, 3], [-19, -20, -21])]
    assert [small.p, large.p, none.p] == pytest.approx([2 * raw[0], 3 * raw[1], 1])
    assert not judge([welch([0.01] * 3, [0] * 3, 0.01)], margin=0.005)[0].is_real  # one image, thrice, is no proof


def test_welchs_test_is_scipys_with_whole_degrees_of_freedom():
    ours, theirs = [1, 2, 4, 5, 9], [0, 1, 2, 2, 3]
    found, expected = welch(ours, theirs), stats.ttest_ind(ours, theirs, equal_var=False)
    assert (found.mean / found.error, found.freedom) == (pytest.approx(expected.statistic), int(expected.df))
    assert welch(ours, theirs[:3]).freedom == 2


def test_equivalence_takes_the_whole_90_percent_interval_inside_the_margin():
    reach = 2.920 / 3**0.5  # t(0.95, 2)
    for mean, inside, outside in ((0.5, "equivalent", "undecided"), (20, "negligible", "better")):
        family = [Estimate.of([mean - 1, mean, mean + 1])]
        assert [judge(family, mean + reach + room)[0].word for room in (0.01, -0.01)] == [inside, outside]


def test_a_comparison_that_lacks_its_runs_still_counts_in_the_correction():
    whole = Estimate.of([9, 10, 11])
    (alone,), (first, second) = judge([whole], 0.5), judge([whole, Estimate.of([1], 0.1)], 0.5)
    assert second is None and first.p == pytest.approx(2 * alone.p)
    assert holm(np.array([[0.01, 0.04, 0.03], [0.5, 0.2, 0.9]])).tolist() == [
        pytest.approx(row) for row in ([0.03, 0.06, 0.06], [1, 0.6, 1])
    ]


def verdicts_on(families, margin):
    """[trials, routers], all at once."""
    means, errors, freedoms = np.array([[(e.mean, e.error, e.freedom) for e in own] for own in families]).transpose(
        2, 0, 1
    )
    found = words(means, *p_values(means, errors, freedoms, margin, np.array(True)))
    assert [verdict.word for verdict in judge(families[0], margin)] == found[0].tolist()
    return found


def simulated(gaps, seeds, ratio, trials, spread=0.003):
    """Against a baseline, for routers whose true gaps are known, and whose seeds spread `ratio` times as far."""
    noise = np.random.default_rng(0).normal(0, spread, (trials, 1 + len(gaps), max(seeds)))
    theirs, ours = noise[:, 0, : seeds[1]], np.array(gaps)[:, None] + ratio * noise[:, 1:, : seeds[0]]

    def estimates(samples):
        count = samples.shape[-1]
        moments = zip(samples.mean(-1).flat, (samples.var(-1, ddof=1) / count).flat, strict=True)
        return np.array([[Estimate(mean, (variance,), (count,)), None] for mean, variance in moments], object)[:, 0]

    rows = zip(estimates(ours).reshape(trials, -1), estimates(theirs), strict=True)
    return verdicts_on([[weighted_sum([own, base], [1, -1]) for own in row] for row, base in rows], 0.005)


@pytest.mark.parametrize("gaps", [(0, 0, 0), (0, 0.005, 0.03), (0,), (0.005,)], ids=str)
@pytest.mark.parametrize(("seeds", "ratio"), [((3, 3), 1), ((3, 3), 5), ((5, 5), 0.02), ((5, 5), 4), ((3, 10), 3)])
def test_false_verdicts_come_at_most_one_time_in_twenty_with_unequal_spreads(gaps, seeds, ratio):
    found, gaps = simulated(gaps, seeds, ratio, 8000), np.array(gaps)
    false_gaps = ((found == "better") & (gaps <= 0)) | ((found == "worse") & (gaps >= 0))
    false_gaps |= (found == "negligible") & (gaps == 0)
    false_ties = np.isin(found, ["equivalent", "negligible"]) & (abs(gaps) >= 0.005)
    most = stats.binom.ppf(0.999, len(found), 0.05)  # 5%, up to the simulation's own noise
    assert false_gaps.any(1).sum() <= most and false_ties.any(1).sum() <= most  # anywhere in the family


def test_routers_that_differ_only_on_these_test_images_are_seldom_told_apart():
    """Each is sure of other images, and both are equally good on endless ones."""
    random, by_seeds, with_images = np.random.default_rng(0), [], []
    for _ in range(1000):
        rights = random.random((2, 5, 500)) < random.choice([0.02, 0.98], (2, 1, 500), p=[0.1, 0.9])
        by_seeds.append([found := welch(*rights.mean(2))])
        with_images.append([found._replace(lasting=image_variance(rights, [1, -1]) / 500)])
    shares = [np.isin(verdicts_on(own, 0.005), ["better", "worse"]).mean() for own in (by_seeds, with_images)]
    assert shares[0] > 0.5 and 0.03 < shares[1] < 0.07


@pytest.mark.parametrize("gap", [0, 0.002, 0.006])
def test_the_seeds_that_are_said_to_decide_do_so_about_four_times_in_five(gap):
    (verdict,) = judge([welch([gap - 0.007, gap, gap + 0.007], [-0.007, 0, 0.007])], 0.005)
    decided = simulated([gap], (verdict.seeds_to_decide,) * 2, 1, 2000, spread=0.007) != "undecided"
    assert verdict.word == "undecided" and 0.75 < decided.mean() < 0.87


def test_the_detectable_difference_is_detected_four_times_in_five():
    sample = np.array([-1, -1, 0, 1, 1]) * 0.003
    detectable = judge([welch(sample, sample)], 0.005)[0].detectable
    assert (simulated([detectable], (5, 5), 1, 2000) == "better").mean() == pytest.approx(0.8, abs=0.05)


def test_a_published_figure_counts_with_its_own_spread_or_else_with_ours():
    assert against_published([1, 2, 4], 1, 1, 3).interval == pytest.approx(welch([1, 2, 4], [0, 1, 2]).interval)
    assert against_published([1, 2, 3], 1, None, 3).error == pytest.approx((1 / 3 + 1) ** 0.5)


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
    assert rule(errors, next(claim for claim in FIGURES if claim.error == 0.25)) == verdict
