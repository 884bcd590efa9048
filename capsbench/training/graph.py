"""Capturing a step in a CUDA graph."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from weakref import WeakValueDictionary

import torch
from torch import Tensor

REHEARSALS = 3
LOSS_TOLERANCE = 0.02
CHANGE_TOLERANCE = 0.3  # Adam's first steps follow each gradient's sign, which rounding can flip
STREAMS = 32  # in PyTorch's pool, which then gives the same ones again

_graphs = WeakValueDictionary[torch.cuda.Stream, torch.cuda.CUDAGraph]()


def capture(
    step: Callable[[], object], rewind: Callable[[], None], loss: Tensor, weights: Sequence[Tensor] = ()
) -> Callable[[], None]:
    """A replay of `step`, which writes `loss` and changes `weights`. RuntimeError if it is not faithful."""

    def step_without_host() -> None:
        # A step that waits for the host fails here, cleanly; within a capture it would spoil the stream.
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def rehearse(run: Callable[[], object]) -> tuple[float, Tensor]:
        """The last loss, and the change in the weights."""
        rewind()
        before = _flat(weights)
        for _ in range(REHEARSALS):
            loss.fill_(torch.nan)
            run()
        return loss.item(), _flat(weights) - before

    # Destroying a graph frees its stream's cuBLAS workspace, so no two that are alive may share a stream.
    side = next((stream for stream in _streams(loss.device) if stream not in _graphs), None)
    if side is None:
        raise RuntimeError(f"{STREAMS} other graphs are in use")
    torch.cuda.synchronize()
    graph = _graphs[side] = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.stream(side):
            expected, expected_change = rehearse(step_without_host)
            with torch.cuda.graph(graph, stream=side):
                step()
    finally:
        torch.cuda.synchronize()
    replayed, change = rehearse(graph.replay)
    if not math.isclose(replayed, expected, rel_tol=LOSS_TOLERANCE):
        raise RuntimeError(f"its replay reaches a loss of {replayed:.4g}, and the step itself {expected:.4g}")
    if not (change - expected_change).norm() <= CHANGE_TOLERANCE * expected_change.norm():
        raise RuntimeError("its replay does not change the weights as the step itself does")
    return graph.replay


@cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    """They are used again, since cuBLAS may keep a workspace for each stream that it has seen."""
    return [torch.cuda.Stream(device) for _ in range(STREAMS)]


def _flat(weights: Sequence[Tensor]) -> Tensor:
    return torch.cat([weight.detach().flatten() for weight in weights]) if weights else torch.zeros(0)
