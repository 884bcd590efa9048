"""Each kind of extension as one file, through the commands."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import capsbench
from capsbench.extensions.finding import GROUPS, builtin, installed
from capsbench.extensions.fingerprint import fingerprint
from capsbench.extensions.shipped import SHIPPED

from helpers import records, tiny, train, trained, training

FILES = {
    "dataset": """
import numpy as np
from capsbench import DataSource

class Bars(DataSource):
    defaults = {"flip": True}
    note = "Bars are drawn."

    def load(self, data_dir):
        labels = np.arange(40) % 2
        return np.random.default_rng(0).random((40, 20, 20)) / 1.5 * labels[:, None, None], labels
""",
    "backbone": """
from torch import nn
from capsbench import Backbone

class Pooled(Backbone):
    def __init__(self, colours, channels):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(colours, 3 * channels, 5), nn.MaxPool2d(4))

    def forward(self, images):
        return 1.5 * self.layers(images)
""",
    "model": """
from torch import nn
from capsbench import Capsules, Network

class Linear(Network):
    def __init__(self, settings, task):
        super().__init__(settings, task)
        self.head = nn.Linear(task.image[0] * task.image[1] * task.image[2], task.classes)

    def forward(self, images):
        presence = (1.5 * self.head(self.standardise(images).flatten(1))).softmax(1)
        return Capsules(presence[..., None], presence)
""",
    "loss": """
from capsbench import Loss

class Focal(Loss):
    def schedule(self, progress):
        return {"focus": 1.5 * progress}

    def __call__(self, presence, labels, focus):
        true = presence.gather(1, labels) / presence.sum(1, keepdim=True)
        return -((1 - true) ** focus * true.log()).mean()
""",
    "optimiser": """
import torch
from capsbench import Optimiser

class RMSprop(Optimiser):
    def build(self, parameters, lr):
        return torch.optim.RMSprop(parameters, lr, alpha=1.5 / 3)

    def start(self, parameter):
        return {"step": torch.zeros(()), "square_avg": torch.zeros_like(parameter)}
""",
}


def flags(kind, reference):
    return [*tiny(**({"channels": None, "types": None} if kind == "model" else {}) | {kind: reference}), "--no-mlflow"]


def test_every_built_in_name_stands_for_its_code():
    """After a change that moves no number, put the new fingerprint in SHIPPED."""
    found = {kind: {name: fingerprint(f.read_text())[:16] for name, f in builtin(kind).items()} for kind in GROUPS}
    assert found == SHIPPED


@pytest.mark.parametrize("kind", FILES)
def test_a_file_is_part_of_the_runs_identity_and_travels_in_its_record(cli, kind):
    def run(source):
        Path("mine.py").write_text(source)
        return json.loads(cli("run", *flags(kind, "mine.py"), "--json").out)

    first = run(FILES[kind])
    assert run(f"# Reworded.\n{FILES[kind]}")["run_id"] == first["run_id"]
    edited = run(FILES[kind].replace("1.5", "2.5"))
    assert edited["run_id"] != first["run_id"] and edited["weights_sha256"] != first["weights_sha256"]
    report = cli("report", "--format", "markdown").out
    if kind == "dataset":
        assert (
            first["settings"]["flip"]
            and "Bars are drawn." in report
            and "flip" not in report.partition("## Methods")[0]
        )
    else:
        assert f"mine@{fingerprint(FILES[kind])[:6]}" in report
    Path("mine.py").unlink()
    assert "identical" in cli("reproduce", first["run_id"]).out
    shutil.rmtree("cache")  # as if the record came from someone else
    assert "--trust-source" in cli("reproduce", first["run_id"], code=1).err


@pytest.mark.parametrize("kind", ["dataset", "backbone", "loss"])
def test_an_installed_one_is_found_by_its_entry_point(cli, monkeypatch, request, kind):
    Path("site/lab-1.dist-info").mkdir(parents=True)
    Path(f"site/lab_{kind}.py").write_text(FILES[kind])
    Path("site/lab-1.dist-info/METADATA").write_text("Name: lab\nVersion: 1\n")
    Path("site/lab-1.dist-info/entry_points.txt").write_text(f"[capsbench.{GROUPS[kind]}]\nours = lab_{kind}\n")
    monkeypatch.syspath_prepend(Path("site").resolve())
    installed.cache_clear()
    request.addfinalizer(installed.cache_clear)
    cli("run", *flags(kind, "ours"))
    assert records()[0].settings.extension(kind)[1:3] == ("ours", FILES[kind])


def test_a_study_finds_files_beside_it_and_the_report_names_them_in_its_commands(cli):
    Path("lab").mkdir()
    for kind in ("dataset", "loss"):
        Path(f"lab/{kind}.py").write_text(FILES[kind])
    Path("lab/study.toml").write_text("router='none'\ndataset='dataset.py'\nloss='loss.py'\nseeds=1")
    cli("matrix", "lab/study.toml", *flags("dataset", None), "--time-limit", "0s")
    train()
    (table,) = (t for t in json.loads(cli("report", "--format", "json").out)["tables"] if t["name"] == "not-run")
    cli(*shlex.split(table["rows"][0][1]["text"])[1:], "--no-mlflow", "--device", "cpu")
    assert "2 cells: 2 done" in cli("status").out


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("backbone", ("(Backbone)", "(nn.Module)"), "one subclass of capsbench.Backbone, and defines 0"),
        ("backbone", ("Conv2d(colours", "Conv2d(7"), "fails on images of [1, 24, 24]"),
        ("backbone", ("MaxPool2d(4)", "MaxPool2d(40)"), "least size is 44"),
        ("dataset", ('{"flip": True}', "dict(flip=True)"), "`defaults` as a literal"),
        ("dataset", ('"flip"', '"flop"'), "flop cannot be True"),
        ("dataset", ("40) % 2", "40) % x"), "fails to load: NameError"),
        ("optimiser", ("def start", "def begin"), "keeps state that its `start` does not make"),
    ],
)
def test_what_is_wrong_with_one_is_named(cli, kind, change, message):
    Path("mine.py").write_text(FILES[kind].replace(*change))
    assert message in " ".join(cli("run", *flags(kind, "mine.py"), code=1).err.split())


@pytest.mark.parametrize(
    ("choices", "kind", "keywords"),
    [
        ({"weight_decay": 0.1}, torch.optim.Adam, {"weight_decay": 0.1}),
        ({"optimiser": "adamw"}, torch.optim.AdamW, {"weight_decay": 0.01}),
        (
            {"optimiser": "sgd", "momentum": 0.5, "weight_decay": 0.1},
            torch.optim.SGD,
            {"momentum": 0.5, "weight_decay": 0.1},
        ),
    ],
)
def test_the_optimisers_step_as_pytorchs_own(choices, kind, keywords):
    run = training(**choices, path="plain")
    run.step.optimiser = kind(run.network.parameters(), run.step.scheduled[0], foreach=False, **keywords)
    while not run.finished:
        run.advance()
    ours = trained(**choices, path="plain").network.state_dict()
    torch.testing.assert_close(ours, run.network.state_dict(), rtol=1e-3, atol=1e-5)


def test_momentum_changes_sgd_and_is_refused_elsewhere():
    slow, fast = (train(optimiser="sgd", momentum=momentum) for momentum in (0.0, 0.9))
    assert slow.weights_sha256 != fast.weights_sha256
    with pytest.raises(capsbench.UserError, match="the optimiser 'adam' takes no momentum"):
        train(momentum=0.5)


def test_cross_entropy_of_a_softmax_is_the_usual_one():
    logits, labels, loss = torch.randn(5, 7), torch.arange(5), training(loss="cross-entropy").step.loss
    torch.testing.assert_close(
        loss(logits.softmax(1), labels[:, None]), torch.nn.functional.cross_entropy(logits, labels)
    )
