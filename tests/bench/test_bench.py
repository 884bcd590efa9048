import json
from itertools import product
from pathlib import Path

import pytest
import torch

from capsbench import make_router
from capsbench.bench import layers
from capsbench.bench.workload import random_dataset
from capsbench.kernels.backends import FASTEST
from capsbench.records.bench import read_benches
from capsbench.records.results import Results
from capsbench.report.bench import bench_tables

from helpers import RUNS, declared, fake_record, report_of, store


def test_bench_sweeps_saves_and_reaches_the_report(cli):
    cli("new-router", "mine")
    sizes = ["--batch-size", "4,8", "--image-size", "17,21", "--classes", "3,5"]
    flags = ["--preset", "quick", "--rounds", 2, "--device", "cpu", "--json"]
    record = json.loads(cli("bench", "--router", "mine.py", *sizes, *flags, "--no-startup").out)
    measured = record["measurements"]
    assert [(*list(m["size"].values())[:3], m["children"]) for m in measured[::2]] == [
        *((4, 17, 3, 8), (8, 17, 3, 8), (4, 21, 3, 72), (4, 17, 5, 8))
    ]
    assert [(m["path"], m["execution"]["kernels"]) for m in measured[:2]] == [("plain", []), ("tuned", [FASTEST])]
    for timing in (timing for m in measured for timing in m["timings"].values()):
        assert 0 < timing["least"] <= timing["median"] <= timing["most"] and timing["floor"] > 0
    assert measured[2]["timings"]["router"]["floor"] == pytest.approx(2 * measured[0]["timings"]["router"]["floor"])
    out = " ".join(cli("report").out.split())
    assert "Against" in out and "mine@" in out and record["command"] in out


@pytest.mark.slow
def test_bench_times_a_real_start_and_survives_a_size_that_does_not_fit(cli):
    flags = ["--router", "none", "--path", "tuned", "--preset", "quick", "--rounds", 1, "--device", "cpu"]
    out = cli("bench", *flags, "--batch-size", 4, "--image-size", "17,1024", "--classes", 100, "--json").out
    fits, too_large = json.loads(out)["measurements"]
    assert fits["first_step_seconds"] > 0 and "does not fit" in too_large["error"]
    assert "out of memory" in cli("report").out


PEER = """
import math, torch

class Peer(torch.nn.Linear):
    def forward(self, images, labels):
        assert images.shape == (4, 3, 32, 32)
        return torch.nn.functional.cross_entropy(super().forward(images.flatten(1)), labels)

def build(image, classes):
    return Peer(math.prod(image), classes)
"""
SMALL = ["--preset", "quick", "--path", "tuned", "--batch-size", 4, "--rounds", 1, "--no-startup", "--device", "cpu"]


def test_bench_takes_a_data_sets_shape_a_peer_and_sizes_for_the_passes(cli):
    Path("linear.py").write_text(PEER)
    flags = ["--dataset", "CIFAR-10,mnist", "--peer", "linear.py", "--pass-size", "70x9x4x3x8"]
    cli("bench", "--router", "none,em,cnn", *SMALL, *flags)
    ((bench,), _) = read_benches(RUNS)
    assert [(m.router, m.size.colours, m.children) for m in bench.measurements] == [
        *(("none", 3, 512), ("em", 3, 512), ("cnn", 3, 0), ("linear", 3, 0)),
        *(("none", 1, 288), ("em", 1, 288), ("cnn", 1, 0)),
    ]
    sizes = (4, 512, 8, 10, 16), (70, 9, 4, 3, 8)
    assert [(m.sizes, m.kind, m.backend) for m in bench.passes] == list(
        product(sizes, ("agree", "moments"), dict.fromkeys(("torch", FASTEST)))
    )
    times, _, passes = bench_tables(bench, "bench")
    none, em = (m.timings["step"].median for m in bench.measurements[:2])
    assert times.rows[1][times.columns.index("Step time over none")].value == em / none
    assert passes.rows[1][-1].value == bench.passes[0].timing.median / bench.passes[1].timing.median


def test_bench_overlaps_two_images_as_multimnist_does(cli):
    cli("bench", "--router", "none", *SMALL, "--dataset", "mnist,multimnist")
    ((bench,), _) = read_benches(RUNS)
    timed = [(m.size.image_size, random_dataset(m.size).objects, "step" in m.timings) for m in bench.measurements]
    assert timed == [(28, 1, True), (36, 2, True)]


def test_bench_times_depths_and_gives_a_shared_run_its_speed(cli):
    cli("bench", "--router", "none,em", *SMALL, "--dataset", "mnist", "--capsule-layers", "1,3")
    ((bench,), _) = read_benches(RUNS)
    assert [(m.size.capsule_layers, m.children) for m in bench.measurements] == [(1, 288)] * 2 + [(3, 72)] * 2
    *_, none, em = (m.timings["step"].median for m in bench.measurements)
    choices = {"preset": "quick", "batch_size": 4, "capsule_layers": 3, "hardware": {"shared": True}}
    store([fake_record(router=router, **choices) for router in ("none", "em")])
    assert f"{em / none:.1f}× the time" in " ".join(cli("report").out.split())


def test_a_study_takes_its_speeds_from_the_benchmark_that_timed_most_of_it(cli):
    for timed in "none,static,em", "none,em":
        cli("bench", "--router", timed, *SMALL, "--dataset", "mnist")
    benches, _ = read_benches(RUNS)
    steps = {m.router: m.timings["step"].median for m in benches[0].measurements}
    choices = {"preset": "quick", "batch_size": 4}
    plan = declared(name="suite", router=list(steps), **choices)
    plan.study.version = 1
    made = [fake_record(router=router, hardware={"shared": True}, **choices) for router in steps]
    report = report_of(Results(made, benches=benches, plans=[plan]))
    (ranked,), (speeds,) = report.leaderboards, (t for t in report.tables if t.name.startswith("throughput"))
    times = {row[1].text: row[ranked.columns.index("Step time")].value for row in ranked.rows}
    assert times == {router: step / steps["none"] for router, step in steps.items()}
    assert {row[0].text: row[1].value for row in speeds.rows} == {router: 4 / step for router, step in steps.items()}


def test_bench_keeps_what_it_measured_when_time_or_memory_runs_out(cli, monkeypatch):
    monkeypatch.setattr("capsbench.bench.workload.Workload._infer", lambda _: torch.empty(2**50))
    out = cli("bench", "--router", "none", *SMALL, "--classes", "3,5", "--time-limit", "0s").out
    ((bench,), _) = read_benches(RUNS)
    assert not bench.complete and [m.size.classes for m in bench.measurements] == [3] and "out of memory" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--classes 1", "greater than or equal to 2"),
        ("--path fast", "--path cannot be 'fast'"),
        ("--image-size 8", "17"),
        ("--dataset smallnorb-azimuth", "Give --image-size"),
        ("--dataset mnist --image-size 32", "not both"),
        ("--pass-size 1x2x3", "five sizes"),
        ("--pass-size 99999x99999x8x8x8", "too large"),
        ("--peer absent.py", "build(image, classes)"),
    ],
)
def test_bad_flags(cli, flags, message):
    assert message in cli("bench", *flags.split(), code=1).err


def test_the_grid_of_layers_times_the_default_beside_an_einsum_that_gives_the_same(cli, monkeypatch):
    assert {(True, 16, 768, 1000), (True, 4096, 4, 10), (False, 196, 384, 10)} <= set(layers.layer_grid())
    monkeypatch.setattr("capsbench.bench.measure.layer_grid", lambda: [(True, 16, 64, 10), (False, 16, 384, 2)])
    out = cli("bench", "--layers", "--rounds", 1).out
    assert all(word in out for word in ("factored", "stored", "einsum (MB)")) and "stored" in cli("report").out
    assert "grid of its own" in cli("bench", "--layers", "--router", "em", code=1).err
    for is_shared in (False, True):
        router, u = make_router("dynamic", 6, 3, shared_weights=is_shared, weight_std=0.3), torch.randn(2, 6, 8)
        torch.testing.assert_close(layers.by_einsum(u, router.weight), router(u).pose)
