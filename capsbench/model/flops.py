"""A network's arithmetic for one image: two operations for each multiplication in a convolution or a matrix product."""

import math
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from capsbench.model.layers import OUT_DIM
from capsbench.model.networks import RoutedNetwork, Task, build_network
from capsbench.routing.router import Capsules, routers_in
from capsbench.routing.votes import Votes
from capsbench.settings.definition import Settings


class Flops(NamedTuple):
    """The votes count once. Routing itself counts for nothing, so every router has the same floor."""

    step: int
    inference: int
    router: int  # the last layer's, forward and backward
    convolutions: int  # of the step


def count_flops(settings: Settings, task: Task) -> Flops:
    def unrouted(votes: Votes) -> Capsules:
        return Capsules.from_pose(votes.total())

    with torch.device("meta"), torch.enable_grad():
        network = build_network(settings.model_copy(update={"path": "plain"}), task).eval()
        for router in routers_in(network):
            vars(router)["route"] = unrouted
        with FlopCounterMode(display=False) as counter:
            presence = network(torch.zeros(1, *task.image)).presence
            forward = counter.get_total_flops()
            presence.sum().backward()
            if network.decoder:
                pose = torch.zeros(1, task.classes, OUT_DIM, requires_grad=True)
                network.decoder(pose, torch.zeros(1, 1, dtype=torch.long)).sum().backward()
    votes = 2 * math.prod(network.router.shape[:4]) if isinstance(network, RoutedNetwork) else 0
    convolutions = sum(
        count for name, count in counter.get_flop_counts()["Global"].items() if "convolution" in str(name)
    )
    return Flops(counter.get_total_flops(), forward, 3 * votes, convolutions)


@torch.no_grad()
def measure_flops(settings: Settings, task: Task) -> int:
    """To classify one image on the plain path, with the sums of every routing pass."""
    network = build_network(settings.model_copy(update={"path": "plain"}), task).eval().requires_grad_(False)
    with torch.random.fork_rng(devices=[]), FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, *task.image))
    return counter.get_total_flops()
