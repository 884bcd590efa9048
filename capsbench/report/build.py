"""The whole report, from records."""

from collections.abc import Sequence
from dataclasses import dataclass

from capsbench.records.results import Results
from capsbench.report import accuracy, evidence, speed, verdicts
from capsbench.report.cells import Cell, complete, gather, group, select
from capsbench.report.claims import claims_table, unrun_claims
from capsbench.report.table import Entry, Table
from capsbench.settings.names import BASELINE


@dataclass
class Report:
    findings: list[str]
    problems: list[str]  # records that were left out, and why
    tables: list[Table]
    cells: list[Cell]


def build_report(results: Results, selected: str | None = None, baseline: str = BASELINE) -> Report:
    everything = gather(results.records, results.plan)
    cells = complete(select(everything, selected) if selected else everything, baseline)
    tables, findings = [], []
    for members in group(cells, lambda cell: cell.protocol).values():
        if any(cell.runs for cell in members):
            tables.append(accuracy.accuracy_table(members))
        if comparisons := verdicts.compare(members, baseline):
            tables.append(verdicts.verdict_table(comparisons))
            findings += verdicts.findings(comparisons)
    tables += [accuracy.decoder_ablation(cells), accuracy.iterations_ablation(cells), accuracy.affine_table(cells)]
    tables += [accuracy.reconstruction_table(cells), *speed.cost_tables(cells)]
    tables += [evidence.routing_table(cells), evidence.shuffle_table(cells)]
    for number, bench in enumerate(results.benches, 1):
        tables += speed.bench_tables(bench, f"bench-{number}")
    tables += [claims_table(everything, results.predictions), _not_run_table(cells, everything)]
    findings = findings or [f"No verdicts yet: they need a router and {baseline} on one data set, with 3 seeds each."]
    return Report(findings, results.problems, [table for table in tables if table.rows], cells)


def _not_run_table(cells: Sequence[Cell], everything: Sequence[Cell]) -> Table:
    rows = [(f"{c.arm} on {c.dataset}, {c.protocol}", c.command(c.unfilled)) for c in cells if c.unfilled]
    if not any(cell.settings.preset == "standard" for cell in cells):
        rows.append(("The main study, at the standard preset", "capsbench matrix"))
    rows += [(claim.name, claim.command()) for claim in unrun_claims(everything)]
    return Table("not-run", "Not run", ["What", "Command"], [list(map(Entry, row)) for row in rows], labels=2)
