"""The back end that serves on a CPU: a native build, or PyTorch. They round differently, so a run keeps to one."""

import multiprocessing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from capsbench.console import say
from capsbench.kernels.native import Library, libraries

TORCH = "torch"
FASTEST = next(iter(libraries()), TORCH)


class Backend(NamedTuple):
    name: str  # the one that serves
    used: set[str]  # those that have run meanwhile, on any device


_chosen = [Backend(FASTEST, set())]  # a stack, and no context variable, since autograd has threads of its own


@contextmanager
def cpu_backend(earlier: Sequence[str] | None = None) -> Iterator[Backend]:
    """The fastest back end; or, given a record's `execution.kernels`, the nearest to the one that it ran on."""
    native = [FASTEST] if earlier is None else [name for name in earlier if name.startswith("native")]
    _chosen.append(Backend(TORCH if not native else native[0] if native[0] in libraries() else FASTEST, set()))
    try:
        yield _chosen[-1]
    finally:
        _chosen.pop()


def note_backend(name: str) -> None:
    for backend in _chosen:
        backend.used.add(name)


def is_native(*tensors: Tensor) -> bool:
    """Whether a native kernel should take these."""
    if _chosen[-1].name == TORCH or not all(x.is_cpu and x.dtype == torch.float32 and x.numel() for x in tensors):
        return False
    return not (torch.is_autocast_enabled("cpu") or needs_plain_operators())


def needs_plain_operators() -> bool:
    """`torch.func`, forward-mode gradients and exported models know only PyTorch's own operators."""
    is_transformed = torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    return is_transformed or torch.jit.is_tracing() or torch.compiler.is_exporting()


def native_backend() -> str:
    name = _chosen[-1].name
    return FASTEST if name == TORCH else name  # a backward pass may outlive its `cpu_backend`


def library() -> Library:
    note_backend(native_backend())
    return libraries()[native_backend()]


@cache
def notice_if_not_built() -> None:
    """Once, and not again in each worker."""
    if FASTEST == TORCH and not multiprocessing.parent_process():
        say(
            "The native CPU kernels are not built, so PyTorch takes their place, at under half the speed. "
            "Install a wheel, or install again with GCC or Clang present."
        )
