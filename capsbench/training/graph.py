"""Capturing a step in a CUDA graph."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

REHEARSALS = 3


def capture(step: Callable[[], object], rewind: Callable[[], None], loss: Tensor) -> Callable[[], None]:
    """A replay of `step`, which writes `loss`. Raises RuntimeError if it cannot be captured faithfully."""

    def loss_after_rehearsals(run: Callable[[], object]) -> float:
        rewind()
        for _ in range(REHEARSALS):
            run()
        return loss.item()

    def step_without_host() -> None:
        # A step that waits for the host fails here, cleanly; within a capture it would spoil the stream.
        torch.cuda.set_sync_debug_mode("error")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    side = torch.cuda.Stream()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.stream(side):
            expected = loss_after_rehearsals(step_without_host)
            with torch.cuda.graph(graph, stream=side):
                step()
    finally:
        torch.cuda.synchronize()
    replayed = loss_after_rehearsals(graph.replay)
    if not math.isclose(replayed, expected, rel_tol=0.02):
        raise RuntimeError(f"its replay reaches a loss of {replayed:.4g}, and the step itself {expected:.4g}")
    return graph.replay
