"""Small runs, made-up records and real processes, for tests."""

import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from zlib import crc32

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import capsbench
from capsbench.api.keywords import as_grid
from capsbench.api.results import make_report
from capsbench.api.view import View
from capsbench.data.catalog import load_dataset, load_source
from capsbench.data.splits import split
from capsbench.extensions.finding import Extension, builtin
from capsbench.kernels.guard import has_bf16
from capsbench.records.folders import RunFolder, read_runs
from capsbench.records.results import Results
from capsbench.records.schema import Record
from capsbench.routing.votes import Votes
from capsbench.runs.resolve import all_options, resolve
from capsbench.settings.study import STATEMENT, declare
from capsbench.settings.wording import flags_for
from capsbench.studies.planning import plan_study
from capsbench.training.loop import Training
from capsbench.training.progress import Progress

ROOT = Path(__file__).parents[1]
ROUTERS = list(builtin("router"))
SINKHORN = str(ROOT / "examples/sinkhorn.py")
NASTY = "=a_b & 5% <i>x</i> | [red]$y$ #1 \\z"
WOBBLE = (0, 0.002, -0.001)
CPU = torch.device("cpu")
RUNS = Path("results/runs")
TINY = {"dataset": "digits", "preset": "quick", "channels": 8, "types": 2, "batch_size": 16, "max_steps": 4}
IS_OLDER_CARD = torch.cuda.is_available() and not has_bf16(torch.device("cuda"))
skip_on_older_cards = pytest.mark.skipif(IS_OLDER_CARD, reason="cards before Ampere use neither Triton nor bf16")


def tiny(**choices):
    """The flags of a run that takes about a second."""
    return [*flags_for(TINY | {"test_limit": 20} | choices), "--device", "cpu"]


def train(**keywords):
    return capsbench.train(**TINY | {"test_limit": 20, "device": "cpu", "mlflow": False} | keywords)


def load(name, data_dir=Path()):
    return load_source(Extension("dataset", name), data_dir)


def training(dataset=None, device=CPU, **choices):
    settings = resolve(TINY | choices)
    splits = split(dataset or load_dataset(settings, Path()), settings.validation, settings.crop, settings.test_limit)
    return Training(settings, splits, device, Progress())


def trained(dataset=None, **choices):
    run = training(dataset, **choices)
    while not run.finished:
        run.advance()
    return run


def same_weights(first, second):
    a, b = first.network.state_dict(), second.network.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def float64_pass(kind, inputs, grad, zero_logit=False, detach=False):
    """The output and gradients by stored votes and autograd, which share nothing with the fused passes."""
    u, weight, *rest = leaves = [tensor.double().requires_grad_() for tensor in inputs]
    votes = Votes(u, weight, zero_logit)
    if kind == "agree_with_mass":
        total, mass = votes.agree_with_mass(rest[0][..., :-1], detach)
        out = torch.cat([total, mass[..., None]], dim=2)
    else:
        out = votes.agree(rest[0], detach) if kind == "agree" else votes._centred_sums(rest[1], rest[0], detach)
    return [out, *torch.autograd.grad(out, leaves, grad.double(), materialize_grads=True)]


def records(results_dir=RUNS):
    runs, problems = read_runs(Path(results_dir))
    assert not problems
    return list(runs.values())


def fake_record(accuracy=0.9, validation=0.9, status="done", hardware=None, name=None, affine=None, **choices):
    """A record with invented numbers."""
    settings = resolve(choices)
    dataset = name or settings.dataset
    settings = settings.model_copy(update={"dataset": dataset, "data_hash": f"content of {dataset}"})
    record = {
        "run_id": settings.run_id,
        "status": status,
        "settings": settings,
        "router_options": all_options(settings),
        "started": datetime(2026, 1, 1, tzinfo=UTC),
        "step": 40,
        "total_steps": 40,
        "error": None if status == "done" else "an invented cause",
    }
    if status != "done":
        return Record(**record)
    return Record(
        **record,
        history=[
            {"epoch": n, "step": 10 * n, "lr": 1e-3, "train_loss": 1 / n, "train_accuracy": 0.5}
            | {"validation_accuracy": validation and validation * n / 4}
            for n in range(1, 5)
        ],
        loss_curve=[(10 * n, 1.5 - accuracy + 1 / n) for n in range(1, 5)],
        matched={"mark": 0.992, "reached": bool(affine), "affine_accuracy": affine} if "affnist" in dataset else None,
        data={"image": (1, 28, 28), "classes": list("01"), "train_images": 9, "independent_test_images": 10_000},
        environment={
            "code": {},
            "libraries": {},
            "hardware": {"device": "cuda", "name": "A", "threads": 1} | (hardware or {}),
        },
        metrics={
            "test_accuracy": accuracy,
            "validation_accuracy": validation,
            "familiar_accuracy": 0.99 if "affnist" in dataset else None,
            "reconstruction_mse": 0.02 if settings.has_decoder else None,
            "train_images_per_second": 1000 + 10 * settings.seed,
            "inference_images_per_second": 4000,
            "peak_memory_bytes": 2 * 10**8,
            "parameters": 2_000_000,
        },
        evidence={
            "images": 500,
            "accuracy": accuracy,
            "presence": 0.8,
            "shuffled_accuracy": 0.2,
            "shuffled_presence": 0.3,
            "rotation_accuracy": {-30: accuracy / 2, 0: accuracy, 30: accuracy / 2},
            "coupling_entropy": [1, 0.9],
            "coupling_variation": [0, 0.1],
            "dead_capsules": 0.25,
            "uniform_accuracy": 0.5,
        },
    )


def report_of(made, **view):
    return make_report(made if isinstance(made, Results) else Results(made), View(**view))


def tables_of(made, **view):
    return {
        table.name: [[entry.text for entry in row] for row in table.rows] for table in report_of(made, **view).tables
    }


def declared(seeds=3, tune=False, **keywords):
    """The plan that `sweep` would store for these keywords, on the data of `fake_record`."""
    statement = {key: keywords.pop(key) for key in STATEMENT if key in keywords}
    axes = as_grid({"dataset": "mnist"} | keywords, RUNS)
    plan = plan_study(declare(None, axes, seeds, tune, **statement), bf16=False)
    for row in plan.rows:
        row.settings = row.settings.model_copy(update={"data_hash": f"content of {row.settings.dataset}"})
        row.tuned_on = row.tuned_on and row.settings
    return plan


def sample():
    """Invented runs that fill every table."""
    made = []
    for seed, wobble in enumerate(WOBBLE):
        for router, accuracy in (("none", 0.7), ("dynamic", 0.7 + wobble), ("attention", 0.78 - wobble)):
            made.append(fake_record(accuracy + seed / 100, router=router, dataset="cifar10", seed=seed))
        made.append(fake_record(0.6, status="diverged" if seed else "done", router="em", dataset="cifar10", seed=seed))
        made.append(fake_record(0.69 + wobble, dataset="cifar10", seed=seed, **{"options.iterations": 1}))
        made.append(fake_record(0.88 + wobble, dataset="affnist-synth", seed=seed, affine=0.8 if seed else None))
        made.append(fake_record(0.9975 + wobble / 20, preset="paper", seed=seed, hardware={"name": "B"}))
    made.append(fake_record(0.9932, preset="paper", recon_weight=0, hardware={"name": "B", "shared": True}))
    made.append(fake_record(0.75, model="cnn", dataset="cifar10"))
    return [*made, fake_record(0.3, dataset="cifar10", max_steps=10)]


def seeds(accuracy, wobble=1, **choices):
    return [fake_record(accuracy + wobble * WOBBLE[seed], seed=seed, **choices) for seed in range(3)]


def noise(key, channels=1, side=20):
    """An image of its own for each key."""
    pixels = np.random.default_rng(crc32(repr(key).encode())).integers(256, size=(side, side, channels), dtype=np.uint8)
    return pixels[..., 0] if channels == 1 else pixels


def write_images(folder, count, name="{}.png"):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        Image.fromarray(noise((folder, number))).save(Path(folder, name.format(number)))


def unpack_format(version, folder="."):
    """A results folder that the release of that format made."""
    shutil.unpack_archive(ROOT / f"tests/records/format-{version}.tar.xz", folder, filter="data")


def store(made_up, results_dir=RUNS):
    for record in made_up:
        folder = RunFolder(Path(results_dir, record.run_id))
        folder.path.mkdir(parents=True, exist_ok=True)
        (folder.record if record.is_final else folder.unfinished).write_text(record.model_dump_json())


@contextmanager
def process(*arguments, prelude="", **options):
    """capsbench in a process of its own. Whatever is left of it is killed afterwards."""
    command = [sys.executable, "-c", f"{prelude}\nfrom capsbench.cli import main\nmain()", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, **pipes, **options) as started:
        try:
            yield started
        finally:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(started.pid).children(recursive=True):
                    child.kill()
            started.kill()


def finish(started, code=0):
    out, err = started.communicate(timeout=600)
    assert started.returncode == code and "Traceback" not in err, (started.returncode, out, err)
    return out, err


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def browser_page():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        page = browser.new_page(viewport={"width": 1400, "height": 900})
        page.route(lambda url: not url.startswith(("http://127.0.0.1", "file:")), lambda route: route.abort())
        yield page
        browser.close()
