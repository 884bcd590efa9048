"""A router with a comment."""

from capsbench import Capsules, Router, squash


class Mine(Router):
    def route(self, votes):
        return Capsules.from_pose(squash(votes.agree(votes.uniform())))  # one more pass
