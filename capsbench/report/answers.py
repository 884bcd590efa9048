"""A study's verdicts in plain sentences, and who leads."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from capsbench.console import listed
from capsbench.records.bench import Bench
from capsbench.report.speed import by_coverage, step_time_ratio
from capsbench.report.table import signed
from capsbench.report.verdicts import seeds_to_decide
from capsbench.settings.wording import qualified
from capsbench.verdicts.arms import Arm, group
from capsbench.verdicts.comparisons import AFTERWARDS, EXTENDED, Comparison, Standing
from capsbench.verdicts.probes import ATTACK_UNIT, compare_under, probe_groups
from capsbench.verdicts.statistics import BETTER, EQUIVALENT, LEAST_SEEDS, NEGLIGIBLE, UNDECIDED, WORSE
from capsbench.verdicts.studies import JudgedStudy

SENTENCES = {
    BETTER: "{} is better than {}",
    WORSE: "{} is worse than {}",
    NEGLIGIBLE: "{} differs negligibly from {}",
    EQUIVALENT: "{} is equivalent to {}",
    UNDECIDED: "{} against {} is undecided",
    None: "{} has no verdict against {}",
}


LATE = {AFTERWARDS: "It was declared afterwards, with results in.", EXTENDED: "It was extended with results in."}
MOST_PLACES = 2  # that a sentence names


class Answer(NamedTuple):
    """A study in one line."""

    study: str
    question: str
    text: str
    seeds: str
    probe: str | None = None  # if it is not about test accuracy

    def __str__(self) -> str:
        return f"{self.study}: {self.question} {self.text} ({self.seeds})"


def answer(study: JudgedStudy) -> Answer:
    fields = group(study.standings, lambda standing: standing.ranked[0].dataset).values()
    alone = (own.leaders[0] for own, *others in fields if not others and len(own.leaders) == 1 and own.ranked[2:])
    datasets = {arm.dataset for arm in study.arms}
    sentences = _in_brief(study.comparisons)
    for name, own in group(alone, lambda arm: arm.label).items():
        sentences.append(f"{name} leads {_where([arm.dataset for arm in own], len(datasets))}.")
    if troubles := [
        *dict.fromkeys(f"{text} seeds on {c.arm.dataset}" for c in study.comparisons for text in c.troubles)
    ]:
        sentences.append(f"{listed(troubles)}, and those runs count.")
    marks = {mark for comparison in study.comparisons if comparison.verdict for mark in comparison.marks}
    sentences += [text for mark, text in LATE.items() if mark in marks]
    sentences += [f"So far {study.progress}."] if study.progress else []
    counts = [comparison.seeds for comparison in study.comparisons if comparison.seeds]
    return Answer(study.name, study.question, " ".join(sentences), _seeds(counts or [0]))


def answer_on_attacks(study: JudgedStudy) -> Answer | None:
    """By each run's strongest attack."""
    attacks = next((probes for probes in probe_groups(study.arms) if probes.unit == ATTACK_UNIT), None)
    if not (attacks and (found := [c for c in compare_under(attacks, study) if c.strength and c.verdict])):
        return None
    caution = ["Only one attack was tried, and one may fail on a weak network."] if attacks.is_one_attack else []
    text = " ".join(_in_brief(found) + caution)
    seeds = _seeds([c.seeds for c in found])
    return Answer(study.name, f"Does any withstand attacks better than {study.baseline}?", text, seeds, attacks.name)


def answers(study: JudgedStudy, benches: Sequence[Bench]) -> dict[str, list[str]]:
    """For each data set, who leads, and a sentence for each comparison."""
    found, benches = {}, by_coverage(study.arms, benches)
    for dataset, own in group((c for c in study.comparisons if c.arm.scores and c.control.scores), _dataset).items():
        leads = [_lead(standing) for standing in study.standings if standing.ranked[0].dataset == dataset]
        if not any(comparison.verdict for comparison in own):
            best = max((arm for c in own for arm in c[:2]), key=lambda arm: fmean(arm.scores.values() or [0]))
            leads = (
                [f"{best.label} has the highest mean, but it takes {LEAST_SEEDS} seeds to tell."] if best.scores else []
            )
        found[" ".join([f"{dataset}:", *leads])] = [_sentence(comparison, benches) for comparison in own]
    return found


def findings(study: JudgedStudy, benches: Sequence[Bench]) -> list[str]:
    """Its answers, as a paragraph for each data set."""
    return [" ".join([lead, *sentences]) for lead, sentences in answers(study, benches).items()]


def supported(study: JudgedStudy) -> set[Arm]:
    """The leaders that a verdict supports: better than their control, or the control and better than all."""
    winners = {comparison.arm for comparison in study.comparisons if comparison.word == BETTER}
    against = group(study.comparisons, lambda comparison: comparison.control)
    winners |= {control for control, own in against.items() if all(comparison.word == WORSE for comparison in own)}
    return winners & {arm for standing in study.standings for arm in standing.leaders}


def _in_brief(comparisons: Sequence[Comparison]) -> list[str]:
    """A sentence for each difference that matters, and one that counts the rest."""

    def place(comparison: Comparison) -> str:
        return comparison.arm.dataset + (f" at {comparison.strength:g}" if comparison.strength else "")

    if not (judged := [comparison for comparison in comparisons if comparison.verdict]):
        return [f"There is no verdict before {LEAST_SEEDS} seeds."]
    real = [comparison for word in (BETTER, WORSE) for comparison in judged if comparison.word == word]
    unit = "strength" if judged[0].strength else "data set"
    places = len(set(map(place, judged)))
    found = group(real, lambda c: (c.word, _in_full(c.control, comparisons), c.arm.label)).items()
    arms, controls = defaultdict(list), defaultdict(list)  # those that fare alike share a sentence
    for (word, control, arm), own in found:
        arms[word, control, _where(list(map(place, own)), places, unit)].append(arm)
    for (word, control, where), names in arms.items():
        controls[f"{listed(names)} {'are' if names[1:] else 'is'} {word}", where].append(control)
    sentences = [f"{verdict} than {listed(names)} {where}." for (verdict, where), names in controls.items()]
    undecided, rest = sum(c.word == UNDECIDED for c in judged), len(judged) - len(real)
    counts = {"within the margin": rest - undecided, "undecided": undecided}
    told = listed([f"{count} {'is' if count == 1 else 'are'} {word}" for word, count in counts.items() if count])
    if not real:
        sentences.append("No difference that matters is shown.")
    return sentences + ([f"Of the {'other ' if real else ''}comparisons, {told}."] if rest else [])


def _in_full(control: Arm, comparisons: Sequence[Comparison]) -> str:
    """Where a study has controls under several settings, a bare name would seem to speak for them all."""
    others = [c.control for c in comparisons if c.control.dataset == control.dataset]
    unsaid = [name for other in others for name in other.conditions if name not in control.conditions]
    return qualified(control.label, {name: control.value_of(name) for name in unsaid if control.settings.takes(name)})


def _where(places: Sequence[str], of: int, unit: str = "data set") -> str:
    if len(places) <= MOST_PLACES:
        return f"on {listed(places)}"
    return f"{'at' if unit == 'strength' else 'on'} {'all' if len(places) == of else f'{len(places)} of'} {of} {unit}s"


def _seeds(counts: Sequence[int]) -> str:
    return f"n={' to '.join(map(str, dict.fromkeys([min(counts), max(counts)])))}"


def _lead(standing: Standing) -> str:
    if waiting := listed([arm.label for arm in standing.unranked]):
        return f"no leader until {waiting} {'have' if standing.unranked[1:] else 'has'} {LEAST_SEEDS} seeds."
    first, *level = labels = [arm.label for arm in standing.leaders]
    if standing.is_tie:
        return f"{listed(labels)} tie{'' if len(labels) == len(standing.ranked) else ' for the lead'}."
    if len(labels) == len(standing.ranked):
        return f"no leader; {listed(labels)} cannot be told apart."
    return f"{first} has the highest mean, but is not shown to beat {listed(level)}." if level else f"{first} leads."


def _sentence(comparison: Comparison, benches: Sequence[Bench]) -> str:
    arm, control, estimate, verdict, *_ = comparison
    ratio, needed = step_time_ratio(arm, control, benches), seeds_to_decide(comparison)
    facts = [f"{signed(100 * estimate.mean)} points"] if estimate.seeds else []
    facts += [f"n={estimate.seeds}", *comparison.troubles, *(comparison.caveats if verdict else ())]
    facts.append("speed not measured" if ratio is None else f"{ratio:.1f}× the time")
    advice = f"; {needed} seeds would decide" if needed else ""
    return f"{SENTENCES[comparison.word].format(arm.label, control.label)}: {', '.join(facts)}{advice}."


def _dataset(comparison: Comparison) -> str:
    return comparison.arm.dataset
