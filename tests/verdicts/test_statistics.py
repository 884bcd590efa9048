import numpy as np
import pytest
from scipy import stats

from capsbench.report.claims import FIGURES, rule
from capsbench.verdicts.statistics import holm, judge, p_values, sampling_error, welch_interval, words


def test_verdicts_by_hand():
    # Means 2, -20 and 0, each with a standard error of 1 / sqrt(3); t(0.975, 2) is 4.303.
    small, large, none = judge([[1, 2, 3], [-19, -20, -21], [-1, 0, 1]], resolution=0.01, margin=0.5)
    assert small.interval == pytest.approx((2 - 2.484, 2 + 2.484), abs=1e-3)
    assert [small.word, large.word, none.word] == ["undecided", "worse", "undecided"]
    raw = [stats.ttest_1samp(values, 0).pvalue for values in ([1, 2, 3], [-19, -20, -21])]
    assert [small.p, large.p, none.p] == pytest.approx([2 * raw[0], 3 * raw[1], 1])
    assert not judge([[0.01] * 3], 0.01, margin=0.005)[0].is_real  # one image each, thrice, is no proof


def test_equivalence_takes_the_whole_90_percent_interval_inside_the_margin():
    reach = 2.920 / 3**0.5  # t(0.95, 2)
    for mean, inside, outside in ((0.5, "equivalent", "undecided"), (20, "negligible", "better")):
        found = [judge([[mean - 1, mean, mean + 1]], 0.01, mean + reach + room)[0].word for room in (0.01, -0.01)]
        assert found == [inside, outside]


def test_a_comparison_that_lacks_its_runs_still_counts_in_the_correction():
    (alone,), (first, second) = judge([[9, 10, 11]], 0.01, 0.5), judge([[9, 10, 11], [1]], 0.01, 0.5)
    assert second is None and first.p == pytest.approx(2 * alone.p)
    assert holm(np.array([[0.01, 0.04, 0.03], [0.5, 0.2, 0.9]])).tolist() == [
        pytest.approx(row) for row in ([0.03, 0.06, 0.06], [1, 0.6, 1])
    ]


def simulated(gaps, seeds, images, trials=20_000, margin=0.005):
    """The verdicts [trials, routers] against a baseline, for routers whose true gaps are known."""
    generator = np.random.default_rng(0)
    luck = generator.normal(0, 0.005, (trials, 1, seeds))  # a seed's batches help all routers alike
    accuracy = generator.binomial(images, 0.9 + np.array([0, *gaps])[:, None] + luck) / images
    differences = accuracy[:, 1:] - accuracy[:, :1]
    means, spreads = differences.mean(2), differences.std(2, ddof=1).clip(min=1 / images)
    found = words(means, *p_values(means, spreads, np.full(len(gaps), seeds), margin))
    assert [verdict.word for verdict in judge(differences[0].tolist(), 1 / images, margin)] == found[0].tolist()
    return found


@pytest.mark.parametrize("gaps", [(0, 0, 0), (0.005, 0.005, -0.005), (0, 0.005, 0.03), (0,), (0.005,)], ids=str)
@pytest.mark.parametrize(("seeds", "images"), [(3, 100), (3, 10_000), (5, 10_000), (20, 100_000)])
def test_false_verdicts_come_at_most_one_time_in_twenty(gaps, seeds, images):
    found, gaps = simulated(gaps, seeds, images), np.array(gaps)
    false_gaps = ((found == "better") & (gaps <= 0)) | ((found == "worse") & (gaps >= 0))
    false_gaps |= (found == "negligible") & (gaps == 0)
    false_ties = np.isin(found, ["equivalent", "negligible"]) & (abs(gaps) >= 0.005)
    most = stats.binom.ppf(0.999, len(found), 0.05)  # 5%, up to the simulation's own noise
    assert false_gaps.any(1).sum() <= most and false_ties.any(1).sum() <= most  # anywhere in the family
    assert (false_gaps | false_ties).sum(0).max() <= most  # for each router, of either kind


@pytest.mark.parametrize("gap", [0, 0.002, 0.006])
def test_the_seeds_that_are_said_to_decide_do_so_about_four_times_in_five(gap):
    spread = (2 * 0.9 * 0.1 / 2000) ** 0.5
    (verdict,) = judge([[gap - spread, gap, gap + spread]], 1 / 2000, 0.005)
    decided = simulated([gap], verdict.seeds_to_decide, 2000, trials=2000) != "undecided"
    assert verdict.word == "undecided" and 0.75 < decided.mean() < 0.87


def test_the_detectable_difference_is_detected_four_times_in_five():
    noise = np.random.default_rng(0).normal(size=(1500, 5))
    detectable = judge([noise[0] / noise[0].std(ddof=1)], 1e-9, 0.1)[0].detectable
    assert np.mean([judge([row + detectable], 1e-9, 0.1)[0].word == "better" for row in noise]) == pytest.approx(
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
    assert rule(errors, next(claim for claim in FIGURES if claim.error == 0.25)) == verdict
