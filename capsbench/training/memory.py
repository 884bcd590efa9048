"""One clear message for a model that does not fit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from capsbench.console import size
from capsbench.errors import UserError
from capsbench.limits import Memory, host_memory
from capsbench.model.networks import Task, network_class
from capsbench.settings.definition import Settings
from capsbench.settings.wording import flags_for

HEADROOM = 2


@contextmanager
def explaining_memory(settings: Settings, task: Task, batch: int, device: torch.device) -> Iterator[None]:
    """Refuses at once what cannot fit, since a CPU's system would kill the process without a word."""
    footprint = network_class(settings).footprint(settings, task, batch)
    memory = free_memory(device)
    try:
        if footprint.bytes <= memory.free:
            yield
            return
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, MemoryError) or re.search("out of memory|allocate memory|bad_alloc", str(error))):
            raise
    needs = f"It needs at least {size(footprint.bytes)}, and there" if footprint.bytes > memory.free else "There"
    advice = _what_fits(settings, task, batch, memory.free) if footprint.bytes > memory.free else ""
    raise UserError(
        f"The model does not fit. {needs} is {memory}. {footprint.cause} {advice}"
        "It shrinks with --batch-size, --types, --channels, --image-size or --preset quick."
    )


def free_memory(device: torch.device) -> Memory:
    if device.type != "cuda":
        return host_memory()
    free, total = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return Memory(free + cached, total, f"the memory of {device}")


def _what_fits(settings: Settings, task: Task, batch: int, free: int) -> str:
    """Each setting that would do alone, at a value that leaves room for what the footprint omits."""
    network, flags = network_class(settings), []
    for name in ("batch_size", "capsule_layers", "types", "hidden_types", "channels"):
        value = batch if name == "batch_size" else getattr(settings, name) or 0
        while (value := value - 1 if name == "capsule_layers" else value // 2) >= (4 if name == "channels" else 1):
            smaller = settings.model_copy(update={name: value})
            if HEADROOM * network.footprint(smaller, task, min(batch, smaller.batch_size)).bytes <= free:
                flags.append(" ".join(flags_for({name: value})))
                break
    return f"It would fit with {' or '.join(flags)}. " if flags else ""
