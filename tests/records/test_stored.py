"""What users have stored keeps opening: runs of each format, and the published results."""

import json
import re
import runpy
import shutil
from pathlib import Path

import psutil
import torch

import capsbench
from capsbench.data.catalog import data_hash
from capsbench.records.folders import RunFolder
from capsbench.records.results import read_results
from capsbench.runs.tensors import load_checkpoint

from helpers import ROOT, RUNS, records

PUBLISHED = ROOT / "results/published"
NUMBER = re.compile(r"[-−]?\d+(?:\.\d+)?")
FLAGS = "--dataset digits --preset quick --channels 4 --types 1 --crop 19 --recon-weight 0 --max-steps 30 --device cpu"
FLAGS += " --read-out fixed"


def test_runs_of_format_1_keep_their_names_load_and_resume(cli):
    shutil.copytree(Path(__file__).with_name("format-1"), RUNS)
    done, interrupted = sorted(records(), key=lambda record: record.status)
    assert "already done" in cli("run", *FLAGS.split()).err
    assert capsbench.load(done.run_id)(torch.rand(2, 1, 19, 19)).presence.shape == (2, 10)
    resumed = json.loads(cli("run", *FLAGS.split(), "--seed", 1, "--no-mlflow", "--json").out)
    assert (resumed["run_id"], resumed["execution"]["resumed_at_steps"]) == (interrupted.run_id, [15])
    assert resumed["execution"]["kernels"] == ["torch"]  # as it began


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


def test_a_loaded_checkpoint_is_not_mapped_so_that_windows_can_replace_it():
    folder = RunFolder(Path(__file__).with_name("format-1") / "e297155613ca")
    _, state = load_checkpoint(folder)
    assert state and str(folder.checkpoint) not in {mapped.path for mapped in psutil.Process().memory_maps()}
