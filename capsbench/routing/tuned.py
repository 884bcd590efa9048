"""The tuned form of the votes, which takes each sum in the way that is fastest at its shape.

fused       kernels form the votes a tile of children at a time, at each pass, and never store them
factored    under a shared W, matmuls form none
stored      they are formed once, which pays for wide children
"""

import torch.nn.functional as F
from torch import Tensor

from capsbench.kernels import matmul
from capsbench.kernels.backends import native_backend, needs_plain_operators
from capsbench.kernels.factored import Factored
from capsbench.kernels.given import dot_products, weighted_sum
from capsbench.kernels.passes import TRITON_IN_DIMS, run_pass
from capsbench.routing.votes import Votes

FUSED, FACTORED, STORED = "fused", "factored", "stored"
STORING = 450  # products that cost as much as one stored number does, over three passes
LEAST_POSITIONS = 4
BLOCKS = {"native-avx512": (64, 80), "native-avx2": (16, 32)}  # images in a block, and the most K + 8 that pays


def ways(u: Tensor, shared: Tensor) -> tuple[str, str]:
    """For the sums that are linear in the votes, and for their second moments, which do not factor."""
    if needs_plain_operators():  # an exported model must not depend on its sizes
        return STORED if shared.shape[0] == u.shape[1] else FACTORED, STORED
    (_, k, j, d), positions = shared.shape, u.shape[1] // shared.shape[0]
    each_child = FUSED if _fusing_pays(u) else STORED
    # The costs of three passes for one child, in products, as fitted to `bench --layers`.
    factored = 18 * k * max(j, 8) + (12 + 48 / u.shape[0]) * k * j * (d + 30) / positions
    stored = j * d * (3 * k + STORING)
    return FACTORED if positions >= LEAST_POSITIONS and factored < 0.9 * stored else each_child, each_child


def _fusing_pays(u: Tensor) -> bool:
    """Fused passes form the votes anew each time. On a CPU, they also work on whole blocks of images."""
    if not u.is_cpu:
        return u.shape[2] <= max(TRITON_IN_DIMS)
    block, widest = BLOCKS.get(native_backend(), (8, 32))
    return (u.shape[2] + 8) * block * -(-u.shape[0] // block) <= widest * u.shape[0]


class FusedVotes(Votes):
    def __init__(self, u: Tensor, weight: Tensor, zero_logit: bool = False, bf16: bool = False) -> None:
        super().__init__(u, weight, zero_logit, bf16)
        self.way, self.way_of_moments = ways(u, weight)
        self._factored: Factored | None = None

    @property
    def factored(self) -> Factored:
        self._factored = self._factored or Factored(self.u, self.shared)
        return self._factored

    @property
    def reads_stored(self) -> bool:
        """Where the votes are smaller than the children or W, even their plain sum is best taken from them."""
        (b, i, k), (t, _, j, d) = self.u.shape, self.shared.shape
        return self.way == STORED and not needs_plain_operators() and (j * d < k or b * i < t * k)

    def total(self) -> Tensor:
        return self.dense().sum(1) if self.reads_stored else super().total()

    def weighted(self, c: Tensor) -> Tensor:
        return super().weighted(c[None] if c.dim() == 2 and self.reads_stored else c)

    def agree(self, q: Tensor, detach: bool = False) -> Tensor:
        if self.way == FACTORED:
            return self.factored.weighted(self._softmax(self.factored.dot(self._for_each_image(q)), detach))
        return self._run("agree", [self._for_each_image(q)], detach) if self.way == FUSED else super().agree(q, detach)

    def agree_with_mass(self, q: Tensor, detach: bool = False) -> tuple[Tensor, Tensor]:
        if self.way == STORED:
            return super().agree_with_mass(q, detach)
        if self.way == FACTORED:
            c = self._softmax(self.factored.dot(self._for_each_image(q)), detach)
            total, mass = self.factored.weighted(c), c.sum(2).unflatten(0, (-1, self.shared.shape[0])).sum(1)
        else:
            sums = self._run("agree", [F.pad(self._for_each_image(q), (0, 1))], detach)
            total, mass = sums[..., :-1], sums[..., -1]
        if self.mask is not None:  # padding has logits of zero, and so equal couplings
            padding = (~self.mask).sum(1, keepdim=True, dtype=mass.dtype)
            mass = (mass - padding / (mass.shape[1] + int(self.zero_logit))).clamp(min=0)
        return total, mass

    def _bmm(self, a: Tensor, b: Tensor) -> Tensor:
        return matmul.bmm(a, b)

    def _weighted(self, c: Tensor) -> Tensor:
        if self.way == STORED or self._stored is not None:
            return super()._weighted(c)
        if self.way == FACTORED:
            return self.factored.weighted(self.factored.by_type(c))
        return weighted_sum(self.u, self.weight, c, self.bf16)

    def _dot(self, q: Tensor) -> Tensor:
        if self.way == FACTORED:
            return self.factored.by_child(self.factored.dot(q))
        return dot_products(self.u, self.weight, q, self.bf16) if self.way == FUSED else super()._dot(q)

    def _centred_sums(self, activation: Tensor, parents: Tensor, detach: bool) -> Tensor:
        if self.way_of_moments == STORED:
            return super()._centred_sums(activation, parents, detach)
        return self._run("moments", [parents, activation], detach)

    def _run(self, kind: str, inputs: list[Tensor], detach: bool) -> Tensor:
        tensors = [tensor.to(self.u.dtype).contiguous() for tensor in (self.u, self.weight, *inputs)]
        return run_pass(kind, tensors, self.zero_logit, self.bf16, detach)
