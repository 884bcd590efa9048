"""What the papers conclude, as tests that a shorter study can make."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from capsbench.settings.presets import is_small_network
from capsbench.verdicts.arms import Arm, group
from capsbench.verdicts.contrasts import contrast, contrast_of
from capsbench.verdicts.probes import probe_groups
from capsbench.verdicts.statistics import LEAST_SEEDS, UNDECIDED, Estimate
from capsbench.verdicts.studies import JudgedStudy

SUPPORTED, CONTRADICTED, UNTESTED = "supported", "contradicted", "untested"
CONTROL = "cnn-matched"
LIKE_FAMILIAR = 0.005  # the most that two mean accuracies on familiar digits may differ
EPSILON, ATTACKED_IMAGES = 0.03, 1000


class Claim(NamedTuple):
    text: str
    dataset: str
    contrast: dict[tuple[str, bool], float]  # each arm's weight, by its router and whether it has a decoder
    gap: float | None  # the authors', in points
    source: str
    is_attacked: bool = False


_TABLE_1 = "Sabour et al. 2017: 300,000 steps on MNIST"
CLAIMS = {
    "three-passes": Claim("Three passes beat one", "mnist", {("dynamic", True): 1, ("none", True): -1}, 0.04, _TABLE_1),
    "decoder": Claim(
        "The decoder helps",
        "mnist",
        {("none", True): 0.5, ("none", False): -0.5, ("dynamic", True): 0.5, ("dynamic", False): -0.5},
        0.075,
        _TABLE_1,
    ),
    "decoder-and-routing": Claim(
        "The decoder helps more with routing",
        "mnist",
        {("dynamic", True): 1, ("dynamic", False): -1, ("none", True): -1, ("none", False): 1},
        0.05,
        _TABLE_1,
    ),
    "affine": Claim(
        "Capsules beat a CNN on affine digits, at like familiar accuracy",
        "affnist-synth",
        {("dynamic", True): 1, (CONTROL, False): -1},
        13,
        "Sabour et al. 2017: affNIST, stopped at 99.2% on familiar digits, against a CNN with pooling",
    ),
    "attacks-em": Claim(
        "Capsules with EM routing withstand attacks better than a CNN",
        "fashion-mnist",
        {("em", True): 1, (CONTROL, False): -1},
        None,
        "Hinton et al. 2018: matrix capsules on smallNORB, under FGSM and its iterated form",
        is_attacked=True,
    ),
    "attacks-dynamic": Claim(
        "Capsules with dynamic routing withstand attacks better than a CNN",
        "fashion-mnist",
        {("dynamic", True): 1, (CONTROL, False): -1},
        None,
        "The same claim, for the network of Sabour et al. 2017",
        is_attacked=True,
    ),
}


class Outcome(NamedTuple):
    study: str
    arms: list[Arm]
    estimate: Estimate
    word: str = UNTESTED
    remark: str = ""


def judge_claim(name: str, studies: Sequence[JudgedStudy]) -> list[Outcome]:
    """In each study that names it and has its arms. The one nearest to the paper's comes first, whatever it found."""

    def nearness(outcome: Outcome) -> tuple[int, ...]:
        arm = outcome.arms[0]
        steps = max((record.total_steps for record in arm.done), default=0)
        return outcome.word != UNTESTED, not is_small_network(arm.settings), steps, outcome.estimate.seeds

    claim, outcomes = CLAIMS[name], []
    for study in (study for study in studies if name in study.statement.claims):
        named = (arm for arm in study.arms if arm.settings.dataset == claim.dataset and not arm.own_options)
        for version in group(named, lambda arm: arm.dataset).values():
            found = {(arm.settings.method, arm.settings.has_decoder): arm for arm in version}
            if claim.contrast.keys() <= found.keys():
                outcomes.append(_judge(claim, study.name, [found[key] for key in claim.contrast]))
    return sorted(outcomes, key=nearness, reverse=True)


def _judge(claim: Claim, study: str, arms: list[Arm]) -> Outcome:
    """Supported if the 95% interval of the contrast lies above zero, and contradicted if it lies below."""
    weights = list(claim.contrast.values())
    estimate = (
        contrast_of(_under_attack(arms), weights, arms, ATTACKED_IMAGES)
        if claim.is_attacked
        else contrast(arms, weights)
    )
    if estimate.seeds < LEAST_SEEDS:
        lacking = "attacked by `capsbench evaluate`" if claim.is_attacked else "that have ended"
        return Outcome(study, arms, estimate, remark=f"it needs {LEAST_SEEDS} seeds {lacking}")
    low, high = estimate.interval
    word, remark = SUPPORTED if low > 0 else CONTRADICTED if high < 0 else UNDECIDED, ""
    familiar = [fmean(arm.values("familiar_accuracy").values() or [0]) for arm in arms]
    if max(familiar) - min(familiar) > LIKE_FAMILIAR:
        word, remark = UNDECIDED, f"familiar accuracies differ by {100 * (max(familiar) - min(familiar)):.2f}"
    elif claim.gap and 100 * high < claim.gap and word != CONTRADICTED:
        remark = "the gap is less than the authors'"
    return Outcome(study, arms, estimate, word, remark)


def _under_attack(arms: Sequence[Arm]) -> list[dict[int, float]]:
    """By the strongest of several attacks, since one alone may fail on a weak network."""
    groups = (own for own in probe_groups(arms) if own.images == ATTACKED_IMAGES and len(own.probes) > 1)
    return attacks.scores(arms, EPSILON) if (attacks := next(groups, None)) else [{} for _ in arms]
