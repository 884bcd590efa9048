"""No Triton kernel is used before it has matched PyTorch, in float64, on the card and at the size in question."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from capsbench.console import say
from capsbench.errors import describe

TOLERANCE = {False: 1e-3, True: 5e-2}  # relative error, without and with bf16

_unbuilt: list[str] = []


def has_bf16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def runs_triton(x: Tensor) -> bool:
    fits = 0 < x.numel() < 2**29  # offsets are 32-bit, and padding adds to them
    return has_bf16(x.device) and x.dtype in (torch.float32, torch.bfloat16) and fits


def proves_right(name: str, errors: Callable[[], list[float]], bf16: bool) -> bool:
    try:
        error = max(errors())
        if error < TOLERANCE[bf16]:
            return True
        say(f"The Triton {name} kernel is not used, and PyTorch takes its place: it is off by {error:.1e}.")
    except Exception as failure:
        _notice_unbuilt(describe(failure))
    return False


def _notice_unbuilt(cause: str) -> None:
    """Once, since what stops one kernel most often stops all, each with a message of its own."""
    if not _unbuilt:
        say(
            f"A Triton kernel cannot be built, and PyTorch takes its place, as for any other that cannot: {cause} "
            "Triton needs a C compiler and Python's headers (Python.h)."
        )
    _unbuilt.append(cause)


def relative_errors(ours: Sequence[Tensor], exact: Sequence[Tensor]) -> list[float]:
    errors = [(x.double() - y).norm() / (y.double().norm() + 1e-2) for x, y in zip(ours, exact, strict=True)]
    return torch.stack(errors).nan_to_num(nan=torch.inf).tolist()
