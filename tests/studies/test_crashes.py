"""Nothing is lost: real processes, really stopped."""

import json
import os
import signal
from pathlib import Path

import pytest

from capsbench.records.folders import RunFolder

from helpers import RUNS, finish, process, records, tiny, wait_for

# The CNN has dropout, so resuming has to restore a random stream as well.
FLAGS = [*tiny(model="cnn", max_steps=600, seed=0), "--no-mlflow"]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    with process("run", *FLAGS, "--json", "--results-dir", tmp_path_factory.mktemp("whole")) as started:
        return json.loads(finish(started)[0])


def checkpoint():
    return next(RUNS.glob("*/checkpoint.safetensors"), None)


@pytest.mark.parametrize("command", ["run", "matrix"])
@pytest.mark.slow
def test_ctrl_c_sigterm_and_sigkill_in_turn_end_in_the_same_weights(cli, uninterrupted, command):
    last = None
    for number, code in ((signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)):
        # Each step is followed by a checkpoint, so the kill is likely to fall in the middle of writing one.
        with process(command, *FLAGS, "--checkpoint-seconds", 0) as started:
            wait_for(lambda last=last: checkpoint() and checkpoint().stat().st_mtime_ns != last)
            (os.killpg if number == signal.SIGINT else os.kill)(started.pid, number)  # Ctrl-C reaches the group
            finish(started, code)
        wait_for(lambda: not RunFolder(checkpoint().parent).is_training())
        assert "1 interrupted" in cli("status").out
        last = checkpoint().stat().st_mtime_ns
    with process(command, *FLAGS) as started:
        finish(started)
    (record,) = records()
    assert len(record.execution.resumed_at_steps) == 3 and not checkpoint() and not list(RUNS.glob("*/.*.part"))
    assert record.weights_sha256 == uninterrupted["weights_sha256"]
    assert [epoch.model_dump() for epoch in record.history] == uninterrupted["history"]


@pytest.mark.slow
def test_a_worker_has_its_share_of_the_threads_and_saves_when_its_parent_is_stopped():
    flags = [*tiny(router="none", max_steps=10**6, seed=0), "--jobs", 2, "--checkpoint-seconds", 10**4, "--no-mlflow"]
    with process("matrix", *flags, prelude="import torch; torch.set_num_threads(4)") as started:
        wait_for(lambda: any(record.step for record in records()))
        assert not checkpoint()
        started.terminate()
        finish(started, 143)
    assert checkpoint() and records()[0].environment.hardware.threads == 2


@pytest.mark.slow
def test_a_full_disk_damages_nothing(cli, uninterrupted):
    with process("run", *FLAGS, "--checkpoint-seconds", 0) as started:
        wait_for(checkpoint)
        started.terminate()
        finish(started, 143)
    saved = checkpoint().read_bytes()
    for room in (50_000, 100):  # for a record but no checkpoint; then for neither
        limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
        with process("run", *FLAGS, "--checkpoint-seconds", 0, prelude=limit) as started:
            assert "Cannot write" in finish(started, 1)[1]
        assert checkpoint().read_bytes() == saved and "Cannot write" in records()[0].error
    assert json.loads(cli("run", *FLAGS, "--json").out)["weights_sha256"] == uninterrupted["weights_sha256"]


@pytest.mark.slow
def test_two_commands_on_one_folder_train_each_run_once_into_one_new_store(cli):
    from capsbench.tracking.store import connect, local_uri

    cli("new-router", "counted")
    note_each_training = (
        "    def _apply(self, move):\n        print(file=open('trainings', 'a'))\n        return self\n"
    )
    Path("counted.py").write_text(Path("counted.py").read_text() + note_each_training)  # `.to(device)` calls it once
    command = ["matrix", *tiny(router="counted.py", max_steps=60), "--seeds", 4]
    with process(*command) as first, process(*command) as second:
        assert "4 cells: 4 done" in finish(first)[0] and "4 cells: 4 done" in finish(second)[0]
    assert Path("trainings").read_text() == "\n" * 4
    client = connect(local_uri(RUNS))
    runs = client.search_runs([client.get_experiment_by_name("capsbench").experiment_id])
    assert [run.info.status for run in runs] == ["FINISHED"] * 4
