"""The table of each search for a learning rate. Tuning runs enter no other table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from capsbench.records.identity import RunIndex
from capsbench.records.plans import Row
from capsbench.records.tuning import search, validation_accuracy
from capsbench.report.table import Entry, Table, slug
from capsbench.settings.wording import typed
from capsbench.verdicts.arms import Arm, arms_of, dataset_names, group, labelled, protocol_name, without

NOTE = (
    "One run at each learning rate, on a seed that no other table uses. Every router starts from the same three "
    "rates, and gets another while its best lies at an edge."
)


def tuning_arms(index: RunIndex, baseline: str, names: Mapping[str, str]) -> dict[str, list[Arm]]:
    """One for each rate that was tried, by the protocol of its search."""
    tuning = (record for record in index.records if record.settings.is_tuning)
    rows = [Row(settings=r.settings, router_options=r.router_options, seeds=[r.settings.seed]) for r in tuning]
    arms = arms_of(rows, index, dataset_names(record.settings for record in index.records))
    by_protocol = group(arms, lambda arm: protocol_name(without(arm.conditions, "lr")))
    return {
        protocol: [replace(arm, label=arm.router) for arm in labelled(own, baseline, names)]
        for protocol, own in sorted(by_protocol.items())
    }


def tuning_table(protocol: str, arms: Sequence[Arm], index: RunIndex) -> Table:
    rates, rows = sorted({arm.settings.lr for arm in arms}), []
    for (dataset, router), tried in group(arms, lambda arm: (arm.dataset, arm.router)).items():
        entries = {arm.settings.lr: _validation(arm) for arm in tried}
        found = search(tried[0].settings, index)
        chosen = "not yet" if found.rate is None else "failed" if found.has_failed else typed(found.rate)
        choice = Entry(f"{chosen}, the limit" if found.at_edge and not found.has_failed else chosen, found.rate)
        rows.append([Entry(dataset), Entry(router), choice, *(entries.get(rate, Entry("")) for rate in rates)])
    columns = ["Data set", "Router", "Chosen", *map(typed, rates)]
    return Table(f"tuning-{slug(protocol)}", f"Tuning, validation accuracy (%): {protocol}", columns, rows, 2, [NOTE])


def _validation(arm: Arm) -> Entry:
    (record,) = arm.runs.values()
    if (accuracy := validation_accuracy(record)) is None:
        return Entry(record.status.replace("running", "unfinished"), arm=arm)
    text = f"{100 * accuracy:.2f}{'' if record.has_learned else ', collapsed'}"
    return Entry(text, 100 * accuracy, n=1, arm=arm, by_seed={record.settings.seed: 100 * accuracy})
