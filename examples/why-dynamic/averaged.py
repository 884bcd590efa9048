"""Dynamic routing with its couplings averaged over the children: classes compete, but no child is assigned."""

import torch

from capsbench import Capsules, Router, Votes, squash


class Averaged(Router):
    def route(self, votes: Votes) -> Capsules:
        q = v = squash(votes.uniform())
        for _ in range(2):
            logits = torch.einsum("bijd,bjd->bij", votes.dense(), q)
            v = squash(votes.couple(logits).mean(1)[..., None] * votes.total())
            q = q + v
        return Capsules.from_pose(v)
