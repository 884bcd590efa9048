"""The whole report: each study's answer and tables, and then the tuning, the benchmarks and the papers' claims."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from capsbench.records.bench import Bench
from capsbench.records.folders import RunFolder
from capsbench.records.results import Results
from capsbench.report import accuracy, claims, evidence, speed, tuning, verdicts
from capsbench.report.answers import Answer, answer, answer_on_attacks, findings, supported
from capsbench.report.bench import bench_tables
from capsbench.report.leaderboard import leaderboard_tables
from capsbench.report.methods import methods
from capsbench.report.overview import leaders_table, overview
from capsbench.report.probes import probe_table
from capsbench.report.sections import METHODS, SECTIONS
from capsbench.report.table import Entry, Table, file_stem, slug
from capsbench.settings.definition import Settings
from capsbench.settings.names import BASELINE
from capsbench.settings.study import shipped_studies
from capsbench.verdicts.arms import Arm, group
from capsbench.verdicts.claims import CLAIMS, judge_claim
from capsbench.verdicts.contests import contests
from capsbench.verdicts.probes import compare_under, probe_groups
from capsbench.verdicts.studies import EXPLORATORY, JudgedStudy

MOST_COMMANDS = 3
NO_VERDICTS = "No verdicts yet: they need two routers on one data set, with 3 seeds each."


@dataclass
class Report:
    studies: list[JudgedStudy]
    tables: list[Table]
    problems: list[str]  # records that were left out, and why
    methods_by_study: dict[JudgedStudy, list[str]] = field(default_factory=dict)
    benches: list[Bench] = field(default_factory=list)
    tuning: dict[str, list[Arm]] = field(default_factory=dict)  # each rate that was tried, by protocol
    answers: list[Answer] = field(default_factory=list)  # of the studies that were declared
    folders: Mapping[str, RunFolder] = field(default_factory=dict)
    overview: list[str] = field(default_factory=list)  # whether routing helps, and whether the papers' claims held
    has_findings: bool = True

    @property
    def findings(self) -> list[str]:
        lines = (f"{study.title}. {line}" for study in self.studies for line in findings(study, self.benches))
        return (list(lines) or [NO_VERDICTS]) if self.has_findings else []

    @property
    def methods(self) -> list[str]:
        return list(dict.fromkeys(paragraph for own in self.methods_by_study.values() for paragraph in own))

    @property
    def leaderboards(self) -> list[Table]:
        return [table for table in self.tables if table.section == "leaderboard"]

    @property
    def sections(self) -> list[str]:
        """Those that have something to show."""
        present = {table.section for table in self.tables} | ({METHODS} if self.methods else set())
        return [name for name in SECTIONS if name in present]

    def only(self, sections: Collection[str]) -> "Report":
        return replace(
            self,
            has_findings=self.has_findings and "verdicts" in sections,
            tables=[table for table in self.tables if table.section in sections],
            overview=self.overview if "overview" in sections else [],
            answers=self.answers if "verdicts" in sections else [],
            methods_by_study=self.methods_by_study if METHODS in sections else {},
        )


def build_report(
    results: Results,
    studies: Sequence[JudgedStudy],
    is_shown: Callable[[Settings], bool] = lambda settings: True,
    names: Mapping[str, str] | None = None,
    in_brief: bool = False,
) -> Report:
    """The studies come with their verdicts, so what is shown changes none. `names` replaces routers' labels.

    `in_brief` gives only the overview, which spares the tables of all the studies.
    """
    led = [own for own in contests(studies) if any(is_shown(c.arm.settings) for c in own.routers)]
    outcomes = {name: judge_claim(name, studies) for name in CLAIMS}
    studies = [shown for study in studies if (shown := _narrowed(study, is_shown)).arms]
    words = overview(led, results.benches) + claims.claims_in_brief(outcomes)
    if in_brief:
        return Report(list(studies), [], results.problems, overview=words)
    arms = [max(alike, key=lambda arm: len(arm.runs)) for alike in group(_arms(studies), lambda arm: arm.key).values()]
    searches = tuning.tuning_arms(results.index, BASELINE, names or {})
    searches = {name: own for name, tried in searches.items() if (own := [a for a in tried if is_shown(a.settings)])}

    tables: list[Table] = []
    for study in studies:
        for table in _study_tables(study, studies, results.benches):
            name, title = f"{table.name}-{file_stem(study)}", f"{table.title}: {study.title}"
            tables.append(replace(table, name=name, title=title, study=study, columns=_columns(table, study)))
    by_run = tuning.searches_by_run(results)
    tables += [tuning.tuning_table(protocol, tried, results.index, by_run) for protocol, tried in searches.items()]
    tables += [table for n, bench in enumerate(results.benches, 1) for table in bench_tables(bench, f"bench-{n}")]
    tables += [claims.conclusions_table(outcomes), claims.claims_table(arms, results.predictions)]
    tables += [claims.commands_table(arms), leaders_table(led, results.benches)]
    tables = [table for table in (*tables, _not_run_table(studies)) if not table.is_blank]

    return Report(
        list(studies),
        sorted(tables, key=lambda table: table.section != "leaderboard"),
        results.problems,
        {study: methods(study) for study in studies},
        results.benches,
        searches,
        [found for study in studies if study.status != EXPLORATORY for found in _answers(study, studies) if found],
        results.folders,
        words,
    )


def is_probed_first(study: JudgedStudy, studies: Sequence[JudgedStudy]) -> bool:
    """Studies share runs, and a run's probes are shown once."""

    def probed(some: Iterable[JudgedStudy]) -> set[str]:
        return {record.run_id for arm in _arms(some) for record in arm.done if record.probes}

    return bool(probed([study]) - probed(studies[: studies.index(study)]))


def has_new_arms(study: JudgedStudy, studies: Sequence[JudgedStudy]) -> bool:
    """Otherwise an earlier study shows what its runs do, and what they cost."""
    earlier = {arm.key for arm in _arms(studies[: studies.index(study)])}
    return any(arm.done and arm.key not in earlier for arm in study.arms)


def _answers(study: JudgedStudy, studies: Sequence[JudgedStudy]) -> list[Answer | None]:
    return [answer(study), answer_on_attacks(study) if is_probed_first(study, studies) else None]


def _study_tables(study: JudgedStudy, studies: Sequence[JudgedStudy], benches: Sequence[Bench]) -> list[Table]:
    arms = study.arms
    if not any(arm.runs for arm in arms):
        return []
    tables = [accuracy.accuracy_table(study, supported(study)), verdicts.verdict_table(study)]
    tables += [verdicts.ranking_table(study), evidence.assignment_table(arms), *speed.throughput_tables(arms, benches)]
    for probes in probe_groups(arms) if is_probed_first(study, studies) else ():
        name = slug(f"probe verdicts {probes.name} {probes.images}")
        title = f"Verdicts under {probes.name}"
        under = verdicts.probe_verdict_table(compare_under(probes, study), study.statement.margin_text, name, title)
        tables += [probe_table(probes, arms), under]
    tables += [accuracy.ablation_table(*found) for found in accuracy.ablations(arms).items()]
    tables += leaderboard_tables(study, benches) if study.is_ranked else []
    if has_new_arms(study, studies):
        tables += [accuracy.affine_table(arms), accuracy.reconstruction_table(arms), *speed.cost_tables(arms, benches)]
        tables += [evidence.routing_table(arms), evidence.layers_table(arms), evidence.shuffle_table(arms)]
    return [table for table in tables if not table.is_blank]


def _columns(table: Table, study: JudgedStudy) -> list[str]:
    """A network with no capsules is no router."""
    controls = {arm.label for arm in study.arms if not arm.settings.has_router}
    has_control = any(entry.text in controls for row in table.rows for entry in row[: table.labels])
    return ["Router or control" if has_control and name == "Router" else name for name in table.columns]


def _narrowed(study: JudgedStudy, is_shown: Callable[[Settings], bool]) -> JudgedStudy:
    """An arm's control is shown with it."""
    comparisons = [comparison for comparison in study.comparisons if is_shown(comparison.arm.settings)]
    controls = {comparison.control for comparison in comparisons}
    return replace(
        study, arms=[a for a in study.arms if is_shown(a.settings) or a in controls], comparisons=comparisons
    )


def _arms(studies: Iterable[JudgedStudy]) -> list[Arm]:
    return [arm for study in studies for arm in study.arms]


def _not_run_table(studies: Sequence[JudgedStudy]) -> Table:
    """A row for each arm that lacks runs; but one for a whole study that ships, if it lacks many."""
    rows: dict[str, str] = {}
    for study in studies:
        own = {f"{a.router} on {a.dataset}, {a.protocol}": a.command(a.unfilled) for a in study.arms if a.unfilled}
        is_brief = study.name in shipped_studies() and len(own) > MOST_COMMANDS
        rows |= {f"The rest of the study {study.name}": f"capsbench matrix {study.name}"} if is_brief else own
    return Table("not-run", "Not run", ["What", "Command"], [list(map(Entry, row)) for row in rows.items()], labels=2)
