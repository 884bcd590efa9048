"""PGD on the votes (Gu, Wu and Tresp 2021). Its gradient bypasses the routing, so routing cannot mask it.

The attacked presence of class j is `|squash(mean_i V_ij)|`. The whole network then classifies the result.
"""

from torch import Tensor

from capsbench import Capsules, Probe, squash
from capsbench.errors import NotApplicable
from capsbench.model.networks import RoutedNetwork
from capsbench.probes.attacks import EPSILONS, AttachedVotes, pgd
from capsbench.routing.router import routing_with, votes_of


class VoteAttack(Probe):
    strengths, unit = EPSILONS, "epsilon"

    def perturb(self, images: Tensor, labels: Tensor, strength: float) -> Tensor:
        network = self.network
        if not isinstance(network, RoutedNetwork):
            raise NotApplicable("it has no votes")

        def presence(x: Tensor) -> Tensor:
            votes = votes_of(network.router, AttachedVotes, *network.class_children(x))
            return Capsules.from_pose(squash(votes.total() / network.router.shape.children)).presence

        with routing_with(network, AttachedVotes):
            return pgd(presence, images, labels, strength, self.generator)
