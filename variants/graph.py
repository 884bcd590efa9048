"""Graph routing (Gu 2021). The children of one type are the nodes of a graph, whose edges fade with distance.

For each parent, attention pools each graph: a child's score is mixed with its neighbours', and the softmax runs over
the positions. Without a grid there are no edges, and with one child of each type there would be no routing.

c_j = softmax_i(sum_h A_ih V_hj . w_j), within each type        pose_j = squash(sum_i c_ij V_ij / J)
"""

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor, nn

from capsbench import Capsules, Router, Shape, Votes, squash


class Graph(Router):
    class Options(Router.Options):
        sigma: PositiveFloat = 1.0  # the reach of the edges, in positions
        summed: bool = False  # over the positions, as other routers do, where the author averages

    options: Options
    takes_mask = True
    tunable = {"summed": [False, True], "sigma": [0.01]}  # the author's code has in effect no edges
    needs_grid = True
    normalised_over = None
    adjacency: Tensor | None

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        self.query = nn.Parameter(torch.empty(shape.parents, shape.out_dim).uniform_(-10, 10))  # w
        self.register_buffer("adjacency", adjacency(shape, options.sigma) if shape.grid else None, persistent=False)

    def route(self, votes: Votes) -> Capsules:
        scores = votes.dot(self.query).unflatten(1, (-1, self.shape.types)).flatten(2)  # [B, positions, T J]
        if self.adjacency is not None:
            scores = self.adjacency @ scores
        if votes.mask is not None:
            is_real = votes.mask.repeat_interleave(self.shape.parents, 1).view_as(scores)
            scores = scores.masked_fill(~is_real, torch.finfo(scores.dtype).min)
        rivals = F.pad(scores, (0, 0, 0, 1)) if self.options.zero_logit else scores
        c = rivals.softmax(1)[:, : scores.shape[1]].reshape(*votes.u.shape[:2], self.shape.parents)
        scale = votes.count / self.shape.types if self.options.summed else 1
        pooled = votes.weighted(c).flatten(1) * scale / self.shape.parents
        return Capsules.from_pose(squash(pooled.unflatten(1, self.query.shape)))


def adjacency(shape: Shape, sigma: float) -> Tensor:
    """A [positions, positions], normalised by the degrees of both ends."""
    positions = shape.child_positions()[:: shape.types]
    edges = (-(positions[:, None] - positions).square().sum(2) / (2 * sigma**2)).exp()
    scale = edges.sum(1).rsqrt()
    return scale[:, None] * edges * scale
