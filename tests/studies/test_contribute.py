"""`contribute`, rehearsed on the CPU, and `merge`."""

import os
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from capsbench.records import archive
from capsbench.records.folders import read_document, write_document
from capsbench.records.plans import save_plan
from capsbench.records.results import read_results

from helpers import ROOT, RUNS, declared, fake_record, finish, process, records, store, tiny

ARCHIVE = Path("results/contribution.zip")


@pytest.mark.slow
def test_a_rehearsal_without_mlflow_goes_on_from_its_archive_and_is_merged(cli):
    Path("lacking").mkdir()
    Path("lacking/mlflow.py").write_text("raise SystemExit('MLflow was imported')")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path("lacking").resolve()), *sys.path])}

    def contribute(seeds):
        flags = [*tiny(router="none", batch_size=4), "--seed", seeds, "--time-limit", "1h"]
        with process("contribute", *flags, env=environment) as started:
            return finish(started)

    out, err = contribute("0")
    assert "holds 1 run" in out and "0 failed." in err and "Benchmark, time" in err
    shutil.rmtree("results/contribution")  # as on another machine
    out, err = contribute("0,1")
    assert "holds 2 runs" in out and "2 cells, 1 to run" in err and "Benchmark" not in err and "deselected" not in err

    merged = cli("merge", ARCHIVE)
    assert "2 runs and 1 benchmark" in merged.out and "CUDA tests on" in merged.err
    results = read_results(RUNS)
    assert len(results.records) == 2 and results.benches[0].complete and not results.problems
    assert "passed" in read_document(archive.Checks, next(RUNS.glob("checks/*"))).outcomes.values()
    assert "0 runs and 0 benchmarks" in cli("merge", ARCHIVE).out


@pytest.mark.slow
def test_the_tests_stop_in_time_go_on_and_note_failures_and_crashes():
    Path("tests/kernels").mkdir(parents=True)
    Path("tests/training").mkdir()
    tests = {"good": "pass", "bad": "assert 1 == 2", "fatal": "os._exit(1)", "last": "pass"}
    source = "".join(f"def test_{name}(): {body}\n" for name, body in tests.items())
    Path("tests/training/test_cuda.py").write_text(f"import os, pytest\npytestmark = pytest.mark.cuda\n{source}")
    write_document(path := Path("checks.json"), archive.Checks(hardware="A", code={}))

    def after_a_call(seconds):
        command = [sys.executable, "-m", "capsbench.studies.cuda_tests", path, str(time.time() + seconds)]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True)
        checks = read_document(archive.Checks, path)
        return list(checks.outcomes.values()), checks.complete

    assert after_a_call(0) == (["passed"], False)
    assert after_a_call(600) == (["passed", "E assert 1 == 2", "its process crashed"], False)
    assert after_a_call(600) == (["passed", "E assert 1 == 2", "its process crashed", "passed"], True)


def test_merging_replaces_no_finished_run(cli):
    store([fake_record(0.5), fake_record(0.5, seed=1)], "theirs")
    store([fake_record(0.9)])
    archive.pack(Path("theirs"), Path("theirs.zip"))
    assert "Added 1 run " in cli("merge", "theirs.zip").out
    assert sorted(record.metrics.test_accuracy for record in records()) == [0.5, 0.9]


def test_a_merge_that_was_killed_is_finished_and_tidied_by_the_next(cli, monkeypatch):
    store([fake_record(seed=seed) for seed in range(3)], "theirs"), save_plan(declared(), Path("theirs"))
    for folder in Path("theirs").glob("*/record.json"):
        folder.with_name("reconstructions.png").write_bytes(b"picture")
    archive.pack(Path("theirs"), Path("theirs.zip"))
    for written in range(1, 7):
        results, turns = Path(str(written)), iter(range(9))

        def write(path, content, turns=turns, written=written):
            if next(turns) == written:
                path.with_name(f".{path.name}.1.part").touch()
                raise SystemExit(9)
            path.write_bytes(content)

        with monkeypatch.context() as patch:
            patch.setattr(archive, "write_atomically", write)
            cli("merge", "theirs.zip", "--results-dir", results, code=9)
        cli("merge", "theirs.zip", "--results-dir", results)
        assert {p.relative_to(results) for p in results.rglob("*")} == {
            p.relative_to("theirs") for p in Path("theirs").rglob("*")
        }


@pytest.mark.parametrize(("outcomes", "trains"), [({}, True), ({"a": "skipped"}, True), ({"a": "passed"}, False)])
def test_a_contribution_that_ran_no_test_or_trained_nothing_fails(cli, monkeypatch, outcomes, trains):
    def stage(arguments, *_):
        store([fake_record()] if trains else [], "results/contribution")
        return True

    checks = archive.Checks(hardware="A", code={}, outcomes=outcomes)
    monkeypatch.setattr("capsbench.studies.contribute.run_cuda_tests", lambda *_: checks)
    monkeypatch.setattr("capsbench.studies.contribute._run", stage)
    assert ("Nothing was trained" in cli("contribute", "--device", "cpu", code=1).err) != trains
    checks.outcomes["b"], trains = "passed", True
    cli("contribute", "--device", "cpu")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("../outside.json", "{}", "is not from"),
        ("bench/a.json", "{", "is damaged"),
        ("0123456789ab/record.json", fake_record().model_dump_json(), "not the finished run"),
    ],
    ids=["path", "json", "id"],
)
def test_a_bad_archive_adds_nothing(cli, name, content, message):
    good = fake_record(seed=1)
    with zipfile.ZipFile("bad.zip", "w") as zipped:
        zipped.writestr(f"{good.run_id}/record.json", good.model_dump_json())
        zipped.writestr(name, content)
    assert message in cli("merge", "bad.zip", code=1).err and not RUNS.exists()


def test_bad_input(cli):
    Path("text.zip").write_text("hello")
    assert "no zip file" in cli("merge", "text.zip", code=1).err
    assert "No such file" in cli("merge", "absent.zip", code=1).err
    assert "at least 60s" in cli("contribute", "--time-limit", "5s", code=1).err
    assert "is absent" in cli("contribute", "--device", "cuda:99", code=1).err
