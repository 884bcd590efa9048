"""Max-Min routing (Zhao, Kleinhans, Sandhu, Patel and Unnikrishnan 2019).

It is dynamic routing without the softmax. A child's logits are stretched to span 0 to 1, so it can send all of its vote
to its best parent and still send some to the others. The first pass has every coupling at 1.
"""

import torch.nn.functional as F
from pydantic import Field

from capsbench import Capsules, Router, Votes, squash

EPSILON = 1e-12  # for a child whose logits are all equal


class MaxMin(Router):
    class Options(Router.Options):
        iterations: int = Field(3, ge=1, le=100)  # passes in all, the first one included
        detach: bool = False

    options: Options
    takes_mask = True
    tunable = {"weight_std": [0.1, 0.3]}
    normalised_over = None

    def route(self, votes: Votes) -> Capsules:
        q = v = squash(votes.total())  # [B, J, D]; as in dynamic routing, q is the sum of the outputs so far
        for _ in range(self.options.iterations - 1):
            logits = votes.dot(q)  # [B, I, J]
            rivals = F.pad(logits, (0, 1)) if self.options.zero_logit else logits
            least, most = rivals.amin(2, keepdim=True), rivals.amax(2, keepdim=True)
            c = (logits - least) * (most - least + EPSILON).reciprocal()
            v = squash(votes.weighted(c.detach() if self.options.detach else c))
            q = q + v
        return Capsules.from_pose(v)
