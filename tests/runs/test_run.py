"""`capsbench run`, in this process."""

import hashlib
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import capsbench
from capsbench.data.scenes import to_pixels
from capsbench.kernels import backends
from capsbench.kernels.backends import FASTEST

from helpers import RUNS, finish, load, process, records, tiny


def run(cli, *extra, code=0, **choices):
    return json.loads(cli("run", *tiny(**choices), "--no-mlflow", "--json", *extra, code=code).out)


def test_a_run_leaves_its_record_weights_and_predictions(cli, tmp_path):
    record = run(cli, test_limit=355)
    folder = RUNS / record["run_id"]
    assert json.loads((folder / "record.json").read_text()) == record and str(tmp_path) not in json.dumps(record)
    assert (record["format_version"], record["status"], record["execution"]["kernels"]) == (4, "done", [FASTEST])
    assert hashlib.sha256((folder / "weights.safetensors").read_bytes()).hexdigest() == record["weights_sha256"]
    assert all(value > 0 for name, value in record["metrics"].items() if name != "familiar_accuracy")
    assert {path.name for path in folder.iterdir()} - {"lock"} == {
        *("record.json", "weights.safetensors", "predictions.safetensors", "reconstructions.png", "couplings.json")
    }
    saved, test = load_file(folder / "predictions.safetensors"), load("digits").test
    assert (saved["prediction"][:, 0] == test.labels).sum().item() / 355 == record["metrics"]["test_accuracy"]
    torch.testing.assert_close(capsbench.load(record["run_id"])(to_pixels(test.images)).presence, saved["presence"])


def test_a_done_run_is_not_trained_again_unless_forced(cli):
    first = run(cli)
    assert run(cli) == first
    forced = run(cli, "--force")
    assert forced["started"] > first["started"] and forced["weights_sha256"] == first["weights_sha256"]


def test_a_diverged_run_is_recorded_and_exits_non_zero(cli):
    for _ in range(2):
        record = run(cli, lr=1e30, code=1)
        assert record["status"] == "diverged" and record["metrics"] is None and "not finite" in record["error"]
    assert "diverged" in cli("status").out and "has no weights" in cli("predict", record["run_id"], "x", code=1).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--router capsule", "Unknown router 'capsule'"),
        ("--router absent.py", "Cannot read the router"),
        ("--dataset mnst", "Did you mean 'mnist'"),
        ("--dataset photos/cats", "does not exist"),
        ("--preset fast", "preset cannot be 'fast'"),
        ("--lr -1", "lr cannot be '-1'"),
        ("--lr nan", "lr cannot be 'nan'"),
        ("--epochs 0", "epochs cannot be"),
        ("--batch-size 1.5", "batch_size cannot be"),
        ("--seed -1", "seed cannot be"),
        ("--recon-weight -0.1", "recon_weight cannot be"),
        ("--iterations 0", "iterations cannot be 0"),
        ("--lr 0.1 --lr 0.2", "capsbench matrix"),
        ("--router none --iterations 3", "'none' has no option 'iterations'"),
        ("--router static --detach", "no option 'detach'"),
        ("--option iterations", "NAME=VALUE"),
        ("--router em --preset paper", "paper preset is not defined for the router 'em'"),
        ("--model cnn --router em", "router does not apply"),
        ("--image-size 32", "image_size does not apply"),
        ("--path plain --precision bf16", "plain path is float32"),
        ("--dataset digits --crop 16", "least size is 17"),
        ("--dataset digits --shift 24", "shift cannot be 24"),
        ("--device cuda:99", "cuda:99 is absent"),
        ("--device tpu", "Unknown device"),
        ("--dataset CIFAR-10", "data_batch_1 is missing"),
        ("--dataset Fashion_MNIST", "FashionMNIST/raw/train-images-idx3-ubyte is missing"),
        ("--dataset digits --results-dir a-file/runs", "Cannot write to the folder a-file/runs"),
    ],
)
def test_bad_input_gets_one_message_before_any_training(cli, flags, message):
    Path("a-file").touch()
    errors = [line for line in cli("run", *flags.split(), code=1).err.splitlines() if "Downloading" not in line]
    assert len(errors) == 1 and message in errors[0] and not list(RUNS.glob("*"))


def test_fault_9_a_model_too_large_is_told_its_votes_and_what_shrinks_them(cli, monkeypatch):
    err = cli("run", *tiny(types=4096, channels=4096, path="plain", batch_size=1298), code=1).err
    assert "1298 images x 65,536 capsules x 10 classes x 16 = 54.4 GB" in err and "--batch-size, --types" in err
    monkeypatch.setattr("capsbench.training.step.Step.run_eagerly", lambda step: torch.empty(2**50))
    assert "does not fit" in cli("run", *tiny(), code=1).err
    assert {record.status for record in records()} == {"failed"}


@pytest.mark.slow
def test_a_long_run_on_a_cpu_says_so_at_once():
    with process("run", "--dataset", "digits", "--epochs", 5000, "--batch-size", 4, "--device", "cpu") as started:
        line = next(line for line in started.stderr if "to go" in line) + next(started.stderr)
    assert "--preset quick" in line and "1,625,000 steps" in line


@pytest.mark.slow
def test_help_and_the_report_need_no_torch_and_a_run_needs_no_mlflow():
    without = "import sys; sys.modules[{!r}] = None".format
    for flag, warns in (["--no-mlflow"], False), (["--seed", 1], True):
        with process("run", *tiny(), *flag, prelude=without("mlflow")) as started:
            assert ("MLflow is not installed" in " ".join(finish(started)[1].split())) == warns
    check = "import sys, atexit, os; atexit.register(lambda: 'torch' in sys.modules and os._exit(9))"
    for command in (["--help"], ["run", "--help"], ["status"], ["report", "--out", "report"]):
        with process(*command, prelude=check) as started:
            finish(started)
    assert len(records()) == 2 and Path("report/index.html").exists()


def test_reproduce_says_whether_the_weights_are_the_same_and_what_differs(cli):
    record = run(cli)
    path = RUNS / record["run_id"] / "record.json"
    assert "identical" in (out := cli("reproduce", path).out) and "environment is the same" in out
    record["environment"]["libraries"]["torch"], record["weights_sha256"] = "1.0", "0" * 64
    record["metrics"]["test_accuracy"] += 0.5
    path.write_text(json.dumps(record))
    out = cli("reproduce", record["run_id"]).out
    assert "weights differ" in out and "(-50.00)" in out and "libraries.torch: 1.0 then" in out
    assert json.loads(path.read_text()) == record
    assert "is damaged" in cli("inspect", record["run_id"], code=1).err
    assert "no run 'zzz'" in cli("reproduce", "zzz", code=1).err


@pytest.mark.parametrize("router", ["none", "em"])
def test_reproduce_takes_the_records_back_end_and_device_over_faster_ones(cli, monkeypatch, router):
    fast = run(cli, "--results-dir", "fast", router=router)
    with monkeypatch.context() as patch:
        patch.setattr(backends, "FASTEST", "torch")
        record = run(cli, router=router)
    assert record["execution"]["kernels"] == ["torch"]
    assert FASTEST == "torch" or record["weights_sha256"] != fast["weights_sha256"]
    monkeypatch.setattr("capsbench.api.reproduce.available_devices", lambda: ["cuda", "cpu"])
    assert "identical" in (out := cli("reproduce", record["run_id"]).out) and "environment is the same" in out


@pytest.mark.parametrize(("choices", "count"), [({}, 4), ({"recon_weight": 0}, 2), ({"model": "cnn"}, 1)])
def test_inspect_draws_what_the_network_has(cli, choices, count):
    cli("inspect", run(cli, **choices)["run_id"], "--out", "pictures")
    assert len(list(Path("pictures").glob("*.png"))) == count


@pytest.mark.slow
def test_the_quick_preset_learns_digits(cli):
    out = cli("run", "--router", "none", "--dataset", "digits", "--preset", "quick", "--no-mlflow", "--json").out
    assert json.loads(out)["metrics"]["test_accuracy"] >= 0.9
