"""`matrix --tune` and `enter`, and the search behind them."""

import math
import re
import shlex
import shutil
from pathlib import Path

import pytest

from capsbench.records.identity import RunIndex
from capsbench.records.plans import Plan, Row
from capsbench.records.results import Results, read_results
from capsbench.records.tuning import search
from capsbench.settings.definition import TUNING_SEED
from capsbench.settings.study import declare
from capsbench.studies.planning import plan_study, shard_of

from helpers import RUNS, declared, fake_record, records, report_of, seeds, tables_of, tiny


def searched(validation, **choices):
    """Runs the search on invented records. Test accuracy is best where validation is worst."""
    made = []
    while (found := search(fake_record(**choices).settings, RunIndex(made))).rate is None:
        for lr in [rate for rate, record in found.tried.items() if record is None]:
            score = validation(math.log2(lr / 1e-3))
            status = "diverged" if score is None else "done"
            made.append(fake_record(1 - (score or 0), score, status, lr=lr, seed=TUNING_SEED, **choices))
    return found, made


def peak_at(best):
    return lambda rung: 0.9 - abs(rung - best) / 100


@pytest.mark.parametrize(
    ("validation", "chosen", "rungs"),
    [
        (peak_at(0), 0, (-1, 1)),
        (peak_at(3), 3, (-1, 4)),
        (peak_at(-1), -1, (-2, 1)),
        (peak_at(20), 8, (-1, 8)),
        (lambda rung: 1.0, 0, (-1, 1)),
        (lambda rung: None if rung > -3 else peak_at(-3)(rung), -3, (-4, 1)),
    ],
)
def test_fault_16_the_search_goes_by_validation_and_extends_while_the_best_is_at_an_edge(validation, chosen, rungs):
    found, made = searched(validation)
    assert list(found.tried) == [1e-3 * 2**rung for rung in range(rungs[0], rungs[1] + 1)] and len(made) >= 3
    assert (found.rate, found.at_edge) == (1e-3 * 2**chosen, chosen == 8)


def test_routers_meet_at_their_own_rates_and_tuning_runs_enter_no_verdict():
    made = []
    for router, best, accuracy in (("none", 0, 0.8), ("em", 2, 0.9)):
        found, runs = searched(peak_at(best), router=router)
        made += runs + [fake_record(accuracy + s / 1000, router=router, lr=found.rate, seed=s) for s in range(3)]
    found = tables_of(made)
    assert [name for name in found if name.startswith(("accuracy", "verdicts"))] == [
        *("accuracy-standard-tuned", "verdicts-standard-tuned")
    ]
    assert [(row[3], row[4], row[7]) for row in found["verdicts-standard-tuned"]] == [("3", "+10.00", "better")]
    assert found["tuning-standard"] == [
        ["mnist", "none", "0.001", "89.00", "90.00", "89.00", "", ""],
        ["mnist", "em", "0.004", "87.00", "88.00", "89.00", "90.00", "89.00"],
    ]
    plans = [declared(router=["none", "em"], tune=tune) for tune in (True, None)]
    untuned = tables_of(Results(made + [fake_record(0.7, router="em", seed=seed) for seed in range(3)], plans=plans))
    assert untuned["verdicts-standard-tuned"] == found["verdicts-standard-tuned"]
    assert untuned["verdicts-standard"][0][7] == "worse (untuned)"


def test_a_rate_that_was_chosen_across_folds_is_named_in_the_verdict():
    made = []
    for router, accuracy in (("none", 0.8), ("em", 0.9)):
        found, runs = searched(peak_at(0), router=router, folds=3)
        made += runs + [fake_record(accuracy, router=router, lr=found.rate, folds=3, seed=s) for s in range(3)]
    assert report_of(Results(made)).tables[1].rows[0][7].text == "better (rate chosen on test folds)"


def test_a_borrowed_rate_is_named_in_the_verdict():
    made, rows = [], []
    for router, best in (("none", 0), ("em", 1)):
        found, runs = searched(peak_at(best), router=router)
        own = [fake_record(0.8 + best / 10, router=router, dataset="digits", lr=found.rate, seed=s) for s in range(3)]
        made += runs + own
        rows.append(Row(settings=own[0].settings, router_options={}, seeds=[0, 1, 2], tuned_on=found.settings))
    table = report_of(Results(made, plans=[Plan(rows=rows)])).tables[1]
    assert table.rows[0][7].text == "better (borrowed rate)" and "the search with dataset=mnist" in " ".join(
        table.notes
    )


@pytest.mark.parametrize(("gap", "wording"), [(0.008, "better (rate-sensitive)"), (0.012, "better")])
def test_a_gap_smaller_than_what_a_neighbouring_rate_moves_is_marked(gap, wording):
    made = [run for router in ("none", "em") for run in searched(peak_at(0), router=router)[1]]
    made += seeds(0.9, 0, router="none") + seeds(0.9 + gap, 0.1, router="em")
    assert tables_of(made)["verdicts-standard-tuned"][0][7] == wording


def test_r26_a_search_in_which_every_rate_collapses_fails_and_says_so(cli):
    cli("new-router", "flat")
    Path("flat.py").write_text(Path("flat.py").read_text().replace("votes.agree(", "0 * votes.agree("))
    err = " ".join(cli("matrix", *tiny(router="flat.py"), "--seeds", 1, "--tune", "--no-mlflow").err.split())
    assert re.search(r"the tuning of flat@\w+ on digits failed", err) and "tuning failed" in cli("report").out
    (search_table,) = (rows for name, rows in tables_of(records()).items() if name.startswith("tuning"))
    assert search_table[0][2] == "failed"


@pytest.mark.parametrize("name", ["main", "small"])
@pytest.mark.parametrize("count", [2, 3, 4, 30])
def test_shards_keep_a_seeds_routers_together_and_cover_the_study_once(name, count):
    plan = plan_study(declare(name), bf16=False).rows

    def cells(part):
        return [(row.settings.dataset, seed, row.settings.router) for row in part for seed in row.seeds]

    shards = [cells(shard_of(plan, index + 1, count)) for index in range(count)]
    assert sorted(cell for shard in shards for cell in shard) == sorted(cells(plan))
    assert all(len(shard) == 4 * len({cell[:2] for cell in shard}) for shard in shards)
    assert max(map(len, shards)) - min(map(len, shards)) <= 4


def test_a_tuned_matrix_plans_shards_resumes_and_reports(cli):
    command = ["matrix", *tiny(router="none,em", max_steps=12), "--seeds", 2, "--tune", "--no-mlflow"]
    dry = cli(*command, "--dry-run").out
    assert "10 cells: 10 missing" in dry and dry.count("awaits tuning") == 4
    cli(*command, "--shard", "1/2")
    assert {record.settings.seed for record in records()} == {0, TUNING_SEED} and "2 missing" in cli("status").out

    known = RunIndex(records())
    for record in (record for record in records() if record.settings.seed == 0):
        tried = [r for r in records() if r.settings.is_tuning and r.settings.router == record.settings.router]
        best = max(r.metrics.validation_accuracy for r in tried)
        assert search(record.settings, known).tried[record.settings.lr].metrics.validation_accuracy == best
        assert min(r.settings.lr for r in tried) < record.settings.lr < max(r.settings.lr for r in tried)

    lost = next(record for record in records() if record.settings.is_tuning and record.settings.lr == 3e-3)
    shutil.rmtree(RUNS / lost.run_id)
    assert "awaits tuning" in cli("status").out
    err = cli(*command).err
    assert "Tuning: 1 run." in err and "The seeds: 2 runs." in err and "0 to run" in cli(*command).err
    cli("report", "--out", "report")
    assert list(Path("report").glob("tuning-*.png")) and Path("report/report.md").read_text().count("(n=2)") >= 2

    cli(*command, "--router", "none", "--recon-weight", 0, "--tune-on", "recon-weight=0.0005", "--time-limit", "0s")
    what, missing = next(row for row in tables_of(read_results(RUNS))["not-run"] if "recon_weight=0" in row[0])
    cli(*shlex.split(missing)[1:], "--no-mlflow", "--device", "cpu")
    none = [r.settings for r in records() if r.settings.router == "none" and not r.settings.is_tuning]
    assert what.startswith("none") and len(none) == 4 and len({settings.lr for settings in none}) == 1


def test_tuning_without_validation_images_is_refused(cli):
    assert "--validation true" in cli("matrix", *tiny(validation=False), "--tune", code=1).err and not records()
