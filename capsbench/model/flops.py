"""The arithmetic of a training step, as the plain formulas count it."""

import math

import torch
from torch.utils.flop_counter import FlopCounterMode

from capsbench.model.layers import OUT_DIM
from capsbench.model.networks import CapsNet, Task, build_network
from capsbench.settings.schema import Settings


def training_flops(settings: Settings, task: Task) -> int:
    """For one image, forward and backward. The votes count once; routing itself counts for nothing."""
    with torch.device("meta"):
        network = build_network(settings.model_copy(update={"path": "plain"}), task)
        image = torch.zeros(1, *task.image)
        with FlopCounterMode(display=False) as counter:
            (network.encode(image) if isinstance(network, CapsNet) else network(image).presence).sum().backward()
            if network.decoder:
                pose = torch.zeros(1, task.classes, OUT_DIM, requires_grad=True)
                network.decoder(pose, torch.zeros(1, 1, dtype=torch.long)).sum().backward()
    votes = 6 * math.prod(network.router.shape[:4]) if isinstance(network, CapsNet) else 0
    return counter.get_total_flops() + votes
