"""The `dynamic` layer alone, over a grid of shapes: by default, and as five lines of `einsum` would have it."""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from capsbench.bench.timing import time_in_turn
from capsbench.model.layers import OUT_DIM
from capsbench.records.bench import LayerMeasurement
from capsbench.routing.registry import make_router
from capsbench.routing.router import squash
from capsbench.routing.tuned import ways
from capsbench.training.measuring import peak_bytes

BATCH, PASSES = 32, 3
CHILDREN, IN_DIMS, PARENTS = (16, 196, 4096), (4, 16, 64, 384, 768), (2, 10, 100, 1000)
MOST_NUMBERS = 2**25  # in the children, in W or in the votes, so that `einsum` fits in a few GB
Layer = tuple[bool, int, int, int]  # whether W is shared, and I, K and J


def layer_grid() -> list[Layer]:
    return [
        (is_shared, i, k, j)
        for is_shared, i, k, j in product((True, False), CHILDREN, IN_DIMS, PARENTS)
        if max(BATCH * i * k, (1 if is_shared else i) * k * j * OUT_DIM, BATCH * i * j * OUT_DIM) <= MOST_NUMBERS
    ]


def time_layer(layer: Layer, rounds: int, device: torch.device) -> LayerMeasurement:
    """Forward and backward."""
    is_shared, children, in_dim, parents = layer
    router = make_router("dynamic", children, parents, in_dim, OUT_DIM, shared_weights=is_shared).to(device)
    u = squash(torch.randn(BATCH, children, in_dim, device=device)).requires_grad_()

    def both_ways(pose: Callable[[], Tensor]) -> Callable[[], object]:
        return lambda: torch.autograd.grad(pose().square().sum(), [u, router.weight])

    works = both_ways(lambda: router(u).pose), both_ways(lambda: by_einsum(u, router.weight))
    ours, theirs = time_in_turn([(work, None) for work in works], rounds, device)
    return LayerMeasurement(
        sizes=(BATCH, children, in_dim, parents, OUT_DIM),
        is_shared=is_shared,
        way=ways(u, router.weight)[0],
        timings=(ours, theirs),
        memory_bytes=(peak_bytes(works[0], device), peak_bytes(works[1], device)),
    )


def by_einsum(u: Tensor, weight: Tensor) -> Tensor:
    votes = (
        torch.einsum("bik,kjd->bijd", u, weight[0]) if len(weight) == 1 else torch.einsum("bik,ikjd->bijd", u, weight)
    )
    logits = votes.new_zeros(votes.shape[:3])
    for _ in range(PASSES - 1):
        pose = squash(torch.einsum("bij,bijd->bjd", logits.softmax(2), votes))
        logits = logits + torch.einsum("bijd,bjd->bij", votes, pose)
    return squash(torch.einsum("bij,bijd->bjd", logits.softmax(2), votes))
