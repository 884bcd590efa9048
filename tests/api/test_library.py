"""The Python interface."""

import json
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

import capsbench
from capsbench import Capsules, Router, UserError, squash
from capsbench.records.folders import find_run

from helpers import ROOT, TINY, fake_record, load, records, store, tiny, train


def test_the_same_settings_are_the_same_run_from_python_and_the_command_line(cli):
    run = train(router="em", iterations=np.int64(2), lr=np.float64(0.01), options={"centre": False}, seed=None)
    flags = [*tiny(router="em", iterations=2, lr=0.01), "-o", "centre=false", "--json"]
    assert json.loads((result := cli("run", *flags)).out) == json.loads(run.model_dump_json())
    assert "already done" in result.err and run.run_id in repr(run)


def test_a_sweep_gives_its_runs_and_the_command_line_finds_them_done(cli):
    train(router="static")
    runs = capsbench.sweep(
        **TINY, test_limit=20, router=["none", "em"], seeds=2, tune=False, mlflow=False, device="cpu"
    )
    assert list(zip(runs.router, runs.seed, strict=True)) == [("em", 0), ("em", 1), ("none", 0), ("none", 1)]
    assert "0 to run" in cli("matrix", *tiny(router="none,em"), "--seeds", 2, "--no-tune", "--no-mlflow").err
    everything = capsbench.load_results().set_index("run_id")
    assert dict(everything.test_accuracy) == {record.run_id: record.metrics.test_accuracy for record in records()}
    assert everything.iterations.dropna().tolist() == [3, 3] and set(everything.channels) == {8}


def test_a_sweep_and_the_command_fail_with_one_message(cli):
    with pytest.raises(UserError, match=r"1 run of the study did not finish.*mnist cannot be had") as caught:
        capsbench.sweep(router="none", dataset="mnist", seeds=1, mlflow=False)
    flags = ["--router", "none", "--dataset", "mnist", "--seeds", 1, "--no-mlflow"]
    assert f"Error: {caught.value}" in cli("matrix", *flags, code=1).err


def test_a_sweep_that_is_out_of_time_gives_what_it_has():
    assert capsbench.sweep(**TINY, router="none", seeds=1, time_limit="0s", mlflow=False).empty


def test_help_does_not_import_torch():
    program = "import sys, capsbench.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_tuned_sweep_keeps_its_tuning_runs_out_of_the_frames():
    runs = capsbench.sweep(**TINY, test_limit=20, router="none", seeds=[4], tune=True, mlflow=False, device="cpu")
    assert runs.seed.tolist() == capsbench.load_results().seed.tolist() == [4]
    assert capsbench.load_results(tuning=True).tuning.sum() >= 3


def test_compare_gives_the_reports_verdicts():
    gains = {"none": [0, 0, 0], "em": [0.02, 0.021, 0.019], "dynamic": [0.01, -0.01, 0.003], "static": [0.5]}
    store(fake_record(0.4 + gain, router=name, seed=seed) for name in gains for seed, gain in enumerate(gains[name]))
    found = capsbench.compare().set_index("router")
    words = ["undecided (untuned)", "better (untuned)", "no verdict (under 3 seeds)"]
    assert found.verdict.tolist() == words and found.n.tolist() == [3, 3, 1]
    reach = 4.302653 * ((0.001**2 + 0.0001**2) / 3) ** 0.5  # the spread of none counts as one test image
    assert found.difference["em"] == pytest.approx(0.02) and found.p["em"] == pytest.approx(2 * 0.000841, rel=0.01)
    assert found.interval["em"] == pytest.approx((0.02 - reach, 0.02 + reach))
    assert capsbench.compare(baseline="em").set_index("router").difference["none"] == pytest.approx(-0.02)


def test_arrays_tensors_and_torch_data_sets_are_the_run_of_their_npz_file(cli):
    images, labels = load("digits").train.take(slice(60))
    np.savez("set.npz", x=images, y=labels)
    pixels = images.permute(0, 3, 1, 2) / 255
    forms = ["set.npz", (images.numpy(), labels.tolist()), TensorDataset(pixels, labels), {"x": pixels, "y": labels}]
    assert len({train(dataset=form).run_id for form in forms}) == 1

    named = TensorDataset(pixels[:50], labels[:50])
    named.classes = list("jihgfedcba")
    run = train(dataset=(named, (pixels[50:], labels[50:])))
    assert (run.data.classes, run.data.test_images, run.settings.dataset) == (named.classes, 10, "TensorDataset.npz")
    assert "identical" in cli("reproduce", run.run_id).out


@pytest.mark.parametrize(("classes", "labels"), [(2, [0, 1]), (["a", "b"], [1, 2]), (["a", "b"], ["a", "b"])])
def test_labels_name_the_classes_where_they_do_not_index_a_data_sets_own_names(classes, labels):
    class Pairs(list, torch.utils.data.Dataset):
        pass

    data = Pairs(zip(load("digits").train.images[:10], labels * 5, strict=True))
    data.classes = classes
    assert train(dataset=data).data.classes == list(map(str, labels))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"ruoter": "em"}, "Did you mean 'router'"),
        ({"lr": "fast"}, "lr cannot be 'fast'"),
        ({"router": "none", "iterations": 2}, "no option 'iterations'"),
        ({"iterations": 2, "options": {"iterations": 3}}, "given twice"),
        ({"router": torch.nn.Linear}, "subclass of capsbench.Router"),
        ({"dataset": np.zeros((4, 20, 20))}, r"Data is \(images, labels\)"),
        ({"dataset": (np.zeros((4, 20, 20)), [0, 1])}, "4 images for 2 labels"),
        ({"dataset": TensorDataset(torch.zeros(4, 20, 20))}, "pair of an image and its label"),
    ],
)
def test_bad_input_is_an_exception(keywords, message):
    with pytest.raises(UserError, match=message):
        train(**keywords)
    assert not records()


class Troubled(Router):
    class Options(Router.Options):
        trouble: str = "bug"

    def route(self, votes):
        if self.options.trouble == "bug":
            raise KeyError("a bug of mine")
        if self.training and self.training_progress == 0.5 and not os.path.exists("interrupted"):  # noqa: PTH110
            Path("interrupted").touch()
            signal.raise_signal(signal.SIGINT)
        return Capsules.from_pose(squash(votes.uniform()))


def test_a_failure_a_divergence_and_ctrl_c_are_exceptions():
    with pytest.raises(KeyError, match="a bug of mine"):
        capsbench.sweep(**TINY, router=Troubled, seeds=1, mlflow=False)
    with pytest.raises(capsbench.Diverged, match="lower --lr") as caught:
        train(lr=1e30)
    with pytest.raises(KeyboardInterrupt):
        train(router=Troubled, options={"trouble": "stop"})
    assert train(router=Troubled, options={"trouble": "stop"}).execution.resumed_at_steps
    assert caught.value.record in records() and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def global_state():
    switches = (
        torch.get_default_dtype,
        torch.get_float32_matmul_precision,
        torch.get_num_threads,
        torch.is_grad_enabled,
    )
    return torch.get_rng_state().tolist(), torch.compiler.config.recompile_limit, [read() for read in switches]


def test_torchs_global_state_is_neither_changed_nor_felt(capsys):
    plain = train(model="cnn", results_dir="plain", quiet=True)
    assert not capsys.readouterr().err
    torch.set_default_dtype(torch.float64), torch.set_float32_matmul_precision("medium")
    try:
        with torch.no_grad():
            before = global_state()
            run = train(model="cnn")
            capsbench.sweep(**TINY, test_limit=20, router="none", seeds=1, mlflow=False)
            capsbench.evaluate(run, ["noise", "fgsm"], images=8, mlflow=False), capsbench.load(run.run_id)
            assert global_state() == before and run.weights_sha256 == plain.weights_sha256
    finally:
        torch.set_default_dtype(torch.float32), torch.set_float32_matmul_precision("highest")


def test_threads_take_turns_and_get_the_weights_of_runs_made_in_turn():
    def weights(seed, results_dir):
        return train(model="cnn", seed=seed, max_steps=20, results_dir=results_dir).weights_sha256

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(weights, (0, 1), ["threads"] * 2)) == [weights(seed, "in turn") for seed in (0, 1)]


def test_pytorchs_newer_precision_switch_is_put_back(request):
    switches = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, switches, "fp32_precision", switches.fp32_precision))
    switches.fp32_precision = "tf32"
    assert train().status == "done" and switches.fp32_precision == "tf32"


def test_a_card_that_pytorch_cannot_drive_is_refused_with_the_torch_to_install(monkeypatch):
    def launch(*_, **__):
        raise RuntimeError("no kernel image is available for execution on the device")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8), monkeypatch.setattr(torch, "ones", launch)
    with pytest.raises(UserError, match=r"cannot drive cuda:7.*no kernel image.*install a torch"):
        train(device="cuda:7")


def test_sizes_are_compared_without_the_decoder():
    decoding, bare = train(), train(recon_weight=0)
    assert decoding.classifier_parameters == bare.classifier_parameters == bare.metrics.parameters


@pytest.mark.slow
def test_a_script_with_no_main_guard_sends_its_class_to_workers():
    script = (ROOT / "examples/sinkhorn.py").read_text() + "import capsbench\nprint('once')\n"
    script += f"print(len(capsbench.sweep(router=Sinkhorn, seeds=2, jobs=2, mlflow=False, **{TINY})))"
    Path("script.py").write_text(script)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.stdout.split() == ["once", "2"], done.stderr


def test_a_frame_has_each_runs_study_times_and_curves():
    runs = capsbench.sweep(**TINY, test_limit=20, router=["none", "em"], seeds=1, tune=False, name="mine", mlflow=False)
    for frame in (runs, capsbench.load_results()):
        run = frame.iloc[0]
        assert (run.study, run.studies) == ("mine", ["mine"]) and run.finished > run.started and run.train_seconds > 0
        assert [step for step, _ in run.loss_curve] == [1, 2, 3, 4] and run.validation_curve == [
            (4, run.validation_accuracy)
        ]


def test_a_published_run_is_found_by_its_id_and_the_bar_tells_step_and_loss():
    run_id = capsbench.load_results(published=True).run_id[0]
    record = find_run(run_id, Path("nowhere"), or_published=True)[1]
    assert record.run_id == run_id and re.fullmatch(r"step [\d,]+ of [\d,]+, loss [\d.]+", record.place)
