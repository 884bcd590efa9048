"""The agreement pass in Triton. agree_torch.py has the algebra, and triton_common.py the plan.

N children of K dimensions, J parents of D dimensions. A tile is ROWS images by TILE children.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from capsbench.kernels.triton_common import (
    Launcher,
    any_batch,
    child_program,
    couple,
    dot,
    extend_softmax,
    load_tile,
    per_child,
    spread,
    start_softmax,
    store_tile,
)

IMAGES, COLUMNS = 64, 64  # of u in a tile; a Hopper warp group multiplies 64 rows at once


def forward(inputs: list[Tensor], zero_logit: bool, bf16: bool) -> tuple[Tensor, Tensor]:
    u, weight, q = inputs
    launch, normaliser = Launcher(u, weight, IMAGES, COLUMNS // u.shape[2], bf16), u.new_empty(u.shape[:2])
    launch.constants["MASS"] = q.shape[2] - weight.shape[3]
    launch.by_child(_normaliser, *inputs, normaliser, ZERO_LOGIT=zero_logit)
    return launch.by_parent(_parent_sums, q, *inputs, normaliser, q, normaliser, BACKWARD=False), normaliser


def backward(inputs: list[Tensor], normaliser: Tensor, grad: Tensor, bf16: bool, detach: bool) -> list[Tensor]:
    u, weight, q = inputs
    launch = Launcher(u, weight, IMAGES, COLUMNS // u.shape[2], bf16)
    d_u, d_weight, mean_gain = map(torch.empty_like, (u, weight, normaliser))
    known = (*inputs, normaliser, grad, mean_gain)
    narrow = Launcher(u, weight, IMAGES, COLUMNS // 2 // u.shape[2], bf16)  # five tiles at once fill the registers
    launch.constants["MASS"] = narrow.constants["MASS"] = q.shape[2] - weight.shape[3]
    narrow.by_child(_child_grads, d_u, *known, DETACH=detach)  # also fills mean_gain, sum_j c_ij A_ij
    launch.by_weight(_weight_grad, d_weight, *known, DETACH=detach)
    d_q = torch.zeros_like(q) if detach else launch.by_parent(_parent_sums, q, *known, BACKWARD=True)
    return [d_u, d_weight, d_q]


@triton.jit
def weight_tile(
    tile: tensor, j: tensor, N: constexpr, K: constexpr, J: constexpr, D: constexpr, TILE: constexpr
) -> tuple[tensor, tensor]:
    """Offsets and mask of W_j for a tile of children, [TILE x K, D]."""
    rows = tile * (TILE * K) + tl.arange(0, TILE * K)[:, None]
    return (rows * J + j) * D + tl.arange(0, D)[None, :], rows < N * K


@triton.jit
def _parent(X: tensor, images: tensor, j: tensor, B: tensor, J: constexpr, D: constexpr, MASS: constexpr) -> tensor:
    """[ROWS, D] of a [B, J, D + MASS] array."""
    return tl.load(X + (images[:, None] * J + j) * (D + MASS) + tl.arange(0, D)[None, :], images[:, None] < B, 0.0)


@triton.jit
def _gain(
    u: tensor, w_g: tensor, G: tensor, images: tensor, j: tensor, B: tensor,
    J: constexpr, D: constexpr, TILE: constexpr, MASS: constexpr,
) -> tensor:  # fmt: skip
    """The gradient of the couplings, `A_ij`."""
    gain = per_child(u * w_g, TILE)
    if MASS:
        gain += tl.load(G + (images * J + j) * (D + 1) + D, images < B, 0.0)[:, None]
    return gain


@any_batch
def _normaliser(
    U: tensor, W: tensor, Q: tensor, Z: tensor, B: tensor,
    N: constexpr, K: constexpr, J: constexpr, D: constexpr, BF16: constexpr, ROWS: constexpr, TILE: constexpr,
    MASS: constexpr, ZERO_LOGIT: constexpr,
) -> None:  # fmt: skip
    images, tile = child_program(B, ROWS)
    u = load_tile(U, images, tile, B, N * K, TILE * K)
    top, total = start_softmax(ROWS, TILE, ZERO_LOGIT)
    for j in range(J):
        offsets, inside = weight_tile(tile, j, N, K, J, D, TILE)
        w_q = dot(_parent(Q, images, j, B, J, D, MASS), tl.trans(tl.load(W + offsets, inside, 0.0)), BF16)
        top, total = extend_softmax(top, total, per_child(u * w_q, TILE))
    store_tile(Z, top + tl.log(total), images, tile, B, N)


@any_batch
def _parent_sums(
    Out: tensor, U: tensor, W: tensor, Q: tensor, Z: tensor, G: tensor, MeanGain: tensor, B: tensor,
    N: constexpr, K: constexpr, J: constexpr, D: constexpr, BF16: constexpr, ROWS: constexpr, TILE: constexpr,
    MASS: constexpr, BACKWARD: constexpr, steps: tensor,
) -> None:  # fmt: skip
    """`sum_i c_ij V_ij`; or, backward, `dq_j = sum_i L_ij V_ij`."""
    images, j, group = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.program_id(1), tl.program_id(2)
    q, g = _parent(Q, images, j, B, J, D, MASS), _parent(G, images, j, B, J, D, MASS)
    total, mass = tl.zeros((ROWS, D), tl.float32), tl.zeros((ROWS,), tl.float32)
    for step in range(steps):
        tile = group * steps + step
        offsets, inside = weight_tile(tile, j, N, K, J, D, TILE)
        u, w = load_tile(U, images, tile, B, N * K, TILE * K), tl.load(W + offsets, inside, 0.0)
        c = couple(per_child(u * dot(q, tl.trans(w), BF16), TILE), load_tile(Z, images, tile, B, N, TILE))
        if BACKWARD:
            gain = _gain(u, dot(g, tl.trans(w), BF16), G, images, j, B, J, D, TILE, MASS)
            c *= gain - load_tile(MeanGain, images, tile, B, N, TILE)
        elif MASS:
            mass += tl.sum(tl.where(tile * TILE + tl.arange(0, TILE)[None, :] < N, c, 0.0), 1)
        total += dot(spread(c, K) * u, w, BF16)
    start = Out + ((group * B + images) * J + j) * (D + MASS)
    tl.store(start[:, None] + tl.arange(0, D)[None, :], total, images[:, None] < B)
    if MASS:
        tl.store(start + D, mass, images < B)


@any_batch
def _child_grads(
    DU: tensor, U: tensor, W: tensor, Q: tensor, Z: tensor, G: tensor, MeanGain: tensor, B: tensor,
    N: constexpr, K: constexpr, J: constexpr, D: constexpr, BF16: constexpr, ROWS: constexpr, TILE: constexpr,
    MASS: constexpr, DETACH: constexpr,
) -> None:  # fmt: skip
    """`du_i = sum_j c_ij W_ij g_j + L_ij W_ij q_j`, with L's mean taken off after the loop."""
    images, tile = child_program(B, ROWS)
    u, normaliser = load_tile(U, images, tile, B, N * K, TILE * K), load_tile(Z, images, tile, B, N, TILE)
    d_u, mean_w_q = tl.zeros((ROWS, TILE * K), tl.float32), tl.zeros((ROWS, TILE * K), tl.float32)
    mean_gain = tl.zeros((ROWS, TILE), tl.float32)
    for j in range(J):
        offsets, inside = weight_tile(tile, j, N, K, J, D, TILE)
        w = tl.trans(tl.load(W + offsets, inside, 0.0))
        w_q = dot(_parent(Q, images, j, B, J, D, MASS), w, BF16)
        w_g = dot(_parent(G, images, j, B, J, D, MASS), w, BF16)
        c = couple(per_child(u * w_q, TILE), normaliser)
        d_u += spread(c, K) * w_g
        if not DETACH:
            gain = c * _gain(u, w_g, G, images, j, B, J, D, TILE, MASS)
            d_u += spread(gain, K) * w_q
            mean_w_q += spread(c, K) * w_q
            mean_gain += gain
    store_tile(DU, d_u - spread(mean_gain, K) * mean_w_q, images, tile, B, N * K)
    store_tile(MeanGain, mean_gain, images, tile, B, N)


@any_batch
def _weight_grad(
    DW: tensor, U: tensor, W: tensor, Q: tensor, Z: tensor, G: tensor, MeanGain: tensor, B: tensor,
    N: constexpr, K: constexpr, J: constexpr, D: constexpr, BF16: constexpr, ROWS: constexpr, TILE: constexpr,
    MASS: constexpr, DETACH: constexpr, steps: tensor,
) -> None:  # fmt: skip
    """`dW_ij = sum over images of u_i (c_ij g_j + L_ij q_j)`."""
    tile, j = tl.program_id(0), tl.program_id(1)
    offsets, inside = weight_tile(tile, j, N, K, J, D, TILE)
    w = tl.trans(tl.load(W + offsets, inside, 0.0))
    total = tl.zeros((TILE * K, D), tl.float32)
    for step in range(steps):
        images = step * ROWS + tl.arange(0, ROWS)
        u = load_tile(U, images, tile, B, N * K, TILE * K)
        q, g = _parent(Q, images, j, B, J, D, MASS), _parent(G, images, j, B, J, D, MASS)
        c = couple(per_child(u * dot(q, w, BF16), TILE), load_tile(Z, images, tile, B, N, TILE))
        total += dot(tl.trans(spread(c, K) * u), g, BF16)
        if not DETACH:
            gain = _gain(u, dot(g, w, BF16), G, images, j, B, J, D, TILE, MASS)
            c *= gain - load_tile(MeanGain, images, tile, B, N, TILE)
            total += dot(tl.trans(spread(c, K) * u), q, BF16)
    tl.store(DW + offsets, total, inside)
