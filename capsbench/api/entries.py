"""Entering a router: its runs, and a folder for a paper and a pull request. And verifying such a folder."""

import random
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import stdev
from typing import NamedTuple

from capsbench.api.reproduce import reproduce
from capsbench.api.results import gather_results, make_report
from capsbench.api.view import View
from capsbench.bench.request import Request, benchmark
from capsbench.console import counted, quietly, say
from capsbench.errors import UserError
from capsbench.extensions.finding import Extension, builtin_source, find
from capsbench.extensions.loading import is_trusted
from capsbench.files import write_atomically
from capsbench.records import archive
from capsbench.records.bench import Bench
from capsbench.records.plans import Plan, Row, planned_runs
from capsbench.records.results import Results, read_results
from capsbench.records.schema import Document, Record
from capsbench.report.build import Report
from capsbench.report.folder import TABLE, entry_table, write_entry
from capsbench.runs.resolve import own_settings
from capsbench.settings.choices import OPTION
from capsbench.settings.definition import Settings
from capsbench.settings.entry import PRETRAINED, SUITES, datasets_of, entry
from capsbench.settings.names import BASELINE
from capsbench.settings.presets import option_departures
from capsbench.settings.study import Study, declare
from capsbench.settings.wording import backbone_of
from capsbench.stop import Stop
from capsbench.studies.planning import attach_data, plan_study
from capsbench.verdicts.arms import group

RUNS = "runs"  # in an entry's folder
TOLERATED_SPREADS = 3  # of the baseline's seeds, beyond the margin: another machine rounds otherwise


class Finding(NamedTuple):
    is_well: bool
    text: str


def conclude(runs: Iterable[Settings], results_dir: Path, out: Path, device: object) -> Report:
    """Times the entrant whose runs these are beside its rivals, and writes its folder."""
    trained, trials = read_results(results_dir), {run.run_id for run in runs if run.is_tuning}
    entries = (plan for plan in trained.studies if plan.study and plan.study.entrant)
    plan = min(entries, key=lambda plan: (len(trials - plan.ids), len(plan.ids)))
    settings = _own_rows(plan)[0].settings
    _time(plan, trained, results_dir, device)
    if (out / TABLE).exists() and not any((out / RUNS).glob("*/*.safetensors")):
        shutil.rmtree(out / RUNS, ignore_errors=True)  # copies, which may be of an earlier version
    wanted = {record.run_id for record in trained.runs_of(plan)}
    archive.copy(results_dir, out / RUNS, lambda document: _belongs(document, wanted, plan))
    write_entry(report := _report_on(plan, out / RUNS), out)
    source = settings.router_source or builtin_source("router", settings.router) or ""
    write_atomically(out / f"{settings.router}.py", source.encode())
    return report


def verify(
    folder: Path, data_dir: Path, device: object = None, trust_source: bool = False, run: str | None = None
) -> Iterator[Finding]:
    """Checks an entry against the suite as it is declared here, and then trains one of its runs again."""
    results = read_results(folder / RUNS)
    plan = next((plan for plan in reversed(results.studies) if plan.study and plan.study.entrant), None)
    if not (plan and plan.study and results.records):
        raise UserError(f"{folder} is no entry. `capsbench enter` leaves one, with its records in {RUNS}/.")
    for record in results.records:
        own_settings(record, trust_source)
    for file in folder.glob("*.py") if _own_rows(plan)[0].settings.router_source else ():
        if not trust_source and not is_trusted(find("router", str(file)).source or ""):
            raise UserError(f"Verifying runs {file}, which you have not run before. Read it, then pass --trust-source.")
    found = list(_checks(plan, results, folder, data_dir))
    yield from found
    if all(finding.is_well for finding in found):
        seeds = [record for record in results.runs_of(plan) if not record.settings.is_tuning]
        if not (chosen := [record for record in seeds if record.metrics and record.run_id.startswith(run or "")]):
            raise UserError(f"The entry has no finished run {run!r}.")
        yield _rerun(random.choice(chosen), plan, folder, data_dir, device)


def _checks(plan: Plan, results: Results, folder: Path, data_dir: Path) -> Iterator[Finding]:
    assert plan.study
    suite, rows = _suite(plan), _own_rows(plan)
    is_suite = (plan.study.version, plan.study.margin) == (suite.version, suite.margin)
    yield Finding(is_suite, f"It is an entry to version {suite.version} of the suite, with its margin.")
    yield Finding(not results.problems, " ".join(["Every file can be read.", *results.problems]))

    first, file = rows[0].settings, folder / f"{rows[0].settings.router}.py"
    names = dict.fromkeys(name for row in rows for name in option_departures(row.settings, row.router_options))
    options = {OPTION + name: list(dict.fromkeys(row.router_options[name] for row in rows)) for name in names}
    expected = plan_study(
        entry(str(file) if first.router_source else first.router, dict(options), (), first.is_pretrained), bf16=False
    )
    attach_data(expected, data_dir, folder / RUNS, fetch=True)

    def identities(some: list[Row]) -> set[object]:
        index = results.index
        return {
            (index.identity(run), row.tuned_on and index.identity(row.tuned_on)) for row in some for run in row.runs()
        }

    covered = f"on {', '.join(datasets_of(suite))}"
    yield Finding(
        identities(rows) == identities(_own_rows(expected)),
        f"It planned {file.name} under the suite's protocol, {covered}.",
    )
    planned = planned_runs(expected.rows, results.index)
    records = map(results.index.find, planned.tuning + planned.seeds)
    is_whole = not planned.waiting and all(record and record.is_final for record in records)
    yield Finding(
        is_whole,
        f"It has every search, and all {counted(len(planned.seeds + planned.waiting), 'run')} at the chosen rates.",
    )
    is_sound = all(
        r.run_id == r.settings.run_id and (not r.metrics or r.step == r.settings.max_steps) for r in results.records
    )
    yield Finding(is_sound, "Each record has the id and the length that its settings give.")
    written = (folder / TABLE).read_text(encoding="utf-8") if (folder / TABLE).exists() else ""
    yield Finding(written == entry_table(_report_on(plan, folder / RUNS)), f"{TABLE} is what its records give.")


def _rerun(claimed: Record, plan: Plan, folder: Path, data_dir: Path, device: object) -> Finding:
    again = reproduce(claimed.run_id, folder / RUNS, data_dir=data_dir, device=device, trust_source=True)
    then, now = again.test_accuracy
    index, dataset = gather_results(folder / RUNS).index, claimed.settings.dataset
    rows = [
        row
        for row in plan.rows
        if (row.settings.method, row.settings.data_hash) == (BASELINE, claimed.settings.data_hash)
    ]
    found = (index.get(run_id) for row in rows for run_id in row.with_ids(index).run_ids.values())
    baseline = [record.metrics.test_accuracy for record in found if record and record.metrics]
    tolerance = _suite(plan).margin_on(dataset) / 100 + (
        TOLERATED_SPREADS * stdev(baseline) if len(baseline) > 1 else 0
    )
    measured = (
        again.status[1] if now is None else f"{now:.2%}{', with identical weights' if again.identical_weights else ''}"
    )
    text = f"{claimed.title}: claimed {then:.2%}, measured {measured}. They may differ by {100 * tolerance:.2f} points."
    return Finding(then is not None and now is not None and abs(now - then) <= tolerance, text)


def _report_on(plan: Plan, results_dir: Path) -> Report:
    """From an entry's own folder and the published runs, so that anyone can make the same."""
    results, router = gather_results(results_dir), _own_rows(plan)[0].settings.extension("router")
    return make_report(results, View(studies=[str(results.studies[-1].name)], names=_plain_name(router, results)))


def _suite(plan: Plan) -> Study:
    return declare(PRETRAINED if plan.rows[0].settings.is_pretrained else SUITES[0])


def _own_rows(plan: Plan) -> list[Row]:
    return [
        row for row in plan.rows if not row.is_published and plan.study and row.settings.router == plan.study.entrant
    ]


def _belongs(document: Document, run_ids: set[str], plan: Plan) -> bool:
    if isinstance(document, Plan):
        planned = [row.settings for row in plan.rows]
        return all(row.settings in planned for row in document.rows) and bool(document.study and document.study.entrant)
    if isinstance(document, Bench):
        return any(timed.method == _own_rows(plan)[0].settings.method for timed in document.measurements)
    return isinstance(document, Record) and document.run_id in run_ids


def _plain_name(router: Extension, results: Results) -> dict[str, str]:
    """Without its hash, unless a rival has that name."""
    rivals = {record.settings.method for record in results.records}
    return {} if router.name in rivals else {router.label: router.name}


def _time(plan: Plan, trained: Results, results_dir: Path, device: object) -> None:
    """All in the same rounds, since even the ratios of step times differ between processors."""
    classes = {record.settings.data_hash: len(record.data.classes) for record in trained.records if record.data}
    timed = [{(m.method, m.backbone or m.size.dataset) for m in own.measurements} for own in trained.benches]
    for backbone, every in group((row.settings for row in plan.rows), backbone_of).items():
        first = every[0]
        if any({(own.method, backbone or own.dataset) for own in every} <= found for found in timed):
            continue
        say("Timing it beside its rivals.")
        routers = list(dict.fromkeys(settings.method_extension.reference for settings in every))
        request = Request(
            routers, {"preset": first.preset, "precision": first.precision}, axes={"batch": [first.batch_size]}
        )
        if backbone:
            request.choices |= {"backbone": first.backbone, "backbone_size": first.backbone_size}
            request.axes = {**request.axes, "classes": sorted({classes.get(own.data_hash, 10) for own in every})}
        else:
            request.datasets = list(dict.fromkeys(settings.dataset for settings in every))
        with suppress(UserError), quietly(True):  # the step times are then left blank
            benchmark(request, device, results_dir, Stop())
