import gc
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported, which torch 2.11's FLOP counter does

from capsbench.cli import main
from capsbench.console import stderr, stdout
from capsbench.kernels.backends import cpu_backend
from capsbench.settings.resources import Resources

os.environ.setdefault("OMP_NUM_THREADS", "1")  # here and in subprocesses alike, or their weights would differ
torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with Ctrl-C ignored
REAL_DATA = os.environ.get("CAPSBENCH_DATA")
QUICK_TIMING = {
    "training.evaluation.TIMING_SECONDS": 0.001,
    "training.measuring.MATMUL_SIDES": (256, 8192),
    "bench.measure.COPIED_NUMBERS": 2**20,
    "training.contention.OTHERS_SHARE": 100,  # tests run side by side
    "bench.timing.SAMPLE_SECONDS": 0.001,
}

settings.register_profile("quick", derandomize=True, max_examples=20, deadline=None, database=None)
settings.load_profile("quick")


class Result(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder and cache, and can download from nowhere."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("CAPSBENCH_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("CAPSBENCH_MIRROR", (tmp_path / "no-mirror").as_uri())
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    for console in (stdout, stderr):
        monkeypatch.setattr(console, "_width", 80)
    for name, value in QUICK_TIMING.items():
        monkeypatch.setattr(f"capsbench.{name}", value)
    torch.manual_seed(0)
    gc.freeze()  # each run collects garbage, and need not walk through all that was there before


@pytest.fixture(autouse=True)
def in_this_process(request, monkeypatch):
    """A command starts no workers, which take seconds, unless the test is marked slow or asks for several jobs."""
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr("capsbench.api.sweep.Resources", lambda *given, isolated: Resources(*given))


@pytest.fixture
def fused(monkeypatch):
    """Few images would take stored votes, and leave the kernels untried."""
    monkeypatch.setattr("capsbench.routing.tuned.ways", lambda u, shared: ("fused", "fused"))


@pytest.fixture
def backends_used():
    with cpu_backend() as (_, used):
        yield used


@pytest.fixture
def real_data():
    if not REAL_DATA:
        pytest.skip("needs MNIST, Fashion-MNIST and CIFAR-10 in $CAPSBENCH_DATA")
    return Path(REAL_DATA)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs a command in this process. Any exception that would show a traceback fails the test."""

    def invoke(*arguments, code=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["capsbench", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        result = Result(exit.value.code or 0, *capsys.readouterr())
        assert result.code == code, result
        return result

    return invoke
