"""Sums under couplings that a router computes itself, with no vote stored.

Both are derivatives of one form, `T = sum c_bij u_bik W_ikjd q_bjd`. By `c` it gives `V_ij . q_j`, and by `q` it gives
`sum_i c_ij V_ij`. The gradients of either are T's other derivatives, so one kernel serves.
"""

from typing import Any

import torch
from torch import Tensor

from capsbench.kernels import native
from capsbench.kernels.backends import TORCH, is_native, library, note_backend
from capsbench.kernels.tiles import child_tiles


def weighted_sum(u: Tensor, weight: Tensor, c: Tensor) -> Tensor:
    """[B, J, D], for `c` [B, I, J]."""
    return _derivative(u.contiguous(), weight.contiguous(), c.contiguous(), True)


def dot_products(u: Tensor, weight: Tensor, q: Tensor) -> Tensor:
    """[B, I, J], for `q` [B, J, D]."""
    return _derivative(u.contiguous(), weight.contiguous(), q.contiguous(), False)


@torch.library.custom_op("capsbench::given", mutates_args=())
def _derivative(u: Tensor, weight: Tensor, given: Tensor, is_c: bool) -> Tensor:
    other = _like_other(u, weight, given, is_c).zero_()
    c, q = (given, other) if is_c else (other, given)
    return _derivatives(u, weight, c, q, 2)[is_c]


@torch.library.custom_op("capsbench::given_backward", mutates_args=())
def _all_derivatives(u: Tensor, weight: Tensor, c: Tensor, q: Tensor) -> list[Tensor]:
    return _derivatives(u, weight, c, q, 4)


@_derivative.register_fake
def _like_other(u: Tensor, weight: Tensor, given: Tensor, is_c: bool) -> Tensor:
    return u.new_empty(u.shape[0], *(weight.shape[2:] if is_c else weight.shape[::2]))


@_all_derivatives.register_fake
def _like_all(u: Tensor, weight: Tensor, c: Tensor, q: Tensor) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in (c, q, u, weight)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.is_c = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    u, weight, given = ctx.saved_tensors
    c, q = (given, grad.contiguous()) if ctx.is_c else (grad.contiguous(), given)
    # The gradient may itself be differentiated.
    d_c, d_q, d_u, d_weight = (
        _by_tiles(u, weight, c, q, 4) if torch.is_grad_enabled() else _all_derivatives(u, weight, c, q)
    )
    return d_u, d_weight, d_c if ctx.is_c else d_q, None


_derivative.register_autograd(_differentiate, setup_context=_remember)


def _derivatives(u: Tensor, weight: Tensor, c: Tensor, q: Tensor, count: int) -> list[Tensor]:
    """The first two or all four: by `c`, `q`, `u` and `W`."""
    if is_native(u, weight, c, q) and native.suits(u, weight):
        return library().derivatives(u, weight, c, q, count)
    note_backend(TORCH)
    return _by_tiles(u, weight, c, q, count)


def _by_tiles(u: Tensor, weight: Tensor, c: Tensor, q: Tensor, count: int) -> list[Tensor]:
    d_c, d_q, d_u, d_weight = [], torch.zeros_like(q), [], []
    for tile in child_tiles(u, weight):
        w_q, c_u = torch.einsum("ikjd,bjd->bijk", weight[tile], q), c[:, tile, :, None] * u[:, tile, None]
        d_c.append((w_q * u[:, tile, None]).sum(3))
        d_q = d_q + torch.einsum("bijk,ikjd->bjd", c_u, weight[tile])
        if count == 4:
            d_u.append((w_q * c[:, tile, :, None]).sum(2))
            d_weight.append(torch.einsum("bijk,bjd->ikjd", c_u, q))
    found = [torch.cat(d_c, 1), d_q, *([torch.cat(d_u, 1), torch.cat(d_weight)] if count == 4 else [])]
    return [tensor.contiguous() for tensor in found]
