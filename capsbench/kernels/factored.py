"""The sums over votes when W is shared over positions, as batched matmuls that form no vote.

With `t` the type of a child and `p` its position:

    V_ptj . q_j = u_pt . (W_tj q_j)        sum_pt c_ptj V_ptj = sum_t (sum_p c_ptj u_pt) W_tj

That takes B I K J products, D times fewer than the votes do. Couplings are laid out [B T, J, P].
"""

from torch import Tensor

from capsbench.kernels.matmul import bmm


class Factored:
    def __init__(self, u: Tensor, shared: Tensor) -> None:
        self.types, self.in_dim, self.parents, _ = shared.shape
        self.u = u.unflatten(1, (-1, self.types)).transpose(1, 2).flatten(0, 1)  # [B T, P, K]
        self.weight = shared.flatten(0, 1).transpose(0, 1)  # [J, T K, D]

    def dot(self, q: Tensor) -> Tensor:
        projected = bmm(q.transpose(0, 1), self.weight.mT)  # [J, B, T K]
        return bmm(projected.reshape(self.parents, -1, self.in_dim).transpose(0, 1), self.u.mT)

    def weighted(self, c: Tensor) -> Tensor:
        pooled = bmm(c, self.u).transpose(0, 1)  # [J, B T, K]
        return bmm(pooled.reshape(self.parents, -1, self.types * self.in_dim), self.weight).transpose(0, 1)

    def by_child(self, c: Tensor) -> Tensor:
        """[B T, J, P] as [B, I, J]."""
        return c.unflatten(0, (-1, self.types)).permute(0, 2, 3, 1).flatten(2).mT

    def by_type(self, c: Tensor) -> Tensor:
        """[B, I, J] as [B T, J, P]."""
        return c.unflatten(1, (-1, self.types)).permute(0, 2, 3, 1).flatten(0, 1)
