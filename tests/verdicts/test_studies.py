"""A study is judged from its statement and its own runs, whatever else the folder holds."""

import json
import shutil
from pathlib import Path

import pytest

import capsbench
from capsbench.api.results import make_report
from capsbench.api.view import View
from capsbench.records.folders import PUBLISHED_DIR
from capsbench.records.plans import save_plan
from capsbench.records.results import Results, read_results
from capsbench.records.schema import ProbeResult
from capsbench.settings.study import declare
from capsbench.verdicts.claims import judge_claim
from capsbench.verdicts.studies import judge_studies

from helpers import ROOT, RUNS, declared, fake_record, report_of, seeds, store, tiny


def four_routers():
    return [
        r
        for name, accuracy in {"none": 0.9, "dynamic": 0.91, "em": 0.9, "static": 0.8}.items()
        for r in seeds(accuracy, name != "none", router=name)
    ]


def verdicts(study):
    return [(c.arm.label, c.control.label, c.verdict) for c in study.comparisons]


def test_no_added_run_or_study_changes_a_verdict():
    made, plan = four_routers(), declared(router=["none", "dynamic"])
    (alone,) = judge_studies(Results(made[:6], plans=[plan]))
    made += [fake_record(0.1, router=router, seed=3) for router in ("none", "dynamic")]
    first, second, loose = judge_studies(Results(made, plans=[declared(router=["none", "dynamic", "em"]), plan]))
    assert verdicts(first) == verdicts(alone) and first.comparisons[0].verdict.p < second.comparisons[0].verdict.p
    assert [(study.name, study.status) for study in (first, second, loose)] == [
        *(("ad hoc", "planned"), ("ad hoc 2", "planned"), ("exploratory", "exploratory"))
    ]
    assert [(c.arm.label, c.seeds) for c in loose.comparisons] == [("dynamic", 4), ("em", 3), ("static", 3)]


def test_the_published_report_shows_the_declared_studies_and_each_probe_once():
    report = report_of(read_results(PUBLISHED_DIR))
    *planned, main_job, quick = report.studies
    examples = {path.stem: str(path) for path in ROOT.glob("examples/*/*.toml")}
    newest = {own.name.removesuffix(" 2"): own.statement for own in sorted(planned, key=lambda own: own.name)}
    assert all(study.question == declare(examples.get(name, name)).question for name, study in newest.items())
    assert [s.title for s in (main_job, quick)] == [
        f"{p} (read_out=fixed) (exploratory)" for p in ("standard", "quick")
    ]
    attention = [
        arm
        for study in report.studies
        for arm in study.arms
        if (arm.router, arm.dataset) == ("attention", "fashion-mnist")
    ]
    assert len({repr(arm.accuracies) for arm in attention if arm.protocol.startswith("small (read_out=fixed),")}) == 1
    assert [table.name for table in report.tables if table.name.startswith("probe-pgd-1000")] == [
        "probe-pgd-1000-study-full",
        "probe-pgd-1000-study-small",
    ]


def test_a_report_of_one_study_shows_no_other_studys_tuning():
    report = make_report(read_results(PUBLISHED_DIR), View(studies=["small-reconstruction"]))
    (table,) = report.only(["tuning"]).tables
    assert [(row[0].text, row[1].text) for row in table.rows] == [
        ("mnist", router) for router in ("none", "attention", "dynamic", "em")
    ]


def test_more_seeds_or_data_sets_extend_a_study_and_another_margin_makes_a_new_one():
    routers = {"router": ["none", "dynamic"]}
    plans = [
        declared(None, seed=[0, 1], **routers),
        declared(None, seed=[2], **routers),
        declared(dataset="digits", **routers),
    ]
    (study,) = judge_studies(Results(four_routers()[:6], plans=plans))
    assert [(c.arm.dataset, c.seeds) for c in study.comparisons] == [("mnist", 3), ("digits", 0)]
    wide = judge_studies(Results(four_routers()[:6], plans=[*plans, declared(margin=5, **routers)]))
    assert [study.comparisons[0].word for study in wide] == ["better", "negligible"]


@pytest.mark.parametrize(
    ("keywords", "pairs"),
    [
        ({"model": ["capsnet", "cnn"], "router": "dynamic"}, ["dynamic vs cnn"]),
        ({"router": ["em", "dynamic"]}, ["dynamic vs em"]),
        ({"router": ["none", "em"], "baseline": "EM"}, ["none vs em"]),
        ({"router": "em", "iterations": [1, 3]}, ["em (iterations=1) vs em"]),
        ({"router": "em", "lr": [0.1, 0.2]}, ["em (lr=0.2) vs em (lr=0.1)"]),
        ({"router": ["none", "em", "vb"], "comparisons": ["vb vs em"]}, ["vb vs em"]),
        ({"router": ["em", "none", "vb"], "comparisons": "all"}, ["em vs none", "vb vs none", "vb vs em"]),
        (
            {"router": ["none", "em"], "flip": [False, True], "baseline": "flip=false"},
            ["em (flip=true) vs em", "none (flip=true) vs none"],
        ),
        ({"router": ["none", "em"], "model": ["capsnet", "cnn"], "capsule_layers": 2}, ["em vs none", "cnn vs none"]),
        ({"router": "em"}, []),
    ],
    ids=str,
)
def test_a_study_has_its_own_baseline_and_comparisons(keywords, pairs):
    (study,) = judge_studies(Results([], plans=[declared(**keywords)]))
    assert [f"{arm} vs {control}" for arm, control, _ in verdicts(study)] == pairs


def test_another_baseline_can_be_asked_for_and_is_called_unplanned(cli):
    store(four_routers()), save_plan(declared(router=["none", "dynamic", "em"], name="mine", question="Why?"), RUNS)
    assert "not planned" not in (own := cli("report", "--baseline", "none")).err and "Why?" in own.out
    other = cli("report", "--baseline", "static", "--study", "mine")
    assert "was not planned in mine" in other.err and "em is better than static" in other.out
    assert capsbench.compare(study="mine").planned.all() and not capsbench.compare(baseline="em").planned.any()
    assert "Choose from: exploratory, mine" in cli("report", "--study", "yours", code=1).err


def test_flags_declare_a_study_that_status_the_report_and_mlflow_all_read(cli):
    flags = ["--name", "trial", "--question", "Is <b> better?", "--compare", "none vs em", "--margin", 2]
    cli("matrix", *tiny(router="none,em", tune=False), "--seeds", 1, *flags)
    status = " ".join(cli("status").out.split())
    assert "Study trial. Is <b> better? It compares none vs em, with a margin of 2 points. Done: 2 of 2 runs." in status
    report = json.loads(cli("report", "--format", "json").out)
    assert [(study["name"], study["margin"]) for study in report["studies"]] == [("trial", 2)]
    assert json.loads(cli("report", "--format", "json", "--from-mlflow", f"sqlite:///{RUNS}/mlflow.db").out) == report


def test_a_folder_of_format_2_reports_as_exploratory_and_its_runs_are_found(cli):
    shutil.copytree(Path(__file__).parents[1] / "records/tuned-format-2", RUNS)
    (found,) = capsbench.compare().itertuples()
    assert (found.study, found.router, found.n) == ("exploratory", "mine@c471de", 3)
    assert found.protocol.endswith("tuned") and "missing" not in cli("status").out
    flags = "--dataset digits --preset quick --channels 8 --types 2 --batch-size 32 --recon-weight 0 --max-steps 60"
    command = ["matrix", *flags.split(), "--router", f"none,{RUNS}/mine.py", "--seeds", 3, "--tune", "--no-mlflow"]
    command += ["--read-out", "fixed", "--trials", 0]
    assert " 0 to run" in cli(*command).err and capsbench.compare().study.tolist() == ["ad hoc"]
    assert capsbench.load("692ebac066bb").classes == list("0123456789")


def claimed(made, name, **keywords):
    study, *_ = judge_studies(Results(made, plans=[declared(claims=[name], **keywords)]))
    (outcome,) = judge_claim(name, [study])
    return outcome


@pytest.mark.parametrize(
    ("name", "gap", "verdict"),
    [
        ("three-passes", -0.01, "contradicted"),
        ("decoder", 0.015, "supported"),
        ("decoder-and-routing", 0.03, "supported"),
    ],
)
def test_the_contrasts_of_table_1(name, gap, verdict):
    made = seeds(0.95, 0, router="none") + seeds(0.95, 0, router="none", recon_weight=0)
    made += seeds(0.94) + seeds(0.91, 0, recon_weight=0)
    outcome = claimed(made, name, router=["none", "dynamic"], recon_weight=[0.0005, 0])
    assert outcome.estimate.mean == pytest.approx(gap, abs=1e-3) and outcome.word == verdict


def test_the_affine_claim_needs_like_familiar_accuracy():
    grid = {"dataset": "affnist-synth", "router": "dynamic", "model": ["capsnet", "cnn-matched"]}
    made = seeds(0.8, dataset="affnist-synth") + seeds(0.75, 0, dataset="affnist-synth", model="cnn-matched")
    assert claimed(made, "affine", **grid)[3:] == ("supported", "the gap is less than the authors'")
    older = seeds(0.1, dataset="affnist-synth", model="cnn-matched")
    for record in older:
        record.settings = record.settings.model_copy(update={"data_hash": "of another version"})
        record.run_id = record.settings.run_id
    assert claimed(made + older, "affine", **grid)[3:] == ("supported", "the gap is less than the authors'")
    made[0].metrics.familiar_accuracy = 0.96
    assert claimed(made, "affine", **grid)[3:] == ("undecided", "familiar accuracies differ by 1.00")


def test_the_claim_on_attacks_takes_each_networks_strongest():
    made = seeds(0.9, dataset="fashion-mnist") + seeds(0.9, dataset="fashion-mnist", model="cnn-matched")
    for record in made:
        left = {"pgd": 0.7, "vote-attack": 0.5} if record.settings.has_router else {"pgd": 0.6}
        common = {"unit": "epsilon", "images": 1000, "weights_sha256": "", "environment": record.environment}
        for name, accuracy in left.items():
            points = [{"strength": 0.03, "measures": {"accuracy": accuracy}}]
            record.probes.append(ProbeResult(probe=name, points=points, **common))
    outcome = claimed(
        made, "attacks-dynamic", dataset="fashion-mnist", router="dynamic", model=["capsnet", "cnn-matched"]
    )
    assert outcome.estimate.mean == pytest.approx(-0.1) and outcome.word == "contradicted"
    for record in made[3:]:
        record.probes[0].probe = "fgsm"
    unlike = claimed(
        made, "attacks-dynamic", dataset="fashion-mnist", router="dynamic", model=["capsnet", "cnn-matched"]
    )
    assert unlike.word == "untested" and "evaluate" in unlike.remark


def test_a_study_says_which_settings_each_of_its_statements_is_for():
    report = report_of(read_results(PUBLISHED_DIR), studies=["depth", "full"])
    full, depth = (answer.text for answer in report.answers if not answer.probe)
    assert "are better than no routing (capsule_layers=1) on fashion-mnist" in depth and "epochs" not in full

    table = next(table for table in report.tables if table.section == "accuracy")
    assert table.notes[0].count("max_steps=300, test_limit=1000") == 1
    assert "On mnist, rates for none (recon_weight=0) and dynamic (recon_weight=0) come from" in table.notes[0]
    assert [entry.text for entry in table.rows[-1][2:]] == ["n/a"] * 3  # they were never planned
