"""The tuned path on a GPU, in the precision and with the kernels that this card gets."""

import gc
import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from capsbench.training.device import configured

from helpers import IS_OLDER_CARD, ROUTERS, SINKHORN, same_weights, tiny, training

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
CUDA = torch.device("cuda", 0)
HAS_TRITON = find_spec("triton") is not None
PRECISION, KERNELS = "float32" if IS_OLDER_CARD else "bf16", ["triton" if HAS_TRITON and not IS_OLDER_CARD else "torch"]


@configured(CUDA, deterministic=True)
def finished(warm_up=True, compile=False, **choices):
    run = training(device=CUDA, max_steps=30, **choices)
    if warm_up:
        run.step.warm_up(compile)
    while not run.finished:
        run.advance()
    return run


def losses(run):
    return [loss for _, loss in run.progress.loss_curve]


@pytest.mark.parametrize(
    "choices",
    [
        *({"router": name} for name in ROUTERS),
        {"model": "cnn"},
        {"model": "cnn-matched"},
        {"backbone": "resnet"},
        {"router": SINKHORN},
        {"optimiser": "sgd"},
        {"optimiser": "adamw"},
        {"capsule_layers": 3},
        {"preset": "matrix-small", "hidden_types": 2},
    ],
)
def test_the_graph_trains_like_the_eager_step_and_repeats(choices):
    graphed, again, eager = (finished(warm_up, precision=PRECISION, **choices) for warm_up in (True, True, False))
    assert graphed.step.graphed and same_weights(graphed, again)
    assert losses(graphed) == pytest.approx(losses(eager), rel=1e-3)
    for name, curve in eager.progress.router_curves.items():
        assert dict(graphed.progress.router_curves[name]) == pytest.approx(dict(curve), rel=1e-3)


@pytest.mark.parametrize(("router", "compile"), [("dynamic", False), ("attention", False), ("em", False), ("em", True)])
def test_tuned_follows_plain(router, compile):
    tuned = finished(compile=compile, router=router, precision=PRECISION)
    assert tuned.step.graphed and tuned.step.compiled == (compile and HAS_TRITON)
    assert losses(tuned) == pytest.approx(losses(finished(router=router, path="plain")), rel=0.05)


def test_captures_leave_no_memory_behind():
    def held_after_a_run():
        finished(precision=PRECISION)
        gc.collect()
        return torch.cuda.memory_allocated()

    first, *_, last = (held_after_a_run() for _ in range(4))
    assert last - first < 2**20


def test_a_run_records_the_kernels_and_a_router_that_waits_for_the_host_still_trains(cli):
    flags = ["--device", "cuda", "--no-mlflow", "--json"]
    execution = json.loads(cli("run", *tiny(), *flags).out)["execution"]
    assert execution["kernels"] == KERNELS and execution["cuda_graph"]
    cli("new-router", "waits")
    source = Path("waits.py").read_text()
    Path("waits.py").write_text(source.replace("self.sharpness * pose", "self.sharpness * pose * pose.max().item()"))
    result = cli("run", *tiny(router="waits.py"), *flags)
    assert "cannot be captured" in result.err and json.loads(result.out)["status"] == "done"


def test_a_graph_outlives_another():
    first, second, alone = (training(device=CUDA, max_steps=30, precision=PRECISION) for _ in range(3))
    with configured(CUDA, deterministic=True):
        for run in (first, second, alone):
            run.step.warm_up()
        while not alone.finished:
            alone.advance()
        del second, run
        gc.collect()
        torch.cuda.empty_cache()
        while not first.finished:
            first.advance()
    assert same_weights(first, alone)
