"""The papers' figures and conclusions beside ours, judged by rules that were fixed before the runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

import numpy as np

from capsbench.console import listed
from capsbench.extensions.finding import builtin
from capsbench.records.schema import Record
from capsbench.report.accuracy import losses
from capsbench.report.table import BLANK, Entry, Table, in_points, signed
from capsbench.settings.choices import OPTION
from capsbench.settings.presets import preset_of
from capsbench.settings.wording import matrix_command
from capsbench.verdicts.arms import Arm, group, without
from capsbench.verdicts.claims import (
    ATTACKED_IMAGES,
    CLAIMS,
    CONTRADICTED,
    EPSILON,
    LIKE_FAMILIAR,
    SUPPORTED,
    UNTESTED,
    Claim,
    Outcome,
)
from capsbench.verdicts.statistics import UNDECIDED, against_published

TRIALS, ENSEMBLE = 3, 7
RULE = (
    "The rule: take Welch's 95% interval for our mean error less the published one, from both sides' spread over "
    "seeds; a figure published without a spread counts as one run with ours. Not reproduced: the interval leaves out "
    "zero. Reproduced: it holds zero, and lies within a third of the published error. Inconclusive: it is wider, "
    "or we have one run. Only runs with exactly the stated settings count, and affnist-synth never does."
)

Outcomes = Mapping[str, Sequence[Outcome]]  # by claim
Predictions = Callable[[Record], dict[str, np.ndarray] | None]


@dataclass(frozen=True)
class PublishedFigure:
    name: str
    error: float  # %
    spread: float | None
    method: str
    dataset: str
    preset: str
    differences: str
    changes: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)
    measure: str = "final"  # or "matched", at the mark of familiar accuracy; or "ensemble"
    context: bool = False  # the published figure is of something else, so it gets no verdict

    def fits(self, arm: Arm) -> bool:
        conditions = without(arm.conditions, "precision", "path", "chosen") | {"lr": arm.settings.lr}
        theirs = self.method, self.dataset, {"preset": self.preset, "lr": preset_of(arm.settings)["lr"]} | self.changes
        return (arm.settings.method, arm.settings.dataset, conditions) == theirs and arm.own_options == self.options

    def command(self) -> str:
        choices = {"router" if self.method in builtin("router") else "model": self.method, "dataset": self.dataset}
        options = {OPTION + name: value for name, value in self.options.items()}
        seeds = 2 * ENSEMBLE if self.measure == "ensemble" else TRIALS
        return matrix_command(choices | {"preset": self.preset} | self.changes | options | {"seeds": seeds})


_RECIPE = "The authors' released recipe; the last step's model."
_OUR_CNN = "Our CNN is a smaller one, with the CapsNet's parameter count."
_OUR_EM = "Our EM, schedule and starting weights; one crop at test."
_BARE = {"recon_weight": 0.0}

# Sabour, Frosst and Hinton 2017, except where named.
FIGURES = (
    PublishedFigure("MNIST, 1 pass", 0.34, 0.032, "none", "mnist", "paper", _RECIPE, _BARE),
    PublishedFigure("MNIST, 1 pass, decoder", 0.29, 0.011, "none", "mnist", "paper", _RECIPE),
    PublishedFigure("MNIST, 3 passes", 0.35, 0.036, "dynamic", "mnist", "paper", _RECIPE, _BARE),
    PublishedFigure("MNIST, 3 passes, decoder", 0.25, 0.005, "dynamic", "mnist", "paper", _RECIPE),
    PublishedFigure(
        "MNIST, public reproductions",
        0.35,
        None,
        "dynamic",
        "mnist",
        "standard",
        "They span 0.34 to 0.36, each with its own recipe.",
        context=True,
    ),
    PublishedFigure("MNIST, CNN", 0.39, None, "cnn", "mnist", "standard", f"{_OUR_CNN} Theirs has 35M.", context=True),
    PublishedFigure(
        "affNIST, CapsNet",
        21,
        None,
        "dynamic",
        "affnist",
        "standard",
        "Our schedule; stopped at the first epoch with 99.2% on validation images.",
        measure="matched",
    ),
    PublishedFigure("affNIST, CNN", 34, None, "cnn", "affnist", "standard", _OUR_CNN, measure="matched", context=True),
    PublishedFigure(
        "affNIST, shared W, no routing (Gu and Tresp 2020)",
        6.8,
        None,
        "none",
        "affnist",
        "standard",
        "Our backbone and schedule; the last epoch's model.",
        options={"shared_weights": True},
    ),
    PublishedFigure(
        "CIFAR-10, ensemble of 7",
        10.6,
        None,
        "dynamic",
        "cifar10",
        "paper",
        "Presences are summed; each 7 seeds are one run.",
        measure="ensemble",
    ),
    PublishedFigure(
        "MultiMNIST, CapsNet",
        5.2,
        None,
        "dynamic",
        "multimnist",
        "standard",
        "1.6M training and 100,000 test pairs, far fewer than theirs.",
    ),
    PublishedFigure("MultiMNIST, CNN", 8.1, None, "cnn", "multimnist", "standard", _OUR_CNN, context=True),
    # Hinton, Sabour and Frosst 2018.
    PublishedFigure("smallNORB, small matrix capsules", 2.2, None, "em", "smallnorb", "matrix-small", _OUR_EM),
    PublishedFigure("smallNORB, matrix capsules", 1.8, None, "em", "smallnorb", "matrix", _OUR_EM),
    *(
        PublishedFigure(
            f"smallNORB, {name}", error, None, "em", "smallnorb", "matrix", _OUR_EM, options={"iterations": passes}
        )
        for name, passes, error in (("1 pass", 1, 9.7), ("2 passes", 2, 2.2), ("5 passes", 5, 3.9))
    ),
    *(
        PublishedFigure(
            f"smallNORB, novel {view}s", error, None, "em", f"smallnorb-{view}", "matrix", _OUR_EM, measure="matched"
        )
        for view, error in (("azimuth", 13.5), ("elevation", 12.3))
    ),
    *(
        PublishedFigure(
            f"smallNORB, novel {view}s, CNN",
            error,
            None,
            "cnn",
            f"smallnorb-{view}",
            "standard",
            _OUR_CNN,
            measure="matched",
            context=True,
        )
        for view, error in (("azimuth", 20), ("elevation", 17.8))
    ),
)


def claims_in_brief(outcomes: Outcomes) -> list[str]:
    """A sentence, if any was tested."""
    words = group(outcomes, lambda name: outcomes[name][0].word if outcomes[name] else UNTESTED)
    if words.keys() == {UNTESTED}:
        return []
    parts = []
    for word in (word for word in (SUPPORTED, CONTRADICTED, UNDECIDED, UNTESTED) if word in words):
        texts = [CLAIMS[name].text + _dissent(outcomes[name]) for name in words[word]]
        named = (
            f" ({'; '.join(text[0].lower() + text[1:] for text in texts)})" if word in (SUPPORTED, CONTRADICTED) else ""
        )
        parts.append(f"{len(texts)} {'are' if texts[1:] else 'is'} {word}{named}")
    return [f"Of {len(outcomes)} conclusions of the papers, {listed(parts)}."]


def _dissent(outcomes: Sequence[Outcome]) -> str:
    is_split = {SUPPORTED, CONTRADICTED} <= {outcome.word for outcome in outcomes}
    return ", though a smaller study finds the opposite" if is_split else ""


def conclusions_table(outcomes: Outcomes) -> Table:
    def row(claim: Claim, found: Sequence[Outcome]) -> list[Entry]:
        theirs = Entry(f"{claim.gap:+g}", claim.gap) if claim.gap else Entry("above zero")
        ours, texts = Entry(BLANK), [f"{UNTESTED}: no study here lists it", "", ""]
        for study, (arm, *others), estimate, word, remark in found[:1]:
            mean, length = 100 * estimate.mean, f"{arm.done[0].total_steps:,} steps on " if arm.done else ""
            if word != UNTESTED:
                text = f"{signed(mean)} {in_points(estimate.interval)}, n={estimate.seeds}"
                ours = Entry(text, mean, n=estimate.seeds, arm=arm, against=tuple(others))
            elsewhere = "; ".join(f"{own.word} in {own.study}" for own in found[1:] if own.word != UNTESTED)
            texts = [": ".join(filter(None, (word, remark))), elsewhere, f"{length}{arm.dataset}, in the study {study}"]
        return [Entry(claim.text), theirs, ours, *map(Entry, texts), Entry(claim.source)]

    rows = [row(CLAIMS[name], found) for name, found in outcomes.items()]
    rule = (
        "The rule: take the contrast's uncorrected 95% interval, as for a verdict. Supported: it lies above zero. "
        "Contradicted: it lies below. Undecided: it holds zero. The affine claim is also undecided unless the mean "
        f"familiar accuracies lie within {100 * LIKE_FAMILIAR:g} points. Attacks: the strongest of several, "
        f"alike on both sides, at an epsilon of {EPSILON} on {ATTACKED_IMAGES:,} images. The CNN is cnn-matched. "
        "Where several studies test a claim, the one with the larger network, more steps and more seeds decides."
    )
    columns = ["Conclusion", "Authors' gap", "Ours", "Verdict", "In other studies", "Our runs", "Theirs"]
    return Table("conclusions", "The papers' conclusions (points of accuracy)", columns, rows, 1, [rule])


def claims_table(arms: Sequence[Arm], predictions: Predictions) -> Table:
    columns = ["Claim", "Published", "Ours", "Verdict", "Protocol"]
    rows = [_row(claim, arms, predictions) for claim in FIGURES]
    return Table("claims", "Published claims (test error, %)", columns, rows, labels=1, notes=[RULE])


def commands_table(arms: Sequence[Arm]) -> Table:
    unrun = (claim for claim in FIGURES if not any(claim.fits(arm) and arm.runs for arm in arms))
    rows = [[Entry(claim.name), Entry(claim.command())] for claim in unrun]
    return Table("claims-commands", "What would test those error rates", ["What", "Command"], rows, labels=2)


def rule(errors: Sequence[float], claim: PublishedFigure) -> str:
    if len(errors) < 2:
        return "inconclusive"
    low, high = against_published(errors, claim.error, claim.spread, TRIALS).interval
    if low == high:  # no spread on either side, so nothing to judge by
        return "inconclusive"
    if low > 0 or high < 0:
        return f"not reproduced: ours is {'worse' if low > 0 else 'better'}"
    return "reproduced" if max(-low, high) <= claim.error / 3 else "inconclusive"


def _row(claim: PublishedFigure, arms: Sequence[Arm], predictions: Predictions) -> list[Entry]:
    published = f"{claim.error:g}" + (f" ± {claim.spread:g}" if claim.spread else "")
    arm = max((arm for arm in arms if claim.fits(arm) and arm.runs), key=lambda arm: len(arm.done), default=None)
    ours, verdict = Entry("not run"), f"{UNTESTED}: {_lack(claim, arms)}"
    if arm:
        errors = [100 * (1 - accuracy) for accuracy in _accuracies(claim, arm, predictions)]
        lacking = {"matched": "mark never reached", "ensemble": f"needs {ENSEMBLE} runs' predictions"}
        ours = Entry(lacking.get(claim.measure, "no result"), arm=arm)
        verdict = rule(errors, claim)
        if errors:
            mean, spread = fmean(errors), stdev(errors) if len(errors) > 1 else None
            text = f"{mean:.2f}{'' if spread is None else f' ± {spread:.3f}'} (n={len(errors)})"
            ours = Entry(", ".join([text, *losses(arm)]), mean, spread, len(errors), arm)
        verdict = "context only" if claim.context else verdict
    return [
        Entry(claim.name),
        Entry(published, claim.error, claim.spread),
        ours,
        Entry(verdict),
        Entry(claim.differences),
    ]


def _lack(claim: PublishedFigure, arms: Sequence[Arm]) -> str:
    presets = {arm.settings.preset for arm in arms if arm.runs and arm.settings.dataset == claim.dataset}
    if claim.preset in presets:
        return "no run here has its settings and its whole length"
    return f"no run here is on {claim.dataset}{f' at the preset {claim.preset}' if presets else ''}"


def _accuracies(claim: PublishedFigure, arm: Arm, predictions: Predictions) -> list[float]:
    if claim.measure == "matched":
        return list(arm.values("matched_accuracy").values())
    if claim.measure == "ensemble":
        members = [found for record in arm.done if (found := predictions(record))]
        teams = [members[start : start + ENSEMBLE] for start in range(0, len(members) - ENSEMBLE + 1, ENSEMBLE)]
        votes = [np.sum([member["presence"] for member in team], axis=0).argmax(1) for team in teams]
        return [float((vote == members[0]["label"][:, 0]).mean()) for vote in votes]
    return list(arm.accuracies.values())
