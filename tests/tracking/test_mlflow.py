import shutil
import sqlite3
import threading
import uuid
from contextlib import closing
from datetime import timedelta
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import capsbench
from capsbench.records.folders import RunFolder
from capsbench.records.plans import save_plan
from capsbench.records.schema import ProbeResult
from capsbench.settings.definition import TUNING_SEED
from capsbench.stop import Stop, Stopped
from capsbench.tracking import content
from capsbench.tracking.mirror import Mirror
from capsbench.tracking.store import connect, local_uri, open_local
from capsbench.tracking.ui import runs_link, serving
from capsbench.training.loop import Training

from helpers import (
    RUNS,
    browser_page,
    declared,
    fake_record,
    finish,
    free_port,
    process,
    records,
    store,
    tiny,
    train,
    wait_for,
)


def mirrored(uri=None):
    client = connect(uri or local_uri(RUNS))
    experiment = client.get_experiment_by_name("capsbench")
    return client, client.search_runs([experiment.experiment_id]) if experiment else []


def test_a_run_is_mirrored_once_also_when_forced_or_moved(cli):
    cli("run", *tiny(router="em"))
    cli("run", *tiny(router="em"), "--force")
    assert "0 needed" in cli("sync").err
    client, (run,) = mirrored()
    (record,) = records()
    assert (run.info.status, run.data.params["router"], run.data.params["iterations"]) == ("FINISHED", "em", "3")
    assert run.data.metrics["test_accuracy"] == record.metrics.test_accuracy
    assert [m.step for m in client.get_metric_history(run.info.run_id, "evidence/coupling_entropy")] == [1, 2, 3]
    assert [m.step for m in client.get_metric_history(run.info.run_id, "loss")] == [1, 2, 3, 4]
    assert [name for name in run.data.metrics if name.endswith("train_accuracy")] == ["train_accuracy"]

    moved = Path("moved 100% ? #é")
    RUNS.rename(moved)
    store([fake_record()], moved)
    assert "1 needed" in cli("sync", "--results-dir", moved).err
    client, runs = mirrored(local_uri(moved))
    artifacts = sorted([file.path for file in client.list_artifacts(run.info.run_id)] for run in runs)
    assert artifacts == [["model", "reconstructions.png", "record.json"], ["record.json"]]
    assert not RUNS.exists() and not Path("mlruns").exists()


def test_curves_grow_as_training_goes_without_double_points(monkeypatch):
    monkeypatch.setattr("capsbench.tracking.mirror.LIVE_SECONDS", 0)
    done = fake_record()
    store([done])
    folder, mirror = RunFolder(RUNS / done.run_id), Mirror(RUNS)
    for points in (1, 3, 2):  # a resumed run goes back a little
        part = {"status": "running", "metrics": None, "evidence": None, "loss_curve": done.loss_curve[:points]}
        mirror.follow(folder, done.model_copy(update=part))
    client, (run,) = mirrored()
    assert run.info.status == "RUNNING" and len(client.get_metric_history(run.info.run_id, "loss")) == 3
    mirror.follow(folder, done)
    assert [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, "loss")] == done.loss_curve


def test_a_deleted_experiment_or_a_broken_store_costs_no_run(cli):
    store([fake_record()])
    cli("sync")
    client, (run,) = mirrored()
    client.delete_experiment(run.info.experiment_id)
    cli("sync")
    assert len(mirrored()[1]) == 1
    shutil.copytree(RUNS, "broken")
    Path("broken/mlflow.db").unlink(), Path("broken/mlflow.db").mkdir()
    assert "costs no run" in cli("run", *tiny(), "--results-dir", "broken").err
    assert "could not be updated" in cli("sync", "--results-dir", "broken", code=1).err


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_damaged_store_is_set_aside_and_rebuilt_and_a_killed_start_is_tidied(cli, kept):
    store([fake_record()])
    cli("sync")
    whole = (RUNS / "mlflow.db").read_bytes()
    (RUNS / "mlflow.db").write_bytes(whole[: int(kept * len(whole))]), (RUNS / ".mlflow-x").mkdir()
    assert "set aside" in (err := " ".join(cli("sync").err.split())) and "1 needed" in err and len(mirrored()[1]) == 1
    assert (RUNS / "mlflow.db.damaged-1").exists() and not list(RUNS.glob(".mlflow-*"))


def test_a_server_that_hangs_holds_up_no_training_and_its_password_is_never_shown(cli, monkeypatch):
    answer, steps = threading.Event(), []

    def hang(client, *arguments):
        answer.wait(60)
        steps.append(records()[0].status)
        raise ConnectionError(f"no answer from {uri}/api")

    uri = f"http://ada:s3cr@t@127.0.0.1:{free_port()}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri), monkeypatch.setenv("no_proxy", "127.0.0.1")
    with monkeypatch.context() as patch:
        patch.setattr("capsbench.tracking.mirror.PATIENCE_SECONDS", 0.1)
        patch.setattr("capsbench.tracking.mirror.find_experiment", hang)
        assert "costs no run" in cli("run", *tiny()).err and not steps
        answer.set()
        assert wait_for(lambda: steps) == ["done"]
        shown = [cli("sync", code=1).err, runs_link(uri, "1")]
    shown += [cli("report", "--from-mlflow", own, code=1).err for own in (uri, "sqlite:///a.db?password=s3cr")]
    assert "s3cr" not in str(shown) and all("127.0.0.1" in text for text in shown[:3])


def test_runs_have_their_data_set_their_study_and_names_of_their_own(cli):
    cli("matrix", "reconstruction", *tiny(router="none", capsule_layers=2, tune=False), "--seeds", 1)
    for again in (False, True):
        if again:
            (RUNS / "mlflow.db").unlink(), cli("sync")
        runs = mirrored()[1]
        assert len({run.info.run_name for run in runs}) == 4
        found = {(run.data.tags["study"], run.inputs.dataset_inputs[0].dataset.name) for run in runs}
        assert found == {("reconstruction", "digits")} and "evidence/layer 2/dead" in runs[0].data.metrics


@pytest.mark.slow
def test_a_real_server_gets_the_runs_and_may_go_away(cli, monkeypatch):
    port = free_port()
    uri = f"http://127.0.0.1:{port}"
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Path("server").mkdir()
    open_local(Path("server"))
    store([fake_record(0.9 + seed / 100, router=router, seed=seed) for router in ("none", "em") for seed in range(3)])
    with serving(Path("server"), None, port, lambda: None) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        cli("sync")
        assert cli("report", "--from-mlflow", uri, "--format", "json").out == cli("report", "--format", "json").out
        assert cli("ui").out.startswith(f"{uri}/#/experiments/")
        with process("run", *tiny(max_steps=1500)) as started:
            wait_for(lambda: any(run.info.status == "RUNNING" for run in mirrored(uri)[1]))
            for part in [*psutil.Process(server.pid).children(recursive=True), server]:
                part.kill()
            assert finish(started)[1].count("costs no run") == 1
    assert {record.status for record in records()} == {"done"} and not (RUNS / "mlflow.db").exists()
    assert "could not be read" in cli("report", "--from-mlflow", uri, code=1).err


def test_a_report_from_mlflow_goes_past_1000_runs(cli):
    store([fake_record()])
    cli("sync")
    copied = "name, status, start_time, lifecycle_stage, user_id, artifact_uri, experiment_id"
    with closing(sqlite3.connect(RUNS / "mlflow.db")) as database, database:  # a client would take minutes
        for seed in range(1, 1050):
            run = uuid.uuid4().hex
            database.execute(f"INSERT INTO runs (run_uuid, {copied}) SELECT ?, {copied} FROM runs LIMIT 1", [run])
            tags = content.tags(fake_record(seed=seed)).items()
            database.executemany(
                "INSERT INTO tags (key, value, run_uuid) VALUES (?, ?, ?)", [(*tag, run) for tag in tags]
            )
    assert "(n=1050)" in cli("report", "--from-mlflow", local_uri(RUNS)).out
    assert "no MLflow store" in cli("report", "--from-mlflow", "sqlite:///absent.db", code=1).err


def is_in_view(page, column, text):
    cell = page.locator(f".ag-cell[col-id*='{column}']", has_text=text).first.bounding_box()
    table = page.locator(".ag-root").first.bounding_box()
    return cell["x"] + cell["width"] <= table["x"] + table["width"]


def declare_ablation():
    """Two studies that share runs, with invented numbers."""
    weights = [0, 0.0005]
    save_plan(declared(name="first", router=["none", "em"], seeds=1), RUNS)
    save_plan(declared(name="decoder", router=["em"], recon_weight=weights, seeds=1), RUNS)
    store([fake_record(router="none"), *(fake_record(router="em", recon_weight=weight) for weight in weights)])
    store([fake_record(router="em", seed=TUNING_SEED, hardware={"shared": True})])


def test_the_filters_in_the_docs_find_their_runs(cli):
    declare_ablation()
    cli("sync")
    client, runs = mirrored()
    counts = {"tags.`study.first` = 'seed'": 2, "tags.`study.decoder` = 'seed'": 2, "tags.study = 'first'": 2}
    counts |= {"params.recon_weight = '0'": 1, "tags.device = 'shared'": 1}
    assert {where: len(client.search_runs([runs[0].info.experiment_id], where)) for where in counts} == counts


def test_a_stopped_run_is_killed_until_it_resumes(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Training, "finished", False)
        patch.setattr(Stop, "requested", property(lambda _: any(run.step for run in records())))
        with pytest.raises(Stopped):
            train(mlflow=True, checkpoint_seconds=0)
    client, (run,) = mirrored()
    assert run.info.status == "KILLED"
    client.update_run(run.info.run_id, "RUNNING"), client.delete_tag(run.info.run_id, content.DIGEST)  # as after a kill
    cli("sync")
    assert mirrored()[1][0].info.status == "KILLED"
    train(mlflow=True)
    assert [(again.info.run_id, again.info.status) for again in mirrored()[1]] == [(run.info.run_id, "FINISHED")]


def test_a_finished_run_stays_until_its_repeat_is_whole(cli):
    store([done := fake_record()])
    cli("sync")
    (first,), folder = mirrored()[1], RunFolder(RUNS / done.run_id)
    again = done.model_copy(update={"started": done.started + timedelta(days=1)})
    with Mirror(RUNS) as mirror:
        mirror.follow(folder, again.model_copy(update={"status": "running"}))
    cli("sync")
    assert {(run.info.status, run.info.run_id == first.info.run_id) for run in mirrored()[1]} == {
        ("FINISHED", True),
        ("KILLED", False),
    }
    Mirror(RUNS).follow(folder, again)
    assert [(run.info.status, run.info.run_id == first.info.run_id) for run in mirrored()[1]] == [("FINISHED", False)]


def test_a_probe_is_a_curve_that_names_its_strength_and_its_images():
    record = fake_record()
    points = [{"strength": strength, "measures": {"accuracy": 1 - strength}} for strength in (0, 0.03, 0.1)]
    about = {"probe": "pgd", "unit": "epsilon", "images": 1000, "weights_sha256": "", "environment": record.environment}
    record.probes = [ProbeResult(**about, points=points)]
    name = "probe/pgd on 1000 images/accuracy by epsilon in thousandths"
    assert [found for found in content.metrics(record) if found[0] == name] == [
        (name, 1, 0),
        (name, 0.97, 30),
        (name, 0.9, 100),
    ]


def test_each_strength_is_a_metric_to_sort_by_and_a_new_measurement_replaces_it(cli):
    record = fake_record()
    store([record])
    about = {"probe": "pgd", "unit": "epsilon", "images": 9, "weights_sha256": "", "environment": record.environment}
    for accuracy in (0.195, 0.125):
        record.probes = [ProbeResult(**about, points=[{"strength": 0.1, "measures": {"accuracy": accuracy}}])]
        Mirror(RUNS).follow(RunFolder(RUNS / record.run_id), record)
        assert mirrored()[1][0].data.metrics["probe/pgd on 9 images/accuracy at epsilon 0.1"] == accuracy


def test_a_run_holds_its_model_without_a_second_copy_and_describes_its_data(monkeypatch):
    import mlflow

    trained = train(mlflow=True)
    (run,) = mirrored()[1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", local_uri(RUNS))
    own, images = capsbench.load(trained.run_id), torch.rand(3, *trained.data.image)
    served = mlflow.pyfunc.load_model(f"runs:/{run.info.run_id}/model")
    torch.testing.assert_close(torch.tensor(served.predict(images.numpy())), own(images).presence)
    assert RunFolder(RUNS / trained.run_id).weights.stat().st_nlink == 2
    sources = [mlflow.data.get_source(own).to_dict() for own in run.inputs.dataset_inputs]
    assert sorted(source["tags"]["split"] for source in sources) == ["its test set", "its training set"]
    monkeypatch.delenv("MLFLOW_TRACKING_URI")
    assert capsbench.load(run.info.run_id).record.run_id == trained.run_id


def test_mlflows_conventions_choose_the_experiment_and_a_deleted_run_stays_deleted(cli, monkeypatch):
    store([fake_record(), fake_record(seed=1)])
    cli("sync")
    client, (first, _) = mirrored()
    client.delete_run(first.info.run_id), client.rename_experiment(first.info.experiment_id, "renamed")
    assert "0 needed" in cli("sync").err and client.get_experiment_by_name("capsbench") is None
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "thesis")
    cli("sync")
    assert len(client.search_runs([client.get_experiment_by_name("thesis").experiment_id])) == 2
    assert len(client.search_runs([first.info.experiment_id])) == 1
    assert content.study_tag("lr<0.01") != content.study_tag("lr>0.01")


@pytest.mark.slow
def test_two_folders_share_a_server_which_gets_their_models_and_none_of_their_data(cli, monkeypatch):
    import mlflow

    port, x = free_port(), torch.rand(40, 24, 24).numpy()
    np.savez("private.npz", x=x, y=np.arange(40) % 2)
    Path("server").mkdir(), open_local(Path("server"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(Path("server"), None, port, lambda: None):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"http://127.0.0.1:{port}")
        client = connect(uri)
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", thesis := client.create_experiment("thesis"))
        for folder, force in (("mine", False), ("yours", False), ("mine", True)):
            train(dataset=str(Path("private.npz").resolve()), results_dir=folder, force=force, mlflow=False)
            cli("sync", "--results-dir", folder)
        runs = client.search_runs([thesis])
        assert len({run.data.tags[content.FOLDER] for run in runs}) == len(runs) == 2
        mlflow.register_model(f"runs:/{runs[0].info.run_id}/model", "shapes")
        assert mlflow.pyfunc.load_model("models:/shapes/1").predict(x[:3, None]).shape == (3, 2)
    sent = [*Path("server").rglob("record.json"), Path("server/mlflow.db")]
    assert len(sent) == 7 and not list(Path("server").rglob("*.png"))
    assert not any(str(Path("private.npz").resolve()).encode() in file.read_bytes() for file in sent)


@pytest.mark.slow
def test_the_ui_links_open_on_their_columns_and_keep_them():
    declare_ablation()
    run = train(router="attention", seed=7)
    port = free_port()
    with browser_page() as page, process("ui", "--port", port) as started:
        link, _, of_decoder = (started.stdout.readline().split()[0] for _ in range(3))
        wait_for(lambda: [run.info.status for run in mirrored()[1]] == ["FINISHED"] * 5)
        page.goto(of_decoder)
        page.get_by_role("link", name="em, seed 0").first.wait_for(timeout=120_000)
        assert page.get_by_role("link", name=", mnist").count() == 2 and is_in_view(page, "recon_weight", "0.0005")

        name = page.get_by_role("link", name="attention, seed 7, digits")
        cells = [("test_accuracy", f"{run.metrics.test_accuracy:g}"), ("router", "attention"), ("seed", "7")]
        for arrive in (partial(page.goto, link), page.reload, lambda: (name.click(), page.go_back())):
            arrive()
            name.wait_for(timeout=60_000)
            assert [
                cell for cell in [*cells, ("train_images", "."), ("device", "alone")] if not is_in_view(page, *cell)
            ] == []
        assert page.locator(".ag-row[row-index='0']", has_text="attention").count()  # the newest
        name.click()
        page.get_by_role("tab", name="Model metrics").click()
        page.get_by_text("evidence", exact=True).first.wait_for()
        page.get_by_role("link", name="capsbench", exact=True).last.click()
        name.wait_for(timeout=60_000)
        assert is_in_view(page, *cells[0])
        name.click()
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("reconstructions.png").first.click()
        page.wait_for_function("[...document.images].some(image => image.naturalWidth > 900)")
        with process("ui", "--port", port) as second:
            assert "--port" in finish(second, 1)[1]
        servers = psutil.Process(started.pid).children(recursive=True)
        listening = {c.laddr.ip for server in servers for c in server.net_connections() if c.status == "LISTEN"}
        started.terminate()
        finish(started)
    assert listening == {"127.0.0.1"}
    wait_for(lambda: not any(s.is_running() and s.status() != psutil.STATUS_ZOMBIE for s in servers), 60)


@pytest.mark.parametrize("command", ["sync", "report"])
def test_an_empty_folder_says_how_to_get_a_first_run(cli, command):
    assert "capsbench run --router" in cli(command, code=1).err


def test_the_store_is_closed_between_calls_so_that_windows_can_move_it(cli):
    store([fake_record()], "résultats (2)")
    assert "1 needed" in cli("sync", "--results-dir", "résultats (2)").err
    assert not [file for file in psutil.Process().open_files() if str(Path.cwd()) in file.path]
    assert {path.name for path in Path().iterdir()} <= {"résultats (2)", "cache"}
