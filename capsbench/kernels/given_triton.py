"""The sums under given couplings, in Triton. given.py has the algebra, and triton_common.py the plan."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from capsbench.kernels.agree_triton import COLUMNS, IMAGES, weight_tile
from capsbench.kernels.triton_common import (
    Launcher,
    any_batch,
    child_program,
    dot,
    load_tile,
    per_child,
    spread,
    store_tile,
)


def derivatives(u: Tensor, weight: Tensor, c: Tensor | None, q: Tensor | None, by_c: bool, bf16: bool) -> list[Tensor]:
    launch = Launcher(u, weight, IMAGES, COLUMNS // u.shape[2], bf16)
    found = [u.new_empty((*weight.shape[::2], len(u)) if by_c else (len(u), *weight.shape[2:]))]
    if not by_c:
        assert c is not None
        found[0] = launch.by_parent(_parent_sums, found[0], u, weight, c)
    if c is not None and q is not None:
        found += map(torch.empty_like, (u, weight))
        launch.by_child(_by_children, *found[:2], u, weight, c, q, DOTS=by_c, GRADS=True)
        launch.by_weight(_weight_grad, found[2], u, c, q)
    elif q is not None:
        launch.by_child(_by_children, found[0], u, u, weight, u, q, DOTS=True, GRADS=False)
    return found


@triton.jit
def _coupling_tile(
    images: tensor, tile: tensor, j: tensor, B: tensor, N: constexpr, J: constexpr, TILE: constexpr
) -> tuple[tensor, tensor]:
    """Offsets and mask of c_j for a tile, [ROWS, TILE]. There may be more couplings than 32 bits can count."""
    children = tile * TILE + tl.arange(0, TILE)[None, :]
    return (children * J + j).to(tl.int64) * B + images[:, None], (images[:, None] < B) & (children < N)


@any_batch
def _by_children(
    Dots: tensor, DU: tensor, U: tensor, W: tensor, C: tensor, Q: tensor, B: tensor,
    N: constexpr, K: constexpr, J: constexpr, D: constexpr, BF16: constexpr, ROWS: constexpr, TILE: constexpr,
    DOTS: constexpr, GRADS: constexpr,
) -> None:  # fmt: skip
    """`u_i . W_ij q_j`, and `du_i = sum_j c_ij W_ij q_j`."""
    images, tile = child_program(B, ROWS)
    u, d_u = load_tile(U, images, tile, B, N * K, TILE * K), tl.zeros((ROWS, TILE * K), tl.float32)
    for j in range(J):
        offsets, inside = weight_tile(tile, j, N, K, J, D, TILE)
        w_q = dot(load_tile(Q, images, j, B, J * D, D), tl.trans(tl.load(W + offsets, inside, 0.0)), BF16)
        places, is_real = _coupling_tile(images, tile, j, B, N, J, TILE)
        if DOTS:
            tl.store(Dots + places, per_child(u * w_q, TILE), is_real)
        if GRADS:
            d_u += spread(tl.load(C + places, is_real, 0.0), K) * w_q
    if GRADS:
        store_tile(DU, d_u, images, tile, B, N * K)


@any_batch
def _parent_sums(
    Out: tensor, U: tensor, W: tensor, C: tensor, B: tensor,
    N: constexpr, K: constexpr, J: constexpr, D: constexpr, BF16: constexpr, ROWS: constexpr, TILE: constexpr,
    steps: tensor,
) -> None:  # fmt: skip
    images, j, group = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1), tl.program_id(2)
    total = tl.zeros((ROWS, D), tl.float32)
    for step in range(steps):
        tile = group * steps + step
        offsets, inside = weight_tile(tile, j, N, K, J, D, TILE)
        places, is_real = _coupling_tile(images, tile, j, B, N, J, TILE)
        c_u = spread(tl.load(C + places, is_real, 0.0), K) * load_tile(U, images, tile, B, N * K, TILE * K)
        total += dot(c_u, tl.load(W + offsets, inside, 0.0), BF16)
    store_tile(Out + group * B * (J * D), total, images, j, B, J * D)


@any_batch
def _weight_grad(
    DW: tensor, U: tensor, C: tensor, Q: tensor, B: tensor,
    N: constexpr, K: constexpr, J: constexpr, D: constexpr, BF16: constexpr, ROWS: constexpr, TILE: constexpr,
    steps: tensor,
) -> None:  # fmt: skip
    tile, j = tl.program_id(0), tl.program_id(1)
    total = tl.zeros((TILE * K, D), tl.float32)
    for step in range(steps):
        images = step * ROWS + tl.arange(0, ROWS)
        places, is_real = _coupling_tile(images, tile, j, B, N, J, TILE)
        c_u = spread(tl.load(C + places, is_real, 0.0), K) * load_tile(U, images, tile, B, N * K, TILE * K)
        total += dot(tl.trans(c_u), load_tile(Q, images, j, B, J * D, D), BF16)
    offsets, inside = weight_tile(tile, j, N, K, J, D, TILE)
    tl.store(DW + offsets, total, inside)
