"""The training step of someone else's CapsNet, to time beside ours."""

import runpy
from pathlib import Path

import torch

from capsbench.bench.timing import Work
from capsbench.bench.workload import random_dataset
from capsbench.data.scenes import to_pixels
from capsbench.errors import UserError, describe
from capsbench.records.bench import Size


def peer_step(file: Path, size: Size, device: torch.device) -> Work:
    """The file's `build(image, classes)` gives a module that turns images and labels into a loss."""
    images, labels = random_dataset(size).train.take(slice(size.batch)).to(device)
    images = to_pixels(images).clone(memory_format=torch.contiguous_format)  # as a DataLoader gives them

    def step() -> None:
        network(images, labels).backward()
        optimiser.step()
        optimiser.zero_grad()

    try:
        network = runpy.run_path(str(file))["build"](tuple(images.shape[1:]), size.classes).to(device)
        optimiser = torch.optim.Adam(network.parameters(), fused=True)  # as in our own step
        step()
    except Exception as error:
        raise UserError(
            f"The peer {file} fails: {describe(error)} It must define build(image, classes), which gives a module "
            "that turns images and labels into a loss."
        ) from error
    return step
