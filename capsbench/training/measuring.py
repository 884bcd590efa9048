"""Time and memory on a device."""

import gc
import os
import time
from collections.abc import Callable
from itertools import accumulate

import torch

from capsbench.kernels.guard import has_bf16

MATMUL_SIDES = (1536, 8192)  # on a CPU, and elsewhere


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize()


def seconds_for(work: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """The mean time of `calls` calls in a row."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def matmul_rate(device: torch.device) -> float:
    """FLOP a second, in the fastest precision that the tuned path uses there."""
    side = MATMUL_SIDES[0 if device.type == "cpu" else 1]
    dtype = torch.bfloat16 if has_bf16(device) else torch.float32
    matrix = torch.randn(side, side, dtype=dtype, device=device)
    return 2 * side**3 / min(seconds_for(lambda: matrix @ matrix, device) for _ in range(6))


def peak_bytes(work: Callable[[], object], device: torch.device) -> int | None:
    """The most tensor memory that `work` holds at once, beyond what was held before; if that can be measured."""
    gc.collect()  # an earlier run's tensors must not be freed in the middle of the measurement
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu" or torch.autograd._profiler_enabled():  # a second profiler would end the user's own
        work()
        return None
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports its own start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))
