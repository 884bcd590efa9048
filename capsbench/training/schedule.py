"""How long a run is, and what changes from step to step."""

import math

import torch
from torch import Tensor

from capsbench.settings.definition import DECAY, DECAY_STEPS, LEAST_RATE, WARM_UP


class Schedule:
    def __init__(self, images: int, batch_size: int, epochs: int | None, max_steps: int | None) -> None:
        self.batch = min(batch_size, images)
        self.epoch_steps = math.ceil(images / self.batch)
        self.total_steps = min(length for length in (max_steps, epochs and epochs * self.epoch_steps) if length)

    def progress(self) -> Tensor:
        """The share of training that is done before each step, float64 [steps]."""
        return torch.arange(self.total_steps, dtype=torch.float64) / self.total_steps

    def learning_rates(self, peak: float, shape: str) -> Tensor:
        """float64 [steps]."""
        step = torch.arange(self.total_steps, dtype=torch.float64)
        if shape == "exponential":
            return (peak * DECAY ** (step / DECAY_STEPS)).clamp(min=min(LEAST_RATE, peak))
        warm = math.ceil(WARM_UP * self.total_steps)
        falling = (1 + torch.cos(math.pi * (step - warm) / max(1, self.total_steps - warm))) / 2
        return peak * torch.where(step < warm, (step + 1) / warm, falling)
