"""Each study's verdicts, from its statement and its own runs. Whatever no study planned is exploratory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from capsbench.errors import unknown
from capsbench.records.plans import Row
from capsbench.records.results import Results
from capsbench.records.schema import Record
from capsbench.records.tuning import search
from capsbench.settings.definition import CHOICES, TUNING_SEED
from capsbench.settings.names import BASELINE, spoken
from capsbench.settings.study import EACH, USUAL_MARGINS, Side, Study
from capsbench.verdicts.arms import (
    PRESET_ORDER,
    Arm,
    arms_of,
    common_conditions,
    dataset_names,
    group,
    labelled,
    protocol_name,
    select,
)
from capsbench.verdicts.comparisons import Comparison, Standing, judged, lateness, standings
from capsbench.verdicts.pairing import fits, pairs_of, usual_comparisons
from capsbench.verdicts.statistics import LEAST_SEEDS

EXPLORATORY = "exploratory"


@dataclass(eq=False)
class JudgedStudy:
    statement: Study
    status: Literal["planned", "other baseline", "exploratory"]
    arms: list[Arm]
    comparisons: list[Comparison]
    standings: list[Standing]

    @property
    def name(self) -> str:
        return self.statement.name

    @property
    def protocol(self) -> str:
        return protocol_name(common_conditions(self.arms))

    @property
    def title(self) -> str:
        which = {"planned": f"study {self.name}", "other baseline": f"study {self.name}, unplanned baseline"}
        return f"{self.protocol} ({which.get(self.status, self.status)})"

    @property
    def question(self) -> str:
        return self.statement.question or f"How do these compare with {spoken(self.baseline)}?"

    @property
    def progress(self) -> str:
        """Empty once it is whole."""
        planned = sum(len(arm.seeds) for arm in self.arms)
        left = sum(len(arm.unfilled) for arm in self.arms)
        ended = planned - left
        return f"{ended} of its {planned} runs {'has' if ended == 1 else 'have'} ended" if left else ""

    @property
    def is_ranked(self) -> bool:
        """Whether it is a suite, or an entry to one."""
        return self.status == "planned" and bool(self.statement.version or self.statement.entrant)

    def row(self, comparison: Comparison) -> dict[str, Any]:
        """One of its verdicts, as a row of `compare`'s table."""
        arm, control, estimate, verdict, *_ = comparison
        is_itself = arm.router == control.router
        return {
            "protocol": arm.protocol,
            "dataset": arm.dataset,
            "router": arm.label if is_itself else arm.router,
            "baseline": control.label if is_itself else control.router,
            "difference": comparison.difference,
            "interval": verdict and estimate.interval,
            "p": verdict and verdict.p,
            "n": comparison.seeds,
            "verdict": comparison.wording,
            **({"probe": comparison.probe, "strength": comparison.strength} if comparison.probe else {}),
            "study": self.name,
            "planned": self.status == "planned",
            "margin": self.statement.margin_on(arm.settings.dataset) / 100,
            "word": comparison.word,
            "seeds_to_decide": verdict and verdict.seeds_to_decide,
        }

    @property
    def baseline(self) -> str:
        """As tables name it."""
        text = self.statement.baseline
        return next((arm.name for arm in self.arms if arm.name and arm.settings.method == text), str(text))


def judge_studies(
    results: Results, baseline: str | None = None, selected: str | None = None, names: Mapping[str, str] | None = None
) -> list[JudgedStudy]:
    """`baseline` replaces each study's own. `selected` is a setting to pick by validation accuracy."""
    index, rows = results.index, [row for plan in results.studies for row in plan.rows]
    datasets = dataset_names([record.settings for record in index.records] + [row.settings for row in rows])
    declared = {
        plan.name: (plan.study, arms_of(plan.rows, index, datasets)) for plan in results.studies if plan.has_comparisons
    }
    loose_rows = [row for plan in results.studies if not plan.has_comparisons for row in plan.rows]
    planned = {record.run_id for plan in results.studies for record in results.runs_of(plan)}
    loose_rows += [_row_of(r, results) for r in index.records if r.run_id not in planned and not r.settings.is_tuning]
    everything = arms_of([row for row in rows + loose_rows if row.seeds != [TUNING_SEED]], index, datasets)
    covered = {(arm.key, seed) for _, arms in declared.values() for arm in arms for seed in arm.seeds}
    loose = {
        arm.key_without(selected or "") for arm in everything if any((arm.key, s) not in covered for s in arm.seeds)
    }

    def chosen(arms: Sequence[Arm]) -> Sequence[Arm]:
        return select(arms, selected) if selected else arms

    if selected:
        known = CHOICES.keys() - {"seed", "router", "model", "dataset", "preset", "image_size"}
        if selected not in (known := known | {option for arm in everything for option in arm.options}):
            raise unknown("setting to select", selected, known)
    names, found = dict(names or {}), []
    for study, arms in declared.values():
        assert study
        found.append(_declared(study, chosen(arms), baseline, chosen(everything), names))
    found.sort(key=lambda study: min(PRESET_ORDER.index(arm.settings.preset) for arm in study.arms))

    aged = _older_versions(index.records) | names
    by_preset = group(
        everything,
        lambda arm: (PRESET_ORDER.index(arm.settings.preset), -arm.settings.protocol_version, not arm.tuning),
    )
    for _, arms in sorted(by_preset.items()):
        own = [arm for arm in arms if arm.key_without(selected or "") in loose]
        others = [arm for arm in arms if arm not in own]
        found += [_exploratory(chosen(own), chosen(others), baseline or BASELINE, aged)] if own else []
    return found


def _declared(
    study: Study, arms: Sequence[Arm], baseline: str | None, everything: Sequence[Arm], names: Mapping[str, str]
) -> JudgedStudy:
    status: Literal["planned", "other baseline"] = "planned"
    study = study.on(arm.settings.dataset for arm in arms)
    if baseline and baseline != _method(study.baseline, arms):
        status = "other baseline"
        study = study.model_copy(update={"baseline": baseline, "comparisons": [f"{EACH} vs {baseline}"]})
        if not any(arm.settings.method == baseline for arm in arms):
            arms = [*arms, *dict.fromkeys(control for _, control in pairs_of(study.comparisons, arms, everything))]
    arms = labelled(arms, _method(study.baseline, arms), names)
    pairs = (pair for pair in pairs_of(study.comparisons, arms) if status != "planned" or not pair[0].is_published)
    comparisons = judged([Comparison.of(*pair)._replace(marks=lateness(*pair)) for pair in pairs], study)
    return JudgedStudy(study, status, arms, comparisons, standings(arms, comparisons, study))


def _exploratory(loose: Sequence[Arm], others: Sequence[Arm], baseline: str, names: Mapping[str, str]) -> JudgedStudy:
    """With the arms of any study that they can be compared with. Each setting is its own family, of what has run."""
    study = Study(name=EXPLORATORY, baseline=baseline, comparisons=usual_comparisons(baseline), **USUAL_MARGINS)
    study = study.on(arm.settings.dataset for arm in loose)
    own = {arm.key for arm in loose}
    partners = [
        arm for pair in pairs_of(study.comparisons, [*loose, *others]) if own & {a.key for a in pair} for arm in pair
    ]
    arms = labelled([replace(arm, seeds=set(arm.seeds)) for arm in dict.fromkeys([*loose, *partners])], baseline, names)
    pairs = [Comparison.of(*pair) for pair in pairs_of(study.comparisons, arms) if own & {arm.key for arm in pair}]
    for arm, control, *_ in pairs:
        arm.seeds = control.seeds = arm.seeds | control.seeds
    comparisons = judged([pair for pair in pairs if pair.arm.runs and pair.control.runs], study, _loose_family)
    return JudgedStudy(study, "exploratory", arms, comparisons, standings(arms, comparisons, study))


def _loose_family(comparison: Comparison) -> object:
    arm, control, *_ = comparison
    return arm.dataset, control.protocol, arm.protocol == control.protocol, comparison.seeds < LEAST_SEEDS


def _method(reference: str | None, arms: Sequence[Arm]) -> str | None:
    side = Side.parse(reference or "")
    return next((arm.settings.method for arm in arms if side.router and fits(arm, side)), reference)


def _row_of(record: Record, results: Results) -> Row:
    """A run that no plan names counts as tuned if a search on its own settings chose its rate."""
    settings, chosen = record.settings, search(record.settings, results.index).chosen
    tuned_on = settings if chosen and chosen.rate == settings.lr else None
    return Row.of(record).model_copy(update={"tuned_on": tuned_on})


def _older_versions(records: Sequence[Record]) -> dict[str, str]:
    """Names for a router's versions that all began before its latest did."""
    own = group((record for record in records if record.settings.method_extension.source), lambda r: r.settings.method)
    began = {method: min(record.started for record in runs) for method, runs in own.items()}
    return {
        method: f"{method} (older version)"
        for method, runs in own.items()
        for other in own
        if other.partition("@")[0] == method.partition("@")[0] and max(r.started for r in runs) < began[other]
    }
