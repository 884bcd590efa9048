"""Starting weights for a stack of routed layers, by one rule for every router.

Squash shortens short vectors quadratically and flattens long ones, so under a fixed scale a stack's capsules
vanish or saturate, at a depth that depends on the router.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from capsbench.routing.couplings import router_inputs
from capsbench.routing.router import Router, routers_in, squash, votes_of

HIDDEN_LENGTH, LAST_LENGTH = 0.5, 0.2
REACH = 2.0**16  # of the scales that are searched, either way
HALVINGS = 14


@torch.no_grad()
def calibrate(network: nn.Module, *inputs: Tensor) -> None:
    """From the first routed layer up, scales W until the poses' mean length on `inputs` is 0.5; in the last, 0.2.

    A router that normalises its poses has no such scale, and gets the one that unrouted, squashed votes need.
    """
    routers = routers_in(network)
    buffers = {name: x.clone() for name, x in network.named_buffers()}
    with torch.random.fork_rng(devices=[]):
        for router in routers:
            torch.default_generator.manual_seed(0)
            length = LAST_LENGTH if router is routers[-1] else HIDDEN_LENGTH
            _calibrate(router, router_inputs(network, router, *inputs), length)
    for name, buffer in network.named_buffers():  # batch norm has seen nothing yet
        buffer.copy_(buffers[name])


def _calibrate(router: Router, children: tuple[Tensor, ...], length: float) -> None:
    start = router.weight.clone()

    def length_at(pose: Callable[[], Tensor]) -> Callable[[float], float]:
        def mean_length(scale: float) -> float:
            router.weight.copy_(scale * start)
            return pose().norm(dim=-1).mean().item()

        return mean_length

    unrouted = length_at(lambda: squash(votes_of(router, router.votes_type, *children).uniform()))
    routed = length_at(lambda: router(*children).pose)
    scale = _bisect(unrouted, length, 1, REACH)
    if routed(scale / 16) < length < routed(scale * 16):
        scale = _bisect(routed, length, scale, 16)
    router.weight.copy_(scale * start)


def _bisect(function: Callable[[float], float], target: float, middle: float, reach: float) -> float:
    """A fixed number of halvings, so that a machine's rounding seldom changes the result."""
    for _ in range(HALVINGS):
        reach = math.sqrt(reach)
        middle = middle * reach if function(middle) < target else middle / reach
    return middle
