"""What users have stored keeps opening: runs of each format, and the published results."""

import json
import re
import runpy
import shlex
from pathlib import Path

import psutil
import pytest
import torch

import capsbench
from capsbench.data.catalog import data_hash
from capsbench.data.scenes import overlay, to_pixels
from capsbench.model.layers import channels_last
from capsbench.model.networks import Task
from capsbench.records.folders import RunFolder
from capsbench.records.results import read_results
from capsbench.runs.prepare import prepare
from capsbench.runs.tensors import load_checkpoint

from helpers import ROOT, RUNS, records, report_of, unpack_format

PUBLISHED = ROOT / "results/published"
NUMBER = re.compile(r"[-−]?\d+(?:\.\d+)?")
FLAGS = (
    "--dataset digits --preset quick --channels 4 --types 1 --crop 19 --recon-weight 0 --max-steps 30 --test-limit 20"
)
HERE = [*FLAGS.split(), "--device", "cpu", "--read-out", "fixed"]  # with the changelog's upgrade step
OLD_SOURCE = """from capsbench import Router
from capsbench.model.networks import (
    Task,
    channels_last,
)

class Old(Router):
    def __init__(self, shape, options):
        super().__init__(shape, options)
        children, parents, _, _, types = shape
        self.sizes, self.imported = (children, parents, types), [channels_last, Task]
"""


@pytest.fixture(params=[1, 2, 3])
def stored(request):
    """What that format's release left: a study, its built-in files as extensions, a stopped run and MLflow."""
    unpack_format(request.param)
    assert {record.format_version for record in records()} == {request.param}
    return [record for record in records() if record.status == "done"]


def test_stored_weights_and_extensions_give_what_they_gave(stored):
    assert len(stored) >= 3 and any(record.settings.router_source for record in stored)
    for record in stored:
        model, then = capsbench.load(record.run_id, trust_source=True), read_results(RUNS).predictions(record)
        images = overlay(to_pixels(prepare(record.settings, Path()).test.images))
        assert record.run_id == record.settings.run_id
        torch.testing.assert_close(model(images).presence, torch.tensor(then["presence"]), rtol=1e-3, atol=1e-5)


def test_stored_source_may_use_names_that_have_moved():
    Path("old.py").write_text(OLD_SOURCE)
    router = capsbench.make_router("old.py", children=4, parents=3)
    assert (router.sizes, router.imported) == ((4, 3, 1), [channels_last, Task])


def test_a_stored_run_is_found_done_and_a_stored_checkpoint_resumes(stored, cli):
    (stopped,) = (record for record in records() if record.status == "running")
    assert "already done" in cli("run", *HERE, "--router", "none", "--no-mlflow").err
    resumed = json.loads(cli("run", *HERE, "--router", "mine.py", "--seed", 1, "--no-mlflow", "--json").out)
    assert (resumed["run_id"], resumed["execution"]["resumed_at_steps"]) == (stopped.run_id, [11])
    assert resumed["execution"]["kernels"] == ["torch"]  # as it began


def test_a_stored_study_reports_with_the_commands_that_find_its_runs(stored, cli):
    arms = [arm for study in report_of(read_results(RUNS)).studies for arm in study.arms]
    (inverted,) = (arm for arm in arms if arm.settings.router == "inverted")
    assert inverted.router == "inverted (iterations=3, sized_weights=false)" and "missing" not in cli("status").out
    assert " 0 to run" in cli(*shlex.split(inverted.command([0]))[1:], "--no-mlflow").err
    assert {record.run_id for arm in arms for record in arm.done} == {record.run_id for record in stored}


def test_a_stored_mlflow_store_reads_whole_and_syncs(stored, cli):
    def accuracies(**source):
        done = capsbench.load_results(**source).dropna(subset="test_accuracy")
        return done[["run_id", "test_accuracy"]].to_numpy().tolist()

    uri = f"sqlite:///{RUNS.resolve()}/mlflow.db"
    assert accuracies(from_mlflow=uri) == accuracies()
    cli("sync")
    assert accuracies(from_mlflow=uri) == accuracies()


def test_the_published_records_are_whole_and_on_the_real_data():
    results = read_results(PUBLISHED)
    assert results.records and not results.problems
    for record in results.records:
        assert record.is_final and record.run_id == record.settings.run_id == results.folders[record.run_id].path.name
        is_superseded = record.settings.data_hash.startswith("b63230b2df2f")  # version 1 of affnist-synth
        assert is_superseded or record.settings.data_hash == data_hash(record.settings, Path())


def test_the_numbers_in_the_docs_and_tables_are_those_of_the_published_records():
    figures = runpy.run_path(str(ROOT / "docs/figures.py"))
    pages = dict(figures["pages"]())
    assert {name for text in pages.values() for _, name, _ in figures["MARKED"].findall(text)} == {*figures["FIGURES"]}
    for page, text in [*pages.items(), *figures["csv_files"]()]:
        assert NUMBER.findall(page.read_text(encoding="utf-8")) == NUMBER.findall(text), f"run `make published`: {page}"


def test_a_loaded_checkpoint_is_not_mapped_so_that_windows_can_replace_it(stored):
    folder = RunFolder(next(RUNS.resolve().glob("*/checkpoint.safetensors")).parent)
    _, state = load_checkpoint(folder)
    assert state and str(folder.checkpoint) not in {mapped.path for mapped in psutil.Process().memory_maps()}
