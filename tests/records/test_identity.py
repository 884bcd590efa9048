"""When two commands mean one run, and when one command comes to mean another."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from capsbench.data.catalog import data_hash
from capsbench.extensions.finding import builtin
from capsbench.extensions.fingerprint import fingerprint
from capsbench.records.folders import RunFolder
from capsbench.records.results import Results, read_results
from capsbench.runs.resolve import resolve
from capsbench.runs.run import Runtime
from capsbench.runs.run import run as execute
from capsbench.stop import Stop, Stopped

from helpers import RUNS, TINY, fake_record, records, report_of, tiny


def run(cli, *extra, **choices):
    return json.loads(cli("run", *tiny(**choices), "--no-mlflow", "--json", *extra).out)


def accuracy_tables(results):
    tables = report_of(results).tables
    return {t.title: [[entry.text for entry in row] for row in t.rows] for t in tables if t.name.startswith("accuracy")}


def test_a_fingerprint_follows_the_code_and_not_its_comments_or_the_version_of_python():
    code = 'def f(x, *, y=None):\n  return f"{x!r:>{y}} a {x:.2f}", u"é", x[1:, ...], {**y}, lambda: 0\n'
    assert fingerprint(code)[:8] == "d211a8fe"
    assert fingerprint('"""A."""\nclass A:\n    "B"\n    x = (1)  # c\n') == fingerprint("class A: x=1")
    assert len({fingerprint(f"x = {value}") for value in ("1", "1.0", "True", "'1'", "[1]", "None", "[]")}) == 7


def test_an_edited_built_in_router_is_a_new_run_and_a_recommented_or_moved_one_is_not(cli, monkeypatch):
    first, moved = run(cli), Path(shutil.copy(builtin("router")["dynamic"], "dynamic.py"))
    monkeypatch.setitem(builtin("router"), "dynamic", moved)
    moved.write_text(moved.read_text().replace("Routing by agreement", "Other words") + "# and more\n")
    assert run(cli) == first
    moved.write_text(moved.read_text().replace("q = q + v", "q = q + 99 * v"))
    edited = run(cli)
    assert edited["run_id"] != first["run_id"] and edited["weights_sha256"] != first["weights_sha256"]
    ((shipped, changed),) = accuracy_tables(read_results(RUNS)).values()
    assert shipped[0] == "dynamic" and changed[0].startswith("dynamic@")
    assert f"run.router: dynamic then, {changed[0]} now" in cli("reproduce", first["run_id"]).out


def test_a_new_docstring_or_folder_loses_no_run_of_ones_own_router(cli):
    cli("new-router", "mine")
    first = run(cli, router="mine.py")
    Path("lab").mkdir()
    file = Path("mine.py").rename("lab/mine.py")
    file.write_text(file.read_text().replace('"""', '"""Reworded. ', 1))
    assert run(cli, router=file) == first
    assert run(cli, "--results-dir", "elsewhere", router=file)["run_id"] == first["run_id"]
    assert "2 cells, 1 to run" in cli("matrix", *tiny(router=file), "--seeds", 2, "--no-mlflow").err
    assert "2 cells: 2 done" in cli("status").out
    for name in (file, "mine"):
        assert "(n=2)" in (out := cli("report", "--router", name).out) and "older" not in out
    file.write_text(file.read_text().replace("* pose", "* pose / 2"))
    result = cli("report", "--router", file)
    assert "(n=2)" in result.out and "has changed since its runs" in result.err


def test_runs_of_two_protocol_versions_never_pool(monkeypatch):
    old = fake_record(0.5)
    monkeypatch.setattr("capsbench.settings.definition.PROTOCOL_VERSION", 2)
    new = [fake_record(0.9, seed=seed) for seed in (0, 1)]
    assert new[0].run_id != old.run_id == old.settings.run_id and new[0].settings.protocol_version == 2
    assert accuracy_tables(Results([old, *new])) == {
        "Test accuracy (%): standard (exploratory)": [["dynamic", "90.00 ± 0.00 (n=2)"]],
        "Test accuracy (%): standard, protocol version 1 (exploratory)": [["dynamic", "50.00 (n=1)"]],
    }


ONE_EPOCH = {"epochs": 1, "max_steps": None, "batch_size": 700, "router": "none"}


@pytest.mark.parametrize(
    ("plain", "spelt"),
    [
        ({}, {"max_steps": 999}),
        ({"epochs": None, "max_steps": 3}, {"epochs": 9}),
        ({"test_limit": None}, {"test_limit": 5000}),
        ({"batch_size": 2000}, {"batch_size": 3000}),
        ({}, {"crop": 24}),
    ],
    ids=str,
)
def test_a_limit_that_is_never_reached_makes_no_second_run(cli, plain, spelt):
    choices = ONE_EPOCH | plain
    first = run(cli, **choices)
    assert run(cli, **choices | spelt) == first
    assert run(cli, "--results-dir", "elsewhere", **choices | spelt)["run_id"] == first["run_id"]


def test_resizing_images_to_their_own_size_makes_no_second_run_or_cell(cli):
    np.savez(
        "own.npz", x=np.random.default_rng(0).integers(256, size=(40, 20, 20), dtype=np.uint8), y=np.arange(40) % 2
    )
    first = run(cli, dataset="own.npz")
    assert run(cli, dataset="own.npz", image_size=20) == first
    run(cli, dataset="own.npz", image_size=20, seed=1)
    (((_, entry),),) = accuracy_tables(read_results(RUNS)).values()
    assert "(n=2)" in entry


def test_a_run_that_the_release_named_by_an_idle_limit_is_found_and_joins_its_cell(cli):
    settings = resolve(TINY | {"test_limit": 20} | ONE_EPOCH | {"max_steps": 999})
    settings = settings.model_copy(update={"data_hash": data_hash(settings, Path())})
    released = execute(settings, Runtime(RUNS, Path(), "cpu"), Stop())
    for choices in (ONE_EPOCH, ONE_EPOCH | {"max_steps": 999}):
        assert run(cli, **choices)["run_id"] == released.run_id
    assert "2 cells, 1 to run" in cli("matrix", *tiny(**ONE_EPOCH), "--seeds", 2, "--no-mlflow").err
    (((_, entry),),) = accuracy_tables(read_results(RUNS)).values()
    assert "(n=2)" in entry and "2 cells: 2 done" in cli("status").out


def test_force_starts_a_stopped_run_over_and_keeps_a_result_until_the_new_one_is_whole(cli, monkeypatch):
    def stop_after_the_steps(patch):
        def stop(*_):
            raise Stopped(2)

        patch.setattr("capsbench.runs.run.score", stop)

    with monkeypatch.context() as patch:
        stop_after_the_steps(patch)
        assert "without --force resumes" in cli("run", *tiny(), "--force", "--no-mlflow", code=130).err
    first = run(cli, "--force")
    assert first["execution"]["resumed_at_steps"] == []

    folder = RunFolder(RUNS / first["run_id"])
    earlier = folder.weights.stat().st_ino
    with monkeypatch.context() as patch:
        stop_after_the_steps(patch)
        assert "earlier result stands" in cli("run", *tiny(), "--force", "--no-mlflow", code=130).err
    with monkeypatch.context() as patch:
        patch.setattr("capsbench.runs.scoring._sheet", lambda _: Path("a/full/disk").read_text())
        cli("run", *tiny(), "--force", "--no-mlflow", code=1)
    assert run(cli) == first and folder.weights.stat().st_ino == earlier
    assert run(cli, "--force")["started"] > first["started"] and len(records()) == 1
    assert {file.name for file in folder.path.iterdir()} - {"lock"} == {
        *("record.json", "weights.safetensors", "predictions.safetensors", "reconstructions.png", "couplings.json")
    }
