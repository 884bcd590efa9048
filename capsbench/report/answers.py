"""A study's verdicts in plain sentences, and who leads."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from capsbench.console import counted, listed
from capsbench.records.bench import Bench
from capsbench.report.accuracy import label_without
from capsbench.report.speed import by_coverage, step_time_ratio
from capsbench.report.table import signed
from capsbench.report.verdicts import seeds_to_decide
from capsbench.settings.names import spoken
from capsbench.settings.wording import assignments, qualified
from capsbench.verdicts.arms import Arm, group, without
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
LATE = {
    AFTERWARDS: "Some of this was declared afterwards, once results were in.",
    EXTENDED: "It was extended once results were in.",
}
MOST_PLACES = 3  # that a sentence names


class Answer(NamedTuple):
    """A study in a few sentences."""

    study: str
    question: str
    text: str
    seeds: str
    probe: str | None = None  # if it is not about test accuracy

    def __str__(self) -> str:
        return f"{self.study}: {self.question} {self.text} ({self.seeds})"


class Sides(NamedTuple):
    """What a comparison sets against what. If both have one router, they are the settings that differ."""

    ours: str
    theirs: str
    router: str = ""


def answer(study: JudgedStudy) -> Answer:
    sentences = list(_in_brief(study.comparisons, study))
    troubles = dict.fromkeys(f"{text} seeds on {c.arm.dataset}" for c in study.comparisons for text in c.troubles)
    sentences += [f"{listed([*troubles])}, and those runs count."] if troubles else []
    marks = {mark for comparison in study.comparisons if comparison.verdict for mark in comparison.marks}
    sentences += [text for mark, text in LATE.items() if mark in marks]
    sentences += [f"So far {study.progress}."] if study.progress else []
    return Answer(study.name, study.question, " ".join(sentences), seeds_of(study.comparisons))


def answer_on_attacks(study: JudgedStudy) -> Answer | None:
    """By each run's strongest attack."""
    attacks = next((probes for probes in probe_groups(study.arms) if probes.unit == ATTACK_UNIT), None)
    if not (attacks and (found := [c for c in compare_under(attacks, study) if c.strength and c.verdict])):
        return None
    caution = ["Only one attack was tried, and one may fail on a weak network."] if attacks.is_one_attack else []
    question = f"Does any withstand attacks better than {spoken(study.baseline)}?"
    return Answer(study.name, question, " ".join([*_in_brief(found, study), *caution]), seeds_of(found), attacks.name)


def answers(study: JudgedStudy, benches: Sequence[Bench]) -> dict[str, list[str]]:
    """For each data set, who leads, and a sentence for each comparison."""
    found, benches = {}, by_coverage(study.arms, benches)
    for dataset, own in group((c for c in study.comparisons if c.arm.scores and c.control.scores), _dataset).items():
        leads = [_lead(standing) for standing in study.standings if standing.ranked[0].dataset == dataset]
        if not any(comparison.verdict for comparison in own):
            best = max((arm for c in own for arm in c[:2]), key=lambda arm: fmean(arm.scores.values() or [0]))
            name = spoken(best.label, is_subject=True)
            leads = [f"{name} has the highest mean, but it takes {LEAST_SEEDS} seeds to tell."] if best.scores else []
        found[" ".join([f"{dataset}:", *leads])] = [_sentence(comparison, benches) for comparison in own]
    return found


def findings(study: JudgedStudy, benches: Sequence[Bench]) -> list[str]:
    """Its answers, as a paragraph for each data set."""
    return [" ".join([lead, *sentences]) for lead, sentences in answers(study, benches).items()]


def supported(study: JudgedStudy) -> set[Arm]:
    """The leaders that a verdict supports: better than another router, or the control and better than all."""
    rivals = [c for c in study.comparisons if c.arm.settings.method != c.control.settings.method] or study.comparisons
    winners = {comparison.arm for comparison in rivals if comparison.word == BETTER}
    against = group(rivals, lambda comparison: comparison.control)
    winners |= {control for control, own in against.items() if all(comparison.word == WORSE for comparison in own)}
    return winners & {arm for standing in study.standings for arm in standing.leaders}


def sides(comparison: Comparison, study: JudgedStudy) -> Sides:
    """A setting that the study varies is named even at its usual value, or a bare name would speak for them all."""
    arm, control, *_ = comparison
    changes = [own.own_options | own.conditions for own in (arm, control)]
    apart = [
        name for name in without(changes[0] | changes[1], "chosen") if arm.value_of(name) != control.value_of(name)
    ]
    if arm.settings.method == control.settings.method and apart:
        ours, theirs = (assignments({name: own.value_of(name) for name in apart}) for own in (arm, control))
        return Sides(ours, theirs, spoken(label_without(arm, apart, study.arms)))
    others = [c.control for c in study.comparisons if c.control.dataset == control.dataset]
    unsaid = [name for other in others for name in other.conditions if name not in control.conditions]
    usual = {name: control.value_of(name) for name in unsaid if name != "chosen" and control.settings.takes(name)}
    return Sides(spoken(arm.label, is_subject=True), spoken(qualified(control.label, usual)))


def points(comparisons: Sequence[Comparison]) -> str:
    """The size of their differences, such as `3.5 to 12 points`."""
    sizes = [100 * abs(comparison.estimate.mean) for comparison in comparisons]
    ends = (f"{size:.{0 if size >= 10 else 1 if size >= 0.5 else 2}f}" for size in (min(sizes), max(sizes)))
    return f"{' to '.join(dict.fromkeys(ends))} points"


def where(places: Sequence[str], of: int, unit: str = "data set") -> str:
    if len(places) <= MOST_PLACES:
        return f"on {listed(places)}"
    return f"{'at' if unit == 'strength' else 'on'} {'all' if len(places) == of else f'{len(places)} of'} {of} {unit}s"


def seeds_of(comparisons: Sequence[Comparison]) -> str:
    counts = [comparison.seeds for comparison in comparisons if comparison.seeds] or [0]
    return f"n={' to '.join(map(str, dict.fromkeys([min(counts), max(counts)])))}"


def _in_brief(comparisons: Sequence[Comparison], study: JudgedStudy) -> Iterator[str]:
    """Sentences for the differences that matter, and then a count of the rest."""
    if not (judged := [comparison for comparison in comparisons if comparison.verdict]):
        yield f"There is no verdict before {LEAST_SEEDS} seeds."
        return
    real = [comparison for word in (BETTER, WORSE) for comparison in judged if comparison.word == word]
    yield from _differences(real, judged, study) if real else ["No difference that matters is shown."]
    undecided, other = sum(c.word == UNDECIDED for c in judged), "other " if real else ""
    if small := len(judged) - len(real) - undecided:
        margin = study.statement.margin_text
        yield f"In {counted(small, f'{other}comparison')}, any difference is shown to be under {margin}."
    if undecided:
        some = f"{undecided} more" if small else counted(undecided, f"{other}comparison")
        yield f"In {some}, the runs show neither a difference nor its absence."


def _differences(real: Sequence[Comparison], judged: Sequence[Comparison], study: JudgedStudy) -> Iterator[str]:
    """Those that fare alike share a sentence."""

    def place(comparison: Comparison) -> str:
        return comparison.arm.dataset + (f" at {comparison.strength:g}" if comparison.strength else "")

    unit, places = "strength" if judged[0].strength else "data set", len(set(map(place, judged)))
    by_routers, by_subjects = defaultdict[Any, dict[str, Any]](dict), defaultdict[Any, dict[str, Any]](dict)
    for (word, ours, theirs, router), own in group(real, lambda c: (c.word, *sides(c, study))).items():
        by_routers[word, ours, theirs, where(list(map(place, own)), places, unit)][router] = own
    for (word, ours, theirs, there), routers in by_routers.items():
        whose = f"for {listed([*routers])} " if any(routers) else ""
        by_subjects[f"{word} than {theirs} {whose}{there}"][ours] = [c for own in routers.values() for c in own]
    for verdict, subjects in by_subjects.items():
        size = points([comparison for own in subjects.values() for comparison in own])
        yield f"{listed([*subjects])} {'are' if len(subjects) > 1 else 'is'} {verdict}, by {size}."


def _lead(standing: Standing) -> str:
    if waiting := listed([arm.label for arm in standing.unranked]):
        return f"no leader until {waiting} {'have' if standing.unranked[1:] else 'has'} {LEAST_SEEDS} seeds."
    first, *level = labels = [spoken(arm.label, is_subject=True) for arm in standing.leaders]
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
    said = SENTENCES[comparison.word].format(spoken(arm.label, is_subject=True), spoken(control.label))
    return f"{said}: {', '.join(facts)}{advice}."


def _dataset(comparison: Comparison) -> str:
    return comparison.arm.dataset
