"""Sums under couplings that a router computes itself, with no vote stored.

Both are derivatives of one form, `T = sum c_ijb u_bik W_ikjd q_bjd`. By `c` it gives `V_ij . q_j`, and by `q` it gives
`sum_i c_ij V_ij`. The gradients of either are T's other derivatives, so one kernel serves.

Couplings are laid out [I, J, B], as the kernels hold them. PyTorch's sums over the parents then vectorise too.
"""

from functools import cache
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from capsbench.kernels import native
from capsbench.kernels.backends import TORCH, is_native, library, note_backend
from capsbench.kernels.guard import proves_right, relative_errors
from capsbench.kernels.passes import example_inputs, suits_triton, widened
from capsbench.kernels.tiles import child_tiles


def weighted_sum(u: Tensor, weight: Tensor, c: Tensor, bf16: bool) -> Tensor:
    """[B, J, D], for `c` [B, I, J]."""
    return _derivative(*widened(u, weight), c.permute(1, 2, 0).contiguous(), False, bf16)[..., : weight.shape[3]]


def dot_products(u: Tensor, weight: Tensor, q: Tensor, bf16: bool) -> Tensor:
    """[B, I, J], for `q` [B, J, D]."""
    u, wide = widened(u, weight)
    return _derivative(u, wide, F.pad(q, (0, wide.shape[3] - q.shape[2])).contiguous(), True, bf16).permute(2, 0, 1)


@torch.library.custom_op("capsbench::given", mutates_args=())
def _derivative(u: Tensor, weight: Tensor, given: Tensor, by_c: bool, bf16: bool) -> Tensor:
    return _derivatives(u, weight, None if by_c else given, given if by_c else None, by_c, bf16)[0]


@torch.library.custom_op("capsbench::given_backward", mutates_args=())
def _all_derivatives(u: Tensor, weight: Tensor, c: Tensor, q: Tensor, by_c: bool, bf16: bool) -> list[Tensor]:
    return _derivatives(u, weight, c, q, by_c, bf16)


@_derivative.register_fake
def _like_one(u: Tensor, weight: Tensor, given: Tensor, by_c: bool, bf16: bool) -> Tensor:
    return u.new_empty((*weight.shape[::2], u.shape[0]) if by_c else (u.shape[0], *weight.shape[2:]))


@_all_derivatives.register_fake
def _like_all(u: Tensor, weight: Tensor, c: Tensor, q: Tensor, by_c: bool, bf16: bool) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in (c if by_c else q, u, weight)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.by_c, ctx.bf16 = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    u, weight, given = ctx.saved_tensors
    c, q = (grad.contiguous(), given) if ctx.by_c else (given, grad.contiguous())
    backward = by_tiles if torch.is_grad_enabled() else _all_derivatives  # the gradient may itself be differentiated
    d_given, d_u, d_weight = backward(u, weight, c, q, not ctx.by_c, ctx.bf16)
    return d_u, d_weight, d_given, None, None


_derivative.register_autograd(_differentiate, setup_context=_remember)


def _derivatives(u: Tensor, weight: Tensor, c: Tensor | None, q: Tensor | None, by_c: bool, bf16: bool) -> list[Tensor]:
    """That by `c`, or else by `q`. If both are given, also those by `u` and `W`."""
    if suits_triton(u, weight) and triton_is_right((len(u), *weight.shape), u.device, bf16):
        note_backend("triton")
        return _in_triton(u, weight, c, q, by_c, bf16)
    if is_native(u, weight) and native.suits(u, weight):
        return library().derivatives(u, weight, c, q, by_c)
    note_backend(TORCH)
    return by_tiles(u, weight, c, q, by_c, bf16)


def by_tiles(u: Tensor, weight: Tensor, c: Any, q: Any, by_c: bool, bf16: bool) -> list[Tensor]:
    d_c, d_q, d_u, d_weight = [], [], [], []
    for tile in child_tiles(u, weight):
        children = u[:, tile].permute(1, 2, 0)[:, None]  # [i, 1, K, B]
        w_q: Any = None if q is None else torch.einsum("ikjd,bjd->ijkb", weight[tile], q)
        c_u = None if c is None else c[tile, :, None] * children
        if by_c:
            d_c.append((w_q * children).sum(2))
        else:
            d_q.append(torch.einsum("ijkb,ikjd->bjd", c_u, weight[tile]))
        if c is not None and q is not None:
            d_u.append((w_q * c[tile, :, None]).sum(1).permute(2, 0, 1))
            d_weight.append(torch.einsum("ijkb,bjd->ikjd", c_u, q))
    first = torch.cat(d_c) if by_c else sum(d_q[1:], d_q[0])
    return [tensor.contiguous() for tensor in (first, *([torch.cat(d_u, 1), torch.cat(d_weight)] if d_u else []))]


@cache
def triton_is_right(sizes: tuple[int, ...], device: torch.device, bf16: bool) -> bool:
    def errors() -> list[float]:
        u, weight, q = example_inputs("agree", sizes, device)
        c = by_tiles(u, weight, None, q, True, False)[0]
        ours = [x for by_c in (False, True) for x in _in_triton(u, weight, c, q, by_c, bf16)]
        u, weight, c, q = (x.double() for x in (u, weight, c, q))
        exact = [x for by_c in (False, True) for x in by_tiles(u, weight, c, q, by_c, False)]
        return relative_errors(ours, exact)

    return proves_right("given", errors, bf16)


def _in_triton(*arguments: Any) -> list[Tensor]:
    return import_module("capsbench.kernels.given_triton").derivatives(*arguments)
