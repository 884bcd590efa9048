"""Dynamic routing with the couplings of the next image in the batch, which say nothing about this one."""

import torch

from capsbench import Capsules, Router, Votes, squash


class Borrowed(Router):
    def route(self, votes: Votes) -> Capsules:
        q = v = squash(votes.uniform())
        for _ in range(2):
            logits = torch.einsum("bijd,bjd->bij", votes.dense(), q)
            v = squash(votes.weighted(votes.couple(logits.roll(1, 0))))
            q = q + v
        return Capsules.from_pose(v)
