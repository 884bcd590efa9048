"""How long a run is, and what changes from step to step."""

import math

import torch
from torch import Tensor

from capsbench.settings.schema import Settings


class Schedule:
    def __init__(self, settings: Settings, images: int) -> None:
        self.settings = settings
        self.batch = min(settings.batch_size, images)
        self.epoch_steps = math.ceil(images / self.batch)
        lengths = [settings.max_steps, settings.epochs and settings.epochs * self.epoch_steps]
        self.total_steps = min(length for length in lengths if length)

    def rates(self) -> Tensor:
        """The learning rate and the spread loss's margin at each step, [steps, 2]."""
        step = torch.arange(self.total_steps, dtype=torch.float64)
        if self.settings.schedule == "exponential":
            lr = (self.settings.lr * 0.96 ** (step / 2000)).clamp(min=min(1e-6, self.settings.lr))
        else:
            warm = math.ceil(0.05 * self.total_steps)
            falling = (1 + torch.cos(math.pi * (step - warm) / max(1, self.total_steps - warm))) / 2
            lr = self.settings.lr * torch.where(step < warm, (step + 1) / warm, falling)
        margin = 0.2 + 0.7 * (2 * step / self.total_steps).clamp(max=1)
        return torch.stack([lr, margin], dim=1).float()
