"""Choosing a device, and setting torch up for it."""

import ctypes
import os
import platform
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from copy import deepcopy
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from capsbench.errors import UserError, describe

# glibc's mallopt. Freed blocks are kept, or each step would map its large tensors afresh.
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
KEEP_FREED, GLIBC_DEFAULTS = {M_TRIM_THRESHOLD: 2**31 - 1, M_MMAP_MAX: 0}, {M_TRIM_THRESHOLD: 2**26, M_MMAP_MAX: 2**16}
WHICH_TORCH = (
    f"install a torch that suits it and its driver, from pytorch.org/get-started. This one is {torch.__version__}. "
    "A build for CUDA 13 needs driver 580 and compute capability 7.5; older cards need one for CUDA 12.6, and on "
    "Windows PyPI's has no CUDA. Or use --device cpu."
)

one_at_a_time = threading.RLock()  # all threads share torch's random streams and switches


def available_devices() -> list[str]:
    """The kinds that are here, fastest first."""
    return [kind for kind in ("cuda", "mps", "cpu") if torch.get_device_module(kind).is_available()]


def find_device(given: object) -> torch.device:
    name = available_devices()[0] if given in (None, "auto") else str(given)
    match = re.fullmatch(r"cpu|mps|cuda(?::(\d{1,3}))?", name.strip().lower())
    if not match:
        raise UserError(f"Unknown device {name!r}. Choose cpu, mps, cuda or cuda:N.")
    device = torch.device("cuda", int(match[1] or 0)) if match[0].startswith("cuda") else torch.device(match[0])
    count = torch.get_device_module(device).device_count()
    if (device.index or 0) >= count:
        advice = f"If there is a card: {WHICH_TORCH}" if device.type == "cuda" and not count else "Try --device cpu."
        raise UserError(f"The device {name} is absent: PyTorch sees {count} of its kind here. {advice}")
    if device.type == "cuda":
        _require_working(device)
    return device


@cache
def _require_working(device: torch.device) -> None:
    """PyTorch counts a card even if it was built without code for it."""
    try:
        torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"PyTorch cannot drive {device} ({describe(error)}). To use the card, {WHICH_TORCH}") from error


@contextmanager
def configured(device: torch.device, deterministic: bool = False, threads: int | None = None) -> Iterator[None]:
    """torch's global state as every run needs it, whatever the caller had. It is all put back afterwards."""
    with one_at_a_time, ExitStack() as stack:

        def change(read: Callable[[], Any], write: Callable[[Any], object], value: Any) -> None:
            if (before := read()) != value:
                stack.callback(write, before)
                write(value)

        indices = [] if device.type == "cpu" else [device.index or 0]
        stack.enter_context(torch.random.fork_rng(indices, device_type=device.type if indices else "cuda"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        change(torch.get_default_dtype, torch.set_default_dtype, torch.float32)
        change(torch.get_num_threads, torch.set_num_threads, threads or torch.get_num_threads())
        # PyTorch's older switch cannot be read while the newer ones disagree with it, and writing it sets them.
        mkldnn: Any = torch.backends.mkldnn
        for switches in (torch.backends.cuda.matmul, mkldnn.matmul, mkldnn.conv):
            stack.callback(setattr, switches, "fp32_precision", switches.fp32_precision)
            switches.fp32_precision = "ieee"
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high" if device.type == "cuda" else "highest")
        compiler = torch.compiler.config  # each kind of run in this process is one recompilation
        change(lambda: compiler.recompile_limit, partial(setattr, compiler, "recompile_limit"), 256)
        if platform.libc_ver()[0] == "glibc":
            change(lambda: GLIBC_DEFAULTS, _set_malloc, KEEP_FREED)
        if device.type == "cuda":
            if deterministic:
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(warnings.catch_warnings())
            for expected in ("This instance was constructed with capturable=True", "Synchronization debug mode"):
                warnings.filterwarnings("ignore", expected)  # both come from rehearsing a step before its capture
            cudnn = torch.backends.cudnn
            change(lambda: cudnn.benchmark, partial(setattr, cudnn, "benchmark"), not deterministic)
        if device.type != "cpu":
            change(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, deterministic)
        yield


def require_gradients_of_cpu(network: nn.Module, images: Tensor) -> None:
    """For a device whose kernels have been wrong in silence. `network` is on it, and is left as it was."""

    def gradients(own: nn.Module) -> list[Tensor]:
        parameters = list(own.eval().parameters())
        pose, presence = own(images.to(parameters[0].device))
        found = torch.autograd.grad(pose.sin().sum() + presence.square().sum(), parameters, materialize_grads=True)
        return [gradient.cpu() for gradient in found]

    with torch.random.fork_rng(devices=[]):
        ours, expected = gradients(deepcopy(network)), gradients(deepcopy(network).cpu())
    floor = 1e-4 * max(gradient.norm().item() for gradient in expected)
    for (name, _), found, right in zip(network.named_parameters(), ours, expected, strict=True):
        if not (found - right).norm() <= 0.05 * right.norm() + floor:
            raise UserError(f"This device's gradient for {name} is not the CPU's. Use --device cpu.")


def seed_device(device: torch.device, seed: int) -> None:
    """The CPU's stream and this device's. `torch.manual_seed` would seed every card."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    if precision == "float32":
        return nullcontext()
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)  # a cache breaks CUDA graphs


def _set_malloc(options: dict[int, int]) -> None:
    libc = ctypes.CDLL(None)
    for option, value in options.items():
        libc.mallopt(option, value)
