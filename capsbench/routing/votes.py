"""The votes `V_ij = u_i W_ij`, and the sums over them from which routers are written.

B images, I children of K dimensions, J parents of D dimensions.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

EPSILON = 1e-6


class Gaussians(NamedTuple):
    """One for each parent, with a diagonal covariance. `Votes.moments` shares the children out among them."""

    mean: Tensor  # [B, J, D]
    variance: Tensor  # [B, J, D]
    log_weight: Tensor  # [B, J]


class Votes:
    """The plain form: the votes are stored, and each sum reads like its formula."""

    _activation: Tensor | None = None
    _weight: Tensor | None = None
    _stored: Tensor | None = None
    mask: Tensor | None = None  # [B, I], false for padding, whose pose and activation are zero

    def __init__(self, u: Tensor, weight: Tensor, zero_logit: bool = False, bf16: bool = False) -> None:
        self.u = u  # [B, I, K]
        self.shared = weight  # [T, K, J, D]: child i votes by W[i % T]
        self.zero_logit, self.bf16 = zero_logit, bf16

    @property
    def weight(self) -> Tensor:
        """W for each child, [I, K, J, D]."""
        if self._weight is None:
            positions = self.u.shape[1] // self.shared.shape[0]
            self._weight = self.shared if positions == 1 else self.shared.repeat(positions, 1, 1, 1)
        return self._weight

    @property
    def count(self) -> Tensor | int:
        """Of the children, without any padding: a number, or [B, 1]."""
        return self.u.shape[1] if self.mask is None else self.mask.sum(1, keepdim=True).clamp(min=1)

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
            types, _, parents, out_dim = self.shared.shape
            votes = self._bmm(self.u.reshape(-1, *self.shared.shape[:2]).transpose(0, 1), self.shared.flatten(2))
            by_type = votes.view(types, self.u.shape[0], self.u.shape[1] // types, parents, out_dim)
            self._stored = by_type.permute(1, 3, 2, 0, 4).contiguous().flatten(2, 3)
        return self._stored.transpose(1, 2)

    def couple(self, logits: Tensor, detach: bool = False) -> Tensor:
        """`c_i = softmax_j(logits_i)`, [B, I, J]. With `detach`, no gradient flows through `c`."""
        # A softmax over a short last axis is slow, so the images or the children go last, as they lie in memory.
        if logits.dim() == 3 and logits.stride(0) == 1:
            return self._softmax(logits.permute(1, 2, 0), detach).permute(2, 0, 1)
        return self._softmax(logits.mT, detach).mT

    def total(self) -> Tensor:
        """`sum_i V_ij`, [B, J, D]."""
        return self._contract(self.u)

    def uniform(self) -> Tensor:
        """`sum_i c_ij V_ij` for equal logits, [B, J, D]."""
        return self.total() / (self.shared.shape[2] + int(self.zero_logit))

    def weighted(self, c: Tensor) -> Tensor:
        """`sum_i c_ij V_ij`, [B, J, D], for `c` [B, I, J], or [I, J] if it is the same for all images."""
        if c.dim() == 2 and self.shared.shape[0] == self.u.shape[1]:
            return self._contract(self.u, self.shared * c[:, None, :, None])
        return self._weighted(c.to(self.u.dtype).expand(*self.u.shape[:2], self.shared.shape[2]))

    def dot(self, q: Tensor) -> Tensor:
        """`V_ij . q_j`, [B, I, J], for `q` [B, J, D], or [J, D] for all images."""
        return self._dot(self._for_each_image(q))

    def agree(self, q: Tensor, detach: bool = False) -> Tensor:
        """`sum_i softmax_j(V_ij . q_j) V_ij`, [B, J, D], for `q` [B, J, D], or [J, D] for all images."""
        return self.weighted(self.couple(self.dot(q), detach))

    def agree_with_mass(self, q: Tensor, detach: bool = False) -> tuple[Tensor, Tensor]:
        """`agree`, and each parent's mass `sum_i c_ij`, [B, J]. Their quotient is the mean of its votes."""
        c = self.couple(self.dot(q), detach)
        return self.weighted(c), (c if self.mask is None else c * self.mask[..., None]).sum(1)

    def moments(
        self, activation: Tensor, fit: Gaussians | None = None, detach: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Mass [B, J], mean and variance [B, J, D] of the votes under the weights `R_ij activation_i`.

        `R_i = softmax_j(log_weight_j + log Normal(V_ij; mean_j, variance_j))`, or uniform without `fit`.
        """
        if fit is None:
            share = activation / (activation.sum(1, keepdim=True) + EPSILON)
            centre = self._contract(self.u * share[..., None]).detach()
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

    def _for_each_image(self, q: Tensor) -> Tensor:
        return q.to(self.u.dtype).expand(self.u.shape[0], *self.shared.shape[2:])

    def _softmax(self, logits: Tensor, detach: bool) -> Tensor:
        """Over the last axis but one."""
        logits = logits.detach() if detach else logits
        return F.pad(logits, (0, 0, 0, 1)).softmax(-2)[..., :-1, :] if self.zero_logit else logits.softmax(-2)

    def _bmm(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.bmm(a, b)

    def _contract(self, u: Tensor, weight: Tensor | None = None) -> Tensor:
        weight = self.shared if weight is None else weight
        by_type = u if weight.shape[0] == u.shape[1] else u.unflatten(1, (-1, weight.shape[0])).sum(1)
        return self._bmm(by_type.flatten(1)[None], weight.flatten(0, 1).flatten(1)[None])[0].unflatten(
            1, weight.shape[2:]
        )

    def _weighted(self, c: Tensor) -> Tensor:
        return torch.einsum("bij,bijd->bjd", c, self.dense())

    def _dot(self, q: Tensor) -> Tensor:
        return torch.einsum("bijd,bjd->bij", self.dense(), q)

    def _centred_sums(self, activation: Tensor, parents: Tensor, detach: bool) -> Tensor:
        """From (centre, precision, bias) to (first moment, second moment, mass), both [B, J, 2D + 1]."""
        centre, precision, bias = parents.split(self.shared.shape[3], dim=-1)
        error = self.dense() - centre[:, None]
        squared = error.square()
        logits = bias.mT - torch.einsum("bijd,bjd->bij", squared, precision) / 2
        r = self.couple(logits, detach) * activation[..., None]
        first, second = (torch.einsum("bij,bijd->bjd", r, term) for term in (error, squared))
        return torch.cat([first, second, r.sum(1)[..., None]], dim=-1)
