"""`matrix` and `status`."""

import json
import shutil
from pathlib import Path

import pytest

from capsbench.runs.run import Runtime
from capsbench.studies.workers import make_workers

from helpers import RUNS, fake_record, records, store, tiny, train

MOODY = """
import os, signal, torch
from capsbench import Capsules, Router, squash

class Moody(Router):
    class Options(Router.Options):
        mood: str = "fine"

    def route(self, votes):
        mood = "fine" if os.path.exists("mended") else self.options.mood
        if mood == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if mood == "greedy":
            torch.empty(2**50)
        if mood == "buggy":
            raise KeyError("a bug of mine")
        return Capsules.from_pose(squash(votes.uniform() * (torch.nan if mood == "wild" else 1)))
"""


def states(cli, *arguments):
    return [(cell["state"], cell["detail"]) for cell in json.loads(cli("status", "--json", *arguments).out)]


@pytest.mark.slow
def test_failures_are_recorded_the_rest_goes_on_and_the_same_command_tries_again(cli):
    Path("moody.py").write_text(MOODY)
    command = ["matrix", *tiny(router="moody.py", dataset="affnist,digits"), "--seeds", 1, "--no-mlflow"]
    command += ["--option", "mood=killed,greedy,buggy,wild,fine", "--no-tune"]
    err = cli(*command, code=1).err
    assert err.index("affnist cannot be had") < err.index("10 cells, 5 to run")
    found = sorted(states(cli))
    assert [state for state, _ in found] == ["diverged", "done", *["failed"] * 3, *["missing"] * 5]
    for (_, detail), cause in zip(found[2:5], ["was killed", "a bug of mine", "does not fit"], strict=True):
        assert cause in detail
    Path("mended").touch()
    assert "10 cells, 3 to run" in cli(*command, code=1).err
    assert sorted(record.status for record in records()) == ["diverged", *["done"] * 4]


@pytest.mark.slow
def test_shards_cover_the_matrix_once_and_their_folders_merge_by_copying(cli):
    command = ["matrix", *tiny(router="none,em", tune=False), "--seeds", 2]
    for shard in (1, 2):
        cli(*command, "--shard", f"{shard}/2", "--results-dir", f"machine{shard}", "--jobs", shard)
        assert len(records(f"machine{shard}")) == 2 and not Path(f"machine{shard}/mlflow.db").exists()
        assert {record.settings.seed for record in records(f"machine{shard}")} == {shard - 1}
    assert all(record.environment.hardware.shared for record in records("machine2"))
    dry = cli(*command, "--dry-run", "--results-dir", "machine1").out
    assert "4 cells: 2 done, 2 missing" in dry and "2 runs left" in dry and "roughly" in dry
    assert "2 missing" in cli("status", *command[1:], "--results-dir", "machine2").out
    for shard in (1, 2):
        shutil.copytree(f"machine{shard}", RUNS, dirs_exist_ok=True)
    assert "4 cells: 4 done" in cli("status").out and "0 to run" in cli(*command, "--no-mlflow").err


def test_a_damaged_record_is_set_aside_and_run_again_but_a_newer_one_is_kept(cli):
    command = ["matrix", *tiny(router="none"), "--seeds", 2, "--no-mlflow"]
    cli(*command)
    before = {record.run_id: record.weights_sha256 for record in records()}
    damaged, newer = sorted(RUNS.glob("*/record.json"))
    damaged.write_text("{")
    whole = newer.read_text()
    newer.write_text('{"format_version": 99}')
    assert "1 to run" in cli(*command, code=1).err and "99" in newer.read_text()
    newer.write_text(whole)
    assert {record.run_id: record.weights_sha256 for record in records()} == before
    assert damaged.with_name("record.json.damaged-1").read_text() == "{"


def test_a_time_limit_stops_cleanly(cli):
    result = cli("matrix", *tiny(router="none", max_steps=10**6), "--time-limit", "1s", "--no-mlflow")
    assert "same command resumes" in result.err
    assert [state in ("interrupted", "missing") for state, _ in states(cli)] == [True] * 5


def test_status_names_a_next_step_that_bears_on_the_folder(cli):
    assert cli("status").err.endswith("Next: capsbench matrix demo\n")
    assert cli("status", "small", "--no-tune").err.endswith("Next: capsbench matrix --no-tune small\n")
    store([fake_record(status="running")])
    assert cli("status").err.endswith("resumes it.\nNext: capsbench report --section not-run\n")
    assert "capsbench matrix --router dynamic --dataset mnist" in cli("report", "--section", "not-run").out


def test_one_run_has_a_dry_run_too(cli):
    result = cli("run", *tiny(), "--dry-run")
    assert "1 cell: 1 missing" in result.out and "1 run left will take roughly" in result.out
    assert not Path("results").exists() and train().run_id in result.out
    assert "1 cell: 1 done" in cli("run", *tiny(), "--dry-run").out


def test_a_dry_run_changes_nothing(cli):
    result = cli("matrix", "--dry-run")
    assert (
        "128 cells: 128 missing" in result.out
        and "awaits tuning" in result.out
        and "cifar10 is not in" in result.err
        and not list(Path().iterdir())
    )


def test_jobs_are_dealt_over_devices_and_sharing_is_marked():
    workers = make_workers(Runtime(Path(), Path()), ["cuda:0", "cuda:1"], jobs=3)
    dealt = [(worker.runtime.device, worker.runtime.shared_device) for worker in workers]
    assert dealt == [("cuda:0", True), ("cuda:1", False), ("cuda:0", True)]


def test_copying_an_unfinished_run_over_a_finished_one_loses_nothing(cli):
    store([fake_record(), fake_record(status="failed")])
    assert [state for state, _ in states(cli)] == ["done"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("mian", "Did you mean 'main'"),
        ("absent.toml", "Cannot read the study"),
        ("--shard 0/2", "I from 1 to N"),
        ("--time-limit 5", "with its unit"),
        ("--seeds 0", "seeds cannot be 0"),
        ("--seeds 1,2", "--seed 1,2"),
        ("--seeds 99999", "limit is 100,000"),
        ("--lr 0.1,", "empty value"),
        ("--tune --lr 0.1", "Tuning chooses lr"),
        ("--tune-on mnist", "NAME=VALUE"),
        ("--tune-on datset=mnist", "Did you mean 'dataset'"),
        ("--slurm --jobs 2", "in place of --devices and --jobs"),
        ("--partition big", "need --slurm"),
        ("--devices cpu,cuda:99", "absent"),
    ],
)
def test_bad_flags(cli, flags, message):
    assert message in cli("matrix", *flags.split(), code=1).err and not Path("results").exists()
