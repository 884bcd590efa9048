"""One clear message for a model that does not fit."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from capsbench.console import size
from capsbench.errors import UserError
from capsbench.model.networks import Task, router_shape
from capsbench.settings.schema import Settings
from capsbench.training.device import total_memory


@contextmanager
def explaining_memory(settings: Settings, task: Task, batch: int, device: torch.device) -> Iterator[None]:
    """Refuses at once what cannot fit, since a CPU's system would kill the process without a word."""
    children, parents, in_dim, out_dim, types = router_shape(settings, task)
    votes, weights = (4 * count * children * parents * out_dim for count in (batch, in_dim))
    features = 4 * batch * settings.channels * children // types
    decoder = 4 * 1024 * math.prod(task.image) * settings.has_decoder
    conv = 4 * 81 * settings.channels * types * in_dim
    # Each parameter has a gradient and two Adam moments; each activation has a gradient.
    least = 4 * (weights + decoder + conv) + 8 * features + (2 * votes if settings.path == "plain" else 0)
    message = (
        f"The model does not fit in the memory of {device} ({size(total_memory(device))}). Its votes are "
        f"{batch} images x {children:,} capsules x {parents:,} classes x {out_dim} = {size(votes)}, which only "
        f"--path plain stores, and W is {size(weights)}. Shrink it with --batch-size, --types, --channels, "
        "--image-size or --preset quick."
    )
    if least > total_memory(device):
        raise UserError(message)
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in ("out of memory", "allocate memory")):
            raise UserError(message) from error
        raise
