"""The votes `V_ij = u_i W_ij`, and the sums over them from which routers are written.

B images, I children of K dimensions, J parents of D dimensions.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from capsbench.kernels.given import dot_products, weighted_sum
from capsbench.kernels.matmul import tensordot
from capsbench.kernels.passes import run_pass

EPSILON = 1e-6


class Gaussians(NamedTuple):
    """One for each parent, with a diagonal covariance. `Votes.moments` shares the children out among them."""

    mean: Tensor  # [B, J, D]
    variance: Tensor  # [B, J, D]
    log_weight: Tensor  # [B, J]


class Votes:
    """The plain form: the votes are stored, and each sum reads like its formula."""

    _activation: Tensor | None = None

    def __init__(self, u: Tensor, weight: Tensor, zero_logit: bool = False, bf16: bool = False) -> None:
        self.u = u  # [B, I, K]
        self.weight = weight  # [I, K, J, D]
        self.zero_logit, self.bf16 = zero_logit, bf16
        self._stored: Tensor | None = None

    @property
    def activation(self) -> Tensor:
        """How present each child is, [B, I]: as the layer below says, or else its length."""
        return torch.linalg.vector_norm(self.u, dim=-1) if self._activation is None else self._activation

    @activation.setter
    def activation(self, activation: Tensor | None) -> None:
        self._activation = activation

    def dense(self) -> Tensor:
        """Every vote, [B, I, J, D]. The tuned path stores them only for a router that asks here."""
        if self._stored is None:  # laid out by parent, which makes the sums over children matmuls
            self._stored = torch.einsum("bik,ikjd->bjid", self.u, self.weight).contiguous()
        return self._stored.transpose(1, 2)

    def couple(self, logits: Tensor, detach: bool = False) -> Tensor:
        """`c_i = softmax_j(logits_i)`, [B, I, J]. With `detach`, no gradient flows through `c`."""
        by_parent = (logits.detach() if detach else logits).mT  # a softmax over a short last axis is slow
        padded = F.pad(by_parent, (0, 0, 0, 1)) if self.zero_logit else by_parent
        return padded.softmax(dim=-2).mT[..., : logits.shape[-1]]

    def total(self) -> Tensor:
        """`sum_i V_ij`, [B, J, D]."""
        return self._contract(self.u, self.weight)

    def uniform(self) -> Tensor:
        """`sum_i c_ij V_ij` for equal logits, [B, J, D]."""
        return self.total() / (self.weight.shape[2] + int(self.zero_logit))

    def weighted(self, c: Tensor) -> Tensor:
        """`sum_i c_ij V_ij`, [B, J, D], for `c` [B, I, J], or [I, J] if it is the same for all images."""
        if c.dim() == 2:
            return self._contract(self.u, self.weight * c[:, None, :, None])
        return torch.einsum("bij,bijd->bjd", c, self.dense())

    def dot(self, q: Tensor) -> Tensor:
        """`V_ij . q_j`, [B, I, J], for `q` [B, J, D], or [J, D] for all images."""
        return torch.einsum("bijd,bjd->bij", self.dense(), q.expand(self.u.shape[0], *self.weight.shape[2:]))

    def agree(self, q: Tensor, detach: bool = False) -> Tensor:
        """`sum_i softmax_j(V_ij . q_j) V_ij`, [B, J, D], for `q` [B, J, D], or [J, D] for all images."""
        return self.weighted(self.couple(Votes.dot(self, q), detach))

    def moments(
        self, activation: Tensor, fit: Gaussians | None = None, detach: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Mass [B, J], mean and variance [B, J, D] of the votes under the weights `R_ij activation_i`.

        `R_i = softmax_j(log_weight_j + log Normal(V_ij; mean_j, variance_j))`, or uniform without `fit`.
        """
        if fit is None:
            share = activation / (activation.sum(1, keepdim=True) + EPSILON)
            centre = self._contract(self.u * share[..., None], self.weight).detach()
            precision, bias = torch.zeros_like(centre), torch.zeros_like(centre[..., :1])
        else:
            centre, precision = fit.mean, 1 / fit.variance
            bias = fit.log_weight[..., None] - (2 * math.pi * fit.variance).log().sum(-1, keepdim=True) / 2
        # Sums are taken about a nearby centre: about zero, the variance would cancel in float32.
        sums = self._centred_sums(activation, torch.cat([centre, precision, bias], dim=-1), detach)
        first, second, mass = sums.split(centre.shape[-1], dim=-1)
        move = (first - EPSILON * centre) / (mass + EPSILON)
        variance = (second - 2 * move * first + move.square() * mass) / (mass + EPSILON)
        return mass.squeeze(-1), centre + move, variance.clamp(min=0)

    def _contract(self, u: Tensor, weight: Tensor) -> Tensor:
        return torch.tensordot(u, weight, dims=2)

    def _centred_sums(self, activation: Tensor, parents: Tensor, detach: bool) -> Tensor:
        """From (centre, precision, bias) to (first moment, second moment, mass), both [B, J, 2D + 1]."""
        centre, precision, bias = parents.split(self.weight.shape[3], dim=-1)
        error = self.dense() - centre[:, None]
        squared = error.square()
        logits = bias.mT - torch.einsum("bijd,bjd->bij", squared, precision) / 2
        r = self.couple(logits, detach) * activation[..., None]
        first, second = (torch.einsum("bij,bijd->bjd", r, term) for term in (error, squared))
        return torch.cat([first, second, r.sum(1)[..., None]], dim=-1)


class FusedVotes(Votes):
    """The tuned form: the same sums, a tile of children at a time, with the votes never stored."""

    def weighted(self, c: Tensor) -> Tensor:
        if c.dim() == 2 or self._stored is not None:
            return super().weighted(c)
        return weighted_sum(self.u, self.weight, c.to(self.u.dtype).expand(*self.u.shape[:2], self.weight.shape[2]))

    def dot(self, q: Tensor) -> Tensor:
        return dot_products(self.u, self.weight, q.to(self.u.dtype).expand(self.u.shape[0], *self.weight.shape[2:]))

    def agree(self, q: Tensor, detach: bool = False) -> Tensor:
        return self._run("agree", [q.expand(self.u.shape[0], *self.weight.shape[2:])], detach)

    def _contract(self, u: Tensor, weight: Tensor) -> Tensor:
        return tensordot(u, weight, dims=2)

    def _centred_sums(self, activation: Tensor, parents: Tensor, detach: bool) -> Tensor:
        return self._run("moments", [parents, activation], detach)

    def _run(self, kind: str, inputs: list[Tensor], detach: bool) -> Tensor:
        tensors = [tensor.to(self.u.dtype).contiguous() for tensor in (self.u, self.weight, *inputs)]
        return run_pass(kind, tensors, self.zero_logit, self.bf16, detach)
