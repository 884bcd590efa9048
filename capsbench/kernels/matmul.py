"""Matrix products. MKL leaves an AMD processor's AVX-512 unused, and there the native kernel is twice as fast."""

from typing import Any

import torch
from torch import Tensor

from capsbench.kernels.backends import FASTEST, is_native, library

LEAST_DEPTH, LEAST_PRODUCTS = 16, 2**22  # for which packing and calling pay
PANEL = 64  # columns
BLAS_IS_SLOW = FASTEST == "native-avx512" and "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))


def gains(a: Tensor, b: Tensor) -> bool:
    return BLAS_IS_SLOW and is_native(a, b)


def bmm(a: Tensor, b: Tensor) -> Tensor:
    if not gains(a, b) or a.shape[2] < LEAST_DEPTH or a.numel() * b.shape[2] < LEAST_PRODUCTS:
        return torch.bmm(a, b)
    return native_bmm(a, b) if b.shape[0] * b.shape[2] > PANEL else torch.bmm(a, b)  # threads share out the panels


def rows_times(a: Tensor, b: Tensor) -> Tensor:
    """[..., K] times [K, N], natively."""
    return native_bmm(a.reshape(1, -1, len(b)), b[None]).view(*a.shape[:-1], b.shape[1])


@torch.library.custom_op("capsbench::bmm", mutates_args=())
def native_bmm(a: Tensor, b: Tensor) -> Tensor:
    return library().bmm(a, b)


@native_bmm.register_fake
def _shape(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(*a.shape[:2], b.shape[2])


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    (a, b), (wants_a, wants_b) = ctx.saved_tensors, ctx.needs_input_grad
    d_a = native_bmm(grad, b.mT) if wants_a else None
    if not wants_b:
        return d_a, None
    return d_a, native_bmm(grad.mT, a).mT if b.stride(1) == 1 else native_bmm(a.mT, grad)  # laid out as b is


native_bmm.register_autograd(_differentiate, setup_context=_remember)
