"""`matrix --tune` and `enter`, and the search behind them."""

import math
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from capsbench.errors import UserError
from capsbench.records.identity import RunIndex
from capsbench.records.plans import Plan, Row, planned_runs
from capsbench.records.results import Results, read_results
from capsbench.records.tuning import search, validation_score
from capsbench.runs.prepare import prepare
from capsbench.settings.definition import TUNING_SEED
from capsbench.settings.study import declare
from capsbench.studies.planning import plan_study, shard_of

from helpers import ROUTERS, RUNS, declared, fake_record, records, report_of, seeds, tables_of, tiny


def completed(row, validation):
    """Runs a row's search on invented records. Test accuracy is best where validation is worst."""
    made = []
    while (found := row.search(RunIndex(made))).chosen is None:
        for run in (run for run, trial in zip(found.runs(), found.trials, strict=True) if not trial.record):
            score = validation(run)
            record = fake_record(1 - (score or 0), score, "diverged" if score is None else "done", router=run.router)
            made.append(record.model_copy(update={"settings": run, "run_id": run.run_id}))
    return found, made


def searched(validation, **choices):
    """For the rate alone."""
    settings = fake_record(**choices).settings
    row = Row(settings=settings, router_options={}, seeds=[0], tuned_on=settings)
    return completed(row, lambda run: validation(rung_of(run)))


def rung_of(run):
    return math.log2(run.lr / 1e-3)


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
    assert sorted(run.settings.lr for run in made) == [1e-3 * 2**rung for rung in range(rungs[0], rungs[1] + 1)]
    assert (found.chosen.rate, found.at_edge) == (1e-3 * 2**chosen, chosen == 8)


@pytest.mark.parametrize("best", [-20, -3, 0, 1, 20])
def test_every_arm_gets_the_same_number_of_trials_and_each_of_its_alternatives(best):
    for row in declared(router=ROUTERS, model=["capsnet", "cnn"], tune=True).rows:
        found, made = completed(row, lambda run: peak_at(best)(rung_of(run)))
        assert len({record.run_id for record in made}) == len(made) == 8
        assert {own for trial in found.trials for own in trial.alternatives} == set(row.alternatives)
        assert "softmax" in {record.settings.loss for record in made}


def test_a_better_loss_and_option_are_kept_together_and_get_a_rate_of_their_own():
    def validation(run):
        is_spread = run.loss == "spread"
        return peak_at(-1 if is_spread else 0)(rung_of(run)) + 0.03 * is_spread + 0.02 * ("temperature" in run.options)

    plan = declared(router="em", tune=True)
    found, made = completed(plan.rows[0], validation)
    assert found.chosen.choices == {"lr": 5e-4, "options.temperature": 0.1, "loss": "spread"}
    by_hand = fake_record(router="em", seed=2, **found.chosen.choices)
    assert planned_runs(plan.rows, RunIndex(made)).seeds[2].run_id == by_hand.run_id
    report = report_of(Results([*made, by_hand], plans=[plan]))
    assert [(arm.label, list(arm.runs)) for study in report.studies for arm in study.arms] == [("em", [2])]
    assert "lr=0.0005 (temperature=0.1, loss=spread) on mnist" in " ".join(report.methods)
    tried = tables_of(Results(made, plans=[plan]))["tuning-standard"]
    assert [row[1:3] for row in tried if row[2]] == [["em (temperature=0.1, loss=spread)", "0.0005"]]


def test_the_other_form_of_a_router_has_the_id_that_it_has_by_hand():
    (row,) = declared(router="self", tune=True).rows
    found, _ = completed(row, lambda run: 0.5 if run.options else 0.9)
    assert row.runs(found.chosen)[0].run_id == fake_record(router="self", **{"options.mean_coupling": False}).run_id


def test_what_a_user_or_a_papers_preset_chose_is_not_tuned():
    def tried(**keywords):
        return [(own.name, own.value) for own in declared(tune=True, **keywords).rows[0].alternatives]

    assert tried(router="em") == [("options.temperature", 0.1), ("loss", "spread"), ("loss", "softmax")]
    assert tried(router="em", loss="margin") == [("options.temperature", 0.1)]
    assert tried(router="dynamic", capsule_layers=2) == [("loss", "softmax")]  # its W is calibrated
    assert tried(router="dynamic", preset="paper") == []


def test_a_users_router_declares_its_options_and_its_own_loss():
    Path("mine").mkdir()
    Path("mine/hinge.py").write_text("from capsbench import Loss\n\nclass Hinge(Loss):\n    pass\n")
    router = "from capsbench import Router\n\nclass Mine(Router):\n    tunable = {{{}: [{}], 'loss': ['hinge.py']}}\n"
    Path("mine/mine.py").write_text(router.format("'zero_logit'", "False, True"))
    (row,) = declared(router="mine/mine.py", tune=True).rows
    assert [own.value for own in row.alternatives] == [True, "hinge", "softmax"]
    by_hand = fake_record(router="mine/mine.py", loss="mine/hinge.py").settings
    assert row.alternatives[1].applied(row.settings).run_id == by_hand.run_id
    for name, value, message in [("'epochs'", 99, "has no such option"), ("'weight_std'", -1, "weight_std")]:
        Path("mine/mine.py").write_text(router.format(name, value))
        with pytest.raises(UserError, match=message):
            declared(router="mine/mine.py", tune=True)


def test_with_uneven_classes_it_goes_by_balanced_accuracy_and_goes_lower_from_a_collapse():
    def record(rung, accuracy, balanced, commonest):
        made = fake_record(validation=accuracy, lr=1e-3 * 2**rung, seed=TUNING_SEED)
        made.data.test_counts = [90, 10]
        made.metrics.validation_balanced_accuracy, made.metrics.validation_commonest_prediction = balanced, commonest
        return made

    settings, collapsed = fake_record().settings, [record(rung, 0.9, 0.5, 1) for rung in (-1, 0, 1)]
    assert search(settings, RunIndex(collapsed)).trials[-1].rung == -2
    made = [record(-1, 0.91, 0.6, 0.97), record(0, 0.85, 0.8, 0.8), collapsed[2]]
    assert search(settings, RunIndex(made)).chosen.rung == 0


def test_routers_meet_at_their_own_rates_and_tuning_runs_enter_no_verdict():
    made = []
    for router, best, accuracy in (("none", 0, 0.8), ("em", 2, 0.9)):
        found, runs = searched(peak_at(best), router=router)
        made += runs + [fake_record(accuracy + s / 1000, router=router, lr=found.chosen.rate, seed=s) for s in range(3)]
    found = tables_of(made)
    assert [name for name in found if name.startswith(("accuracy", "verdicts"))] == [
        *("accuracy-standard-tuned", "verdicts-standard-tuned")
    ]
    assert [(row[3], row[4], row[7]) for row in found["verdicts-standard-tuned"]] == [("3", "+10.00", "better")]
    assert found["tuning-standard"] == [
        ["mnist", "none", "0.001", "89.00", "90.00", "89.00", "", ""],
        ["mnist", "em", "0.004", "87.00", "88.00", "89.00", "90.00", "89.00"],
    ]
    plans = [declared(router=["none", "em"], tune=tune) for tune in (True, False)]
    for row in plans[0].rows:
        row.trials, row.alternatives = 0, []
    untuned = tables_of(Results(made + [fake_record(0.7, router="em", seed=seed) for seed in range(3)], plans=plans))
    assert untuned["verdicts-study-ad_hoc"] == found["verdicts-standard-tuned"]
    assert untuned["verdicts-study-ad_hoc_2"][0][7] == "worse (untuned)"


@pytest.mark.parametrize(
    ("keywords", "is_tuned"),
    [
        ({}, True),
        ({"router": "em", "iterations": [2, 3]}, True),
        ({"router": "em", "dataset": ["mnist", "digits"]}, False),
        ({"tune": False}, False),
        ({"lr": 0.01}, False),
        ({"validation": False}, False),
        ({"preset": "matrix", "router": ["none", "em"]}, False),
    ],
)
def test_a_comparison_is_tuned_unless_its_rate_is_fixed(keywords, is_tuned):
    assert {bool(row.tuned_on) for row in declared(**{"tune": None} | keywords).rows} == {is_tuned}


def test_select_chooses_among_tuned_arms_which_stay_tuned():
    plan, made = declared(router=["none", "em"], recon_weight=[0, 0.01], tune=True), []
    for row in plan.rows:
        row.trials, row.alternatives = 0, []
        choices = {"router": row.settings.router, "recon_weight": row.settings.recon_weight}
        found, trials = searched(peak_at(0), **choices)
        accuracy = 0.7 + 10 * row.settings.recon_weight + 0.1 * (row.settings.router == "em")
        made += trials + [fake_record(accuracy, accuracy, lr=found.chosen.rate, seed=s, **choices) for s in range(3)]
    found = tables_of(Results(made, plans=[plan]), select="recon_weight")
    assert found["accuracy-study-ad_hoc"][1] == ["em", "90.00 ± 0.00 (n=3), recon_weight=0.01 (of 2)"]
    assert found["verdicts-study-ad_hoc"][0][7] == "better"


def test_a_rate_that_was_chosen_across_folds_is_named_in_the_verdict():
    made = []
    for router, accuracy in (("none", 0.8), ("em", 0.9)):
        found, runs = searched(peak_at(0), router=router, folds=3)
        made += runs + [fake_record(accuracy, router=router, lr=found.chosen.rate, folds=3, seed=s) for s in range(3)]
    assert report_of(Results(made)).tables[1].rows[0][7].text == "better (rate chosen on test folds)"


def test_each_fold_is_tuned_without_its_test_images(cli):
    cli("matrix", *tiny(router="none", folds=2, test_limit=None), "--trials", 3, "--no-mlflow")
    for seed in (0, 1):
        (run,) = (record.settings for record in records() if record.settings.seed == seed)
        trials = [record for record in records() if record.settings.fold == seed]
        best = max(trials, key=lambda record: record.metrics.validation_accuracy).metrics.validation_accuracy
        assert len(trials) == 3 and run.lr in {r.settings.lr for r in trials if r.metrics.validation_accuracy == best}
        tested, theirs = (prepare(own, Path()).test.images for own in (run, trials[0].settings))
        assert torch.equal(tested, theirs)
    (study,) = report_of(read_results(RUNS)).studies
    assert [(len(arm.done), arm.tuning.is_across_folds) for arm in study.arms] == [(2, False)]


def test_a_proxy_is_at_least_a_quarter_of_the_run(cli):
    command = ["matrix", *tiny(max_steps=41), "--dry-run", "--tune-on"]
    assert "--tune-on max_steps=11" in " ".join(cli(*command, "max_steps=10", code=1).err.split())
    assert "awaits tuning" in cli(*command, "max_steps=11").out


def test_a_borrowed_rate_is_named_in_the_verdict():
    made, rows = [], []
    for router, best in (("none", 0), ("em", 1)):
        found, runs = searched(peak_at(best), router=router)
        own = [
            fake_record(0.8 + best / 10, router=router, dataset="digits", lr=found.chosen.rate, seed=s)
            for s in range(3)
        ]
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


def test_if_every_trial_collapses_no_seed_trains_and_the_command_fails(cli):
    cli("new-router", "flat")
    Path("flat.py").write_text(Path("flat.py").read_text().replace("votes.agree(", "0 * votes.agree("))
    result = cli("matrix", *tiny(router="flat.py"), "--seeds", 1, "--trials", 5, "--no-mlflow", code=1)
    assert "Its tuning failed" in " ".join(result.out.split()) and "1 failed" in cli("status").out
    assert [record.settings.is_tuning for record in records()] == [True] * 5
    assert min(record.settings.lr for record in records()) == 3e-3 / 4
    (search_table,) = (rows for name, rows in tables_of(read_results(RUNS)).items() if name.startswith("tuning"))
    assert {row[2] for row in search_table} == {"failed"}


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
    command = ["matrix", *tiny(router="none,em", max_steps=12), "--seeds", 2, "--trials", 5, "--no-mlflow"]
    dry = cli(*command, "--dry-run").out
    assert "10 cells: 10 missing" in dry and dry.count("awaits tuning") == 4
    cli(*command, "--shard", "1/2")
    assert {record.settings.seed for record in records()} == {0, TUNING_SEED} and "2 missing" in cli("status").out

    for run in (record.settings for record in records() if record.settings.seed == 0):
        tried = [r for r in records() if r.settings.is_tuning and r.settings.router == run.router]
        (own,) = (r for r in tried if r.settings == run.model_copy(update={"seed": TUNING_SEED}))
        assert len(tried) == 5 and validation_score(own) == max(validation_score(r) or 0 for r in tried)

    lost = next(record for record in records() if record.settings.is_tuning and not record.settings.options)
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
