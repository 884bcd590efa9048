"""The guard on a CUDA graph, with stand-ins for graphs that are right and wrong."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from capsbench.training import graph

from helpers import training


@pytest.fixture
def stand_in(monkeypatch):
    """Its `streams` are those that were captured on."""

    class Graph:
        streams = []

        def replay(self):
            Graph.work()

    stand_ins = {
        "Stream": lambda device: object(),
        "CUDAGraph": Graph,
        "graph": lambda _, stream: nullcontext(Graph.streams.append(stream)),
        **dict.fromkeys(("stream", "synchronize", "set_sync_debug_mode"), lambda *_: nullcontext()),
    }
    for name, own in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, own)
    yield Graph
    graph._streams.cache_clear()


def without_update(step):
    step.scores[0] = step.objective()[0].detach()


@pytest.mark.parametrize(
    ("replay", "complaint"),
    [(lambda step: step.run_eagerly(), ""), (lambda step: None, "loss of nan"), (without_update, "change the weights")],
)
def test_only_a_graph_that_does_what_the_step_does_is_used(replay, complaint, stand_in, capsys):
    step = training(read_out="fixed").step  # whose first steps hardly move the loss
    start, stand_in.work = {name: tensor.clone() for name, tensor in step.state().items()}, lambda: replay(step)
    step._capture(lambda: step.restore(start))
    assert step.graphed == (not complaint) and complaint in capsys.readouterr().err


def test_graphs_that_are_alive_share_no_stream_and_a_dead_one_leaves_its_own(stand_in):
    loss = torch.zeros(())
    stand_in.work = loss.zero_
    alive = [graph.capture(loss.zero_, lambda: None, loss) for _ in range(graph.STREAMS)]
    assert len(set(stand_in.streams)) == len(alive)
    with pytest.raises(RuntimeError, match="other graphs are in use"):
        graph.capture(loss.zero_, lambda: None, loss)
    del alive[3]
    graph.capture(loss.zero_, lambda: None, loss)
    assert stand_in.streams[-1] is stand_in.streams[3]


@pytest.mark.parametrize("compile", [False, True])
def test_a_finished_run_frees_its_step_and_graph_without_the_collector(compile, stand_in, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    run = training()
    run.step.warm_up(compile)
    step, start = weakref.ref(run.step), {name: tensor.clone() for name, tensor in run.step.state().items()}
    stand_in.work = lambda: step().run_eagerly()
    gc.disable()
    try:
        run.step._capture(lambda: step().restore(start))
        run.advance()
        assert (run.step.compiled, run.step.graphed) == (compile, True) and stand_in.streams[0] in graph._graphs
        del run
        assert step() is None and stand_in.streams[0] not in graph._graphs
    finally:
        gc.enable()


def test_a_gpu_is_never_given_more_than_about_a_second_of_steps_ahead(monkeypatch):
    run = training(max_steps=60)
    run.device, run.step.run = torch.device("cuda"), lambda: None  # queued at once, and done later
    monkeypatch.setattr("capsbench.training.loop.synchronize", lambda device: None)
    run.advance()
    assert run.progress.step == 1
    run.progress.train_seconds = 0.1
    run.advance()
    assert run.progress.step == 12
