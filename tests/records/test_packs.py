"""Runs in packs, and publishing them with results/collect.py."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import capsbench
from capsbench.errors import UserError
from capsbench.records import archive
from capsbench.records.folders import RunFolder, find_run
from capsbench.records.plans import save_plan
from capsbench.records.results import read_results
from capsbench.records.schema import ProbeResult
from capsbench.report.formats import to_json
from capsbench.settings.definition import TUNING_SEED

from helpers import ROOT, RUNS, declared, fake_record, records, report_of, seeds, store, tiny, train, unpack_format

SCRIPT = runpy.run_path(str(ROOT / "results/collect.py"))
collect, withdraw = SCRIPT["collect"], SCRIPT["withdraw"]
PUBLISHED = Path("published")
CURVES = {"history", "loss_curve", "router_curves"}


def study(name, *routers, folder=RUNS):
    save_plan(declared(name=name, router=list(routers)), folder)
    store([record for router in routers for record in seeds(0.8, router=router)], folder)


def lines():
    return {pack.stem: pack.read_text().splitlines() for pack in PUBLISHED.glob("packs/*")}


def probe(record, name, accuracy):
    about = {"unit": "epsilon", "images": 9, "weights_sha256": record.weights_sha256, "environment": record.environment}
    return ProbeResult(probe=name, points=[{"strength": 0.1, "measures": {"accuracy": accuracy}}], **about)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_packing_changes_nothing_but_the_last_digits_of_curves(version):
    unpack_format(version)
    collect(RUNS, PUBLISHED)
    done = [record for record in records() if record.is_final]
    for before, after in zip(done, records(PUBLISHED), strict=True):
        changed = dict.fromkeys(CURVES, True) | {"settings": {"router_path", "paths"}}  # paths keep only their names
        assert (after.model_dump(exclude=changed), after.probes) == (before.model_dump(exclude=changed), before.probes)
        assert dict(after.loss_curve) == pytest.approx(dict(before.loss_curve), rel=1e-4)
        assert after.loss_curve != before.loss_curve


def test_the_report_is_the_same_and_unknown_fields_are_kept():
    study("first", "none", "em")
    file = next(RUNS.glob("*/record.json"))
    file.write_text(json.dumps(json.loads(file.read_text()) | {"later": [0.123456789, None], "empty": None}))
    collect(RUNS, PUBLISHED)
    assert to_json(report_of(read_results(PUBLISHED))) == to_json(report_of(read_results(RUNS)))
    assert sum('"later":[0.123456789,null],"empty":null' in line for line in lines()["first"]) == 1


def test_commands_find_a_packed_run_and_train_it_no_more(cli):
    matrix = ["matrix", *tiny(router="none"), "--seeds", 1, "--no-mlflow", "--results-dir"]
    cli(*matrix, RUNS)
    collect(RUNS, PUBLISHED)
    (record,) = records(PUBLISHED)
    assert "0 to run" in cli(*matrix, PUBLISHED).err
    assert train(router="none", results_dir=PUBLISHED).started == record.started
    assert not (PUBLISHED / record.run_id).exists()
    assert find_run(PUBLISHED / record.run_id, RUNS)[0].path.parent == PUBLISHED
    assert "identical" in cli("reproduce", record.run_id[:6], "--results-dir", PUBLISHED).out
    assert "trains it again" in cli("evaluate", record.run_id, "--results-dir", PUBLISHED, code=1).err

    shutil.copytree(RUNS / record.run_id, PUBLISHED / record.run_id, ignore=shutil.ignore_patterns("*.json"))
    capsbench.evaluate(probes="noise", images=8, results_dir=PUBLISHED, mlflow=False)
    assert [result.probe for result in records(PUBLISHED)[0].probes] == ["noise"]
    again = train(router="none", results_dir=PUBLISHED, force=True)
    assert [own.started for own in records(PUBLISHED)] == [again.started] != [record.started]


@pytest.mark.slow
def test_packed_runs_are_mirrored(cli):
    study("first", "none")
    collect(RUNS, PUBLISHED)
    assert "3 needed" in cli("sync", "--results-dir", PUBLISHED).err
    assert "0 needed" in cli("sync", "--results-dir", PUBLISHED).err


def test_a_run_gains_probes_but_is_never_replaced_and_travels_with_them():
    first, other = (fake_record(accuracy).model_copy(update={"weights_sha256": str(accuracy)}) for accuracy in (0.9, 1))
    folder = RunFolder(RUNS / first.run_id)
    for record, name, accuracy in [(first, "blur", 0.1), (first, "blur", 0.2), (first, "pgd", 0.3), (other, "fgsm", 1)]:
        store([record])
        folder.write_probe(probe(record, name, accuracy))
        collect(RUNS, PUBLISHED)
    archive.pack(PUBLISHED, Path("runs.zip"))
    archive.merge(Path("runs.zip"), Path("elsewhere"))
    for (found,) in map(records, (PUBLISHED, "elsewhere")):
        assert found.metrics == first.metrics and found.probes == [probe(first, "blur", 0.2), probe(first, "pgd", 0.3)]
    assert archive.merge(Path("runs.zip"), PUBLISHED).added == []


def test_a_running_study_is_collected_bit_by_bit_with_its_search():
    plan = declared(name="tuned", router=["none", "em"], tune=True)
    save_plan(plan, RUNS)
    collect(RUNS, PUBLISHED)
    assert [own.name for own in read_results(PUBLISHED).studies] == ["tuned"]
    store([fake_record(router="none", seed=TUNING_SEED), fake_record(router="em", seed=TUNING_SEED, status="running")])
    collect(RUNS, PUBLISHED)
    (line,) = lines()["tuned"]
    store([fake_record(router="em", seed=TUNING_SEED)])
    collect(RUNS, PUBLISHED), collect(RUNS, PUBLISHED)
    assert len(own := lines()["tuned"]) == 2 and line in own and own == sorted(own)


def test_a_study_stands_beside_its_namesake_and_is_withdrawn_with_the_runs_that_no_other_needs():
    study("board", "none", "em", folder=Path("earlier"))
    store([fake_record(router="vb")], "earlier")
    collect(Path("earlier"), PUBLISHED)
    shutil.copytree(PUBLISHED / "packs", RUNS / "packs")
    save_plan(declared(name="board", router=["none", "dynamic"]), RUNS)
    store(seeds(0.8, router="dynamic"))
    collect(RUNS, PUBLISHED)
    assert {name: len(own) for name, own in lines().items()} == {"board": 6, "board-2": 3, "exploratory": 1}
    with pytest.raises(UserError, match="board, board 2"):
        withdraw("bored", PUBLISHED)
    withdraw("board", PUBLISHED)
    collect(RUNS, PUBLISHED)  # whose packs still hold the withdrawn runs
    assert {name: len(own) for name, own in lines().items()} == {"board": 6, "exploratory": 1}
    assert {record.settings.router for record in records(PUBLISHED)} == {"none", "dynamic", "vb"}
    assert len(read_results(PUBLISHED).plans) == 1


@pytest.mark.parametrize("damage", ["<<<<<<< HEAD", '{"run_id":"0123456789ab","status":'])
def test_a_damaged_line_is_named_costs_no_other_run_and_stops_publishing(damage):
    study("first", "none", "em")
    collect(RUNS, PUBLISHED)
    with (PUBLISHED / "packs/first.jsonl").open("a") as pack:
        pack.write(f"{damage}\n")
    results, before = read_results(PUBLISHED), lines()
    (problem,) = results.problems
    assert len(results.records) == 6 and "Line 7 of" in problem and "first.jsonl is damaged" in problem
    for change in (lambda: collect(RUNS, PUBLISHED), lambda: withdraw("first", PUBLISHED)):
        with pytest.raises(UserError, match="Nothing was changed"):
            change()
    assert lines() == before


def test_a_folder_without_runs_gets_one_message():
    done = subprocess.run([sys.executable, ROOT / "results/collect.py", "typo"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "There are no runs or plans in typo.\n")
