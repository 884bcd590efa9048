"""Scoring a network on fixed scenes."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from capsbench.data.dataset import Split
from capsbench.data.scenes import overlay, to_pixels
from capsbench.model.networks import Network
from capsbench.training.device import autocast
from capsbench.training.measuring import seconds_for

BATCHES_A_COPY = 64  # to the device
TIMING_SECONDS = 0.5


def predicted(presence: Tensor, objects: int) -> Tensor:
    """The most present classes, [B, objects]."""
    return presence.argmax(1, keepdim=True) if objects == 1 else presence.topk(objects).indices


def is_right(presence: Tensor, labels: Tensor) -> Tensor:
    """For each image, whether all its classes are among the predicted ones."""
    return (predicted(presence, labels.shape[1])[:, None] == labels[..., None]).any(2).all(1)


class Scores(NamedTuple):
    presence: Tensor  # [N, J]
    labels: Tensor  # [N, objects]
    reconstruction_mse: float | None = None

    @property
    def right(self) -> Tensor:
        return is_right(self.presence, self.labels)

    @property
    def guesses(self) -> Tensor:
        return predicted(self.presence, self.labels.shape[1])

    @property
    def counts(self) -> Tensor:
        """Of each class."""
        return self.labels.flatten().bincount(minlength=self.presence.shape[1])

    @property
    def accuracy(self) -> float:
        return int(self.right.sum()) / len(self.labels)

    @property
    def balanced_accuracy(self) -> float:
        found = self.labels[self.right].flatten().bincount(minlength=self.presence.shape[1])
        return (found.double() / self.counts).nanmean().item()

    @property
    def commonest_prediction(self) -> float:
        return int(self.guesses[:, 0].bincount().max()) / len(self.labels)


@dataclass
class Evaluator:
    network: Network
    device: torch.device
    precision: str = "float32"
    batch: int = 128
    between_batches: Callable[[], None] = lambda: None  # may raise, to stop a long evaluation

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Leaves no trace on training: not in the network's mode, nor in the random streams."""
        was_training = self.network.training
        devices = [self.device] if self.device.type == "cuda" else []
        try:
            self.network.eval()
            with torch.no_grad(), torch.random.fork_rng(devices), autocast(self.device, self.precision):
                yield
        finally:
            self.network.train(was_training)

    def batches(self, scenes: Split) -> Iterator[Tensor]:
        """Layers [B, objects, C, H, W], on the device."""
        for part in scenes.images.split(BATCHES_A_COPY * self.batch):
            for batch in part.to(self.device).split(self.batch):
                self.between_batches()
                yield to_pixels(batch)

    def score(self, scenes: Split, reconstruct: bool = False) -> Scores:
        decoder = self.network.decoder if reconstruct else None
        presences, errors = [], []
        with self.evaluating():
            for layers in self.batches(scenes):
                pose, presence = self.network(overlay(layers))
                presences.append(presence)
                if decoder:  # it sees predicted classes only, so overlapping digits may come in either order
                    drawn = decoder(pose, predicted(presence, layers.shape[1]))
                    orders = (drawn, drawn.flip(1))[: layers.shape[1]]
                    errors.append(torch.stack([(x - layers).square().flatten(1).mean(1) for x in orders]).amin(0))
        mse = torch.cat(errors).mean().item() if errors else None
        return Scores(torch.cat(presences).float().cpu(), scenes.labels, mse)

    def reconstruct(self, scenes: Split) -> tuple[Tensor, Tensor | None]:
        """The inputs [N, C, H, W] of a few scenes, and what the decoder draws, [N, objects, C, H, W]."""
        images, decoder = overlay(to_pixels(scenes.images)), self.network.decoder
        if decoder is None:
            return images, None
        with self.evaluating():
            pose, presence = self.network(images.to(self.device))
            return images, decoder(pose, predicted(presence, scenes.labels.shape[1])).cpu()

    def images_per_second(self, scenes: Split) -> float:
        """Of classification alone, after a warm-up."""
        images = overlay(next(self.batches(scenes)))
        classify = partial(self.network, images)
        with self.evaluating():
            once = min(seconds_for(classify, self.device) for _ in range(2))
            return len(images) / seconds_for(classify, self.device, math.ceil(TIMING_SECONDS / once))
