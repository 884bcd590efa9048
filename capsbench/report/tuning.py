"""The table of each search. Tuning runs enter no other table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from capsbench.records.identity import RunIndex
from capsbench.records.plans import Row
from capsbench.records.results import Results
from capsbench.records.tuning import Search, search, validation_score
from capsbench.report.table import Entry, Table, slug
from capsbench.settings.wording import qualified, typed
from capsbench.verdicts.arms import Arm, arms_of, dataset_names, group, labelled, protocol_name, without

NOTE = (
    "One run at each point, on a seed that no other table uses. Every search starts from the same three rates. Where "
    "the classes are uneven, accuracy is balanced."
)


def tuning_arms(index: RunIndex, baseline: str, names: Mapping[str, str]) -> dict[str, list[Arm]]:
    """One for each trial, by the protocol of its search."""
    rows = [Row.of(record) for record in index.records if record.settings.is_tuning]
    arms = arms_of(rows, index, dataset_names(record.settings for record in index.records))
    by_protocol = group(arms, lambda arm: protocol_name(without(arm.conditions, "lr", "loss")))
    return {
        protocol: [replace(arm, label=_label(arm)) for arm in labelled(own, baseline, names)]
        for protocol, own in sorted(by_protocol.items())
    }


def searches_by_run(results: Results) -> dict[str, Search]:
    """By the id of each trial's run. Of the searches that share one, the newest stands."""
    found = (own for plan in results.studies for row in plan.rows if (own := row.search(results.index)))
    return {trial.record.run_id: own for own in found for trial in own.trials if trial.record}


def tuning_table(protocol: str, arms: Sequence[Arm], index: RunIndex, searches: Mapping[str, Search]) -> Table:
    rates, rows = sorted({arm.settings.lr for arm in arms}), []
    for (dataset, label), tried in group(arms, lambda arm: (arm.dataset, arm.label)).items():
        entries = {arm.settings.lr: _validation(arm) for arm in tried}
        ids = [record.run_id for arm in tried for record in arm.runs.values()]
        found = next(filter(None, map(searches.get, ids)), None) or search(tried[0].settings, index)
        rows.append([Entry(dataset), Entry(label), _choice(found, ids), *(entries.get(r, Entry("")) for r in rates)])
    columns = ["Data set", "Router", "Chosen", *map(typed, rates)]
    return Table(f"tuning-{slug(protocol)}", f"Tuning, validation accuracy (%): {protocol}", columns, rows, 2, [NOTE])


def _label(arm: Arm) -> str:
    fold = arm.settings.fold
    changes = {"loss": arm.conditions.get("loss"), "seed": fold}
    return qualified(arm.name or arm.settings.method, arm.own_options | changes)


def _choice(found: Search, run_ids: Sequence[str]) -> Entry:
    """In the row that holds the chosen trial."""
    if not (found.chosen and found.chosen.record) or found.has_failed:
        return Entry("failed" if found.has_failed else "not yet")
    if found.chosen.record.run_id not in run_ids:
        return Entry("")
    return Entry(f"{typed(found.chosen.rate)}{', at an edge' if found.at_edge else ''}", found.chosen.rate)


def _validation(arm: Arm) -> Entry:
    (record,) = arm.runs.values()
    if (score := validation_score(record)) is None:
        return Entry({"running": "unfinished", "done": "collapsed"}.get(record.status, record.status), arm=arm)
    text = f"{100 * score:.2f}{'' if record.has_learned else ', collapsed'}"
    return Entry(text, 100 * score, n=1, arm=arm, by_seed={record.settings.seed: 100 * score})
