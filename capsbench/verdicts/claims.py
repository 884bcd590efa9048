"""What the papers conclude, as tests that a shorter study can make."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from capsbench.verdicts.arms import Arm, group
from capsbench.verdicts.contrasts import contrast, contrast_of
from capsbench.verdicts.probes import probe_groups
from capsbench.verdicts.statistics import LEAST_SEEDS, UNDECIDED, Estimate
from capsbench.verdicts.studies import JudgedStudy

SUPPORTED, CONTRADICTED = "supported", "contradicted"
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
        "So do capsules with dynamic routing",
        "fashion-mnist",
        {("dynamic", True): 1, (CONTROL, False): -1},
        None,
        "The same claim, for the network of Sabour et al. 2017",
        is_attacked=True,
    ),
}


class Outcome(NamedTuple):
    claim: Claim
    arms: list[Arm]
    estimate: Estimate
    verdict: str


def judge_claims(study: JudgedStudy) -> Iterator[Outcome]:
    """Those that the study names, and has the arms for."""
    plain = [arm for arm in study.arms if not arm.own_options]
    for claim in (CLAIMS[name] for name in study.statement.claims if name in CLAIMS):
        named = (arm for arm in plain if arm.settings.dataset == claim.dataset)
        for version in group(named, lambda arm: arm.dataset).values():
            found = {(arm.settings.method, arm.settings.has_decoder): arm for arm in version}
            if claim.contrast.keys() <= found.keys():
                yield _judge(claim, [found[key] for key in claim.contrast])


def _judge(claim: Claim, arms: list[Arm]) -> Outcome:
    """Supported if the 95% interval of the contrast lies above zero, and contradicted if it lies below."""
    weights = list(claim.contrast.values())
    estimate = (
        contrast_of(_under_attack(arms), weights, arms, ATTACKED_IMAGES)
        if claim.is_attacked
        else contrast(arms, weights)
    )
    if estimate.seeds < LEAST_SEEDS:
        return Outcome(claim, arms, estimate, f"no verdict (under {LEAST_SEEDS} seeds)")
    low, high = estimate.interval
    verdict = SUPPORTED if low > 0 else CONTRADICTED if high < 0 else UNDECIDED
    familiar = [fmean(arm.values("familiar_accuracy").values() or [0]) for arm in arms]
    if max(familiar) - min(familiar) > LIKE_FAMILIAR:
        verdict = f"{UNDECIDED}: familiar accuracies differ by {100 * (max(familiar) - min(familiar)):.2f}"
    elif claim.gap and 100 * high < claim.gap and verdict != CONTRADICTED:
        verdict += ", and less than the authors' gap"
    return Outcome(claim, arms, estimate, verdict)


def _under_attack(arms: Sequence[Arm]) -> list[dict[int, float]]:
    """By the strongest of several attacks, since one alone may fail on a weak network."""
    groups = (own for own in probe_groups(arms) if own.images == ATTACKED_IMAGES and len(own.probes) > 1)
    return attacks.scores(arms, EPSILON) if (attacks := next(groups, None)) else [{} for _ in arms]
