"""A study's verdicts in plain sentences, and who leads."""

from collections.abc import Sequence
from statistics import fmean

from capsbench.console import listed
from capsbench.records.bench import Bench
from capsbench.report.speed import step_time_ratio
from capsbench.report.table import signed
from capsbench.report.verdicts import seeds_to_decide
from capsbench.verdicts.arms import Arm, group
from capsbench.verdicts.comparisons import Comparison, Standing
from capsbench.verdicts.statistics import BETTER, EQUIVALENT, LEAST_PAIRS, NEGLIGIBLE, UNDECIDED, WORSE
from capsbench.verdicts.studies import JudgedStudy

SENTENCES = {
    BETTER: "{} is better than {}",
    WORSE: "{} is worse than {}",
    NEGLIGIBLE: "{} differs negligibly from {}",
    EQUIVALENT: "{} is equivalent to {}",
    UNDECIDED: "{} against {} is undecided",
    None: "{} has no verdict against {}",
}


def answers(study: JudgedStudy, benches: Sequence[Bench]) -> dict[str, list[str]]:
    """For each data set, who leads, and a sentence for each comparison."""
    found = {}
    for dataset, own in group((c for c in study.comparisons if c.arm.done and c.control.done), _dataset).items():
        leads = [_lead(standing) for standing in study.standings if standing.ranked[0].dataset == dataset]
        if not any(comparison.verdict for comparison in own):
            best = max((arm for c in own for arm in c[:2]), key=lambda arm: fmean(arm.scores.values() or [0]))
            leads = (
                [f"{best.label} has the highest mean, but it takes {LEAST_PAIRS} seeds to tell."] if best.scores else []
            )
        found[" ".join([f"{dataset}:", *leads])] = [_sentence(comparison, benches) for comparison in own]
    return found


def findings(study: JudgedStudy) -> list[str]:
    """A line for each data set."""
    lines = []
    for dataset, own in group((c for c in study.comparisons if c.arm.runs), _dataset).items():
        by_verdict = group(sorted(own, key=lambda c: list(SENTENCES).index(c.word)), lambda c: c.wording)
        parts = [f"{wording.capitalize()}: {', '.join(map(_mention, alike))}." for wording, alike in by_verdict.items()]
        lines.append(f"{dataset}, {study.title}. {' '.join(parts)}")
    return lines


def supported(study: JudgedStudy) -> set[Arm]:
    """The leaders that a verdict supports: better than their control, or the control and better than all."""
    winners = {comparison.arm for comparison in study.comparisons if comparison.word == BETTER}
    against = group(study.comparisons, lambda comparison: comparison.control)
    winners |= {control for control, own in against.items() if all(comparison.word == WORSE for comparison in own)}
    return winners & {arm for standing in study.standings for arm in standing.leaders}


def _lead(standing: Standing) -> str:
    first, *level = labels = [arm.label for arm in standing.leaders]
    if standing.is_tie:
        return f"{listed(labels)} tie{'' if len(labels) == len(standing.ranked) else ' for the lead'}."
    if len(labels) == len(standing.ranked):
        return f"no leader; {listed(labels)} cannot be told apart."
    return f"{first} leads, but is not shown to beat {listed(level)}." if level else f"{first} leads."


def _sentence(comparison: Comparison, benches: Sequence[Bench]) -> str:
    arm, control, _, verdict, *_ = comparison
    ratio, needed = step_time_ratio(arm, control, benches), seeds_to_decide(comparison)
    facts = [*_facts(comparison), *(comparison.caveats if verdict else ())]
    facts.append("speed not measured" if ratio is None else f"{ratio:.1f}× the time")
    advice = f"; {needed} seeds would decide" if needed else ""
    return f"{SENTENCES[comparison.word].format(arm.label, control.label)}: {', '.join(facts)}{advice}."


def _mention(comparison: Comparison) -> str:
    return f"{comparison.arm.label} against {comparison.control.label} ({', '.join(_facts(comparison))})"


def _facts(comparison: Comparison) -> list[str]:
    size = [f"{signed(100 * fmean(comparison.differences))} points"] if comparison.differences else []
    return [*size, f"n={len(comparison.differences)}", *comparison.troubles]


def _dataset(comparison: Comparison) -> str:
    return comparison.arm.dataset
