"""No routing, with a steeper squash: a length of |s|^4 / (1 + |s|^4)."""

from capsbench import Capsules, Router, Votes, squash


class Steeper(Router):
    def route(self, votes: Votes) -> Capsules:
        s = votes.uniform()
        return Capsules.from_pose(squash(s * s.norm(dim=-1, keepdim=True)))
