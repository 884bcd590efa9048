"""k-means routing (Ren and Lu 2018). Each parent is the centre of a cluster of votes.

Unlike dynamic routing, it computes its logits afresh at each pass, takes only a centre's direction, and squashes once.

c_i = softmax_j(V_ij . s_j / |s_j|)        s_j = sum_i c_ij V_ij
"""

import torch.nn.functional as F
from pydantic import Field

from capsbench import Capsules, Router, Votes, squash


class KMeans(Router):
    class Options(Router.Options):
        iterations: int = Field(4, ge=1, le=100)  # passes in all: the uniform one, and the authors' three
        detach: bool = False

    options: Options
    takes_mask = True
    tunable = {"weight_std": [0.1, 0.3]}

    def route(self, votes: Votes) -> Capsules:
        centre = votes.uniform()  # [B, J, D]
        for _ in range(self.options.iterations - 1):
            centre = votes.agree(F.normalize(centre, dim=2), self.options.detach)
        return Capsules.from_pose(squash(centre))
