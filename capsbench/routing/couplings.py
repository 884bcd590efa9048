"""Seeing the couplings that a router really uses, and forcing them uniform."""

import torch
from torch import Tensor, nn

from capsbench.routing.router import Capsules, Router
from capsbench.routing.votes import Votes


class UniformVotes(Votes):
    def couple(self, logits: Tensor, detach: bool = False) -> Tensor:
        return super().couple(torch.zeros_like(logits))

    def weighted(self, c: Tensor) -> Tensor:
        return super().weighted(c.mean(2, keepdim=True).expand_as(c) if c.dim() == 3 else c)


def router_inputs(network: nn.Module, router: Router, *inputs: Tensor) -> tuple[Tensor, ...]:
    """What one of the network's routers is called with: the poses, and their activations if there are any."""
    calls = []
    with router.register_forward_pre_hook(lambda _, children: calls.append(children)):
        network(*inputs)
    return tuple(x for x in calls[0] if x is not None)


def watch_couplings(router: Router, *children: Tensor) -> tuple[Capsules, list[Tensor]]:
    """The router's output, and its couplings [B, I, J] at each pass."""
    passes: list[Tensor] = []

    class Watched(Votes):
        unused: Tensor | None = None  # the last softmax, until a sum takes it or something made from it

        def couple(self, logits: Tensor, detach: bool = False) -> Tensor:
            self.unused = super().couple(logits, detach)
            passes.append(self.unused.expand(*self.u.shape[:2], -1))
            return self.unused

        def uniform(self) -> Tensor:
            self.couple(self.u.new_zeros(1, 1, self.shared.shape[2]))
            self.unused = None
            return super().uniform()

        def weighted(self, c: Tensor) -> Tensor:
            if c.dim() == 3 and c is not self.unused:  # the router's own, on the scale of couplings that sum to 1
                if self.unused is not None:
                    passes.pop()
                own = c.expand(*self.u.shape[:2], self.shared.shape[2])
                passes.append(own / own.sum(2, keepdim=True).mean(1, keepdim=True).clamp(min=1e-30))
            self.unused = None
            return super().weighted(c)

        def _centred_sums(self, activation: Tensor, parents: Tensor, detach: bool) -> Tensor:
            sums = super()._centred_sums(activation, parents, detach)
            self.unused = None
            return sums

    return router.route_with(Watched, *children), passes


@torch.enable_grad()
def hides_couplings(router: Router, u: Tensor, *activation: Tensor) -> bool:
    """Whether the router sums the votes itself, with weights that neither `couple` gave nor `weighted` took.

    If votes reach the output only as products `c_ij V_ij`, scaling one factor does as much as scaling the other.
    """
    votes_given: list[Tensor] = []
    weights_given: list[Tensor] = []
    couplings_given: list[Tensor] = []

    def give(tensor: Tensor, given: list[Tensor]) -> Tensor:
        given.append(tensor.detach().clone().requires_grad_())
        return given[-1].clone()

    class Traced(Votes):
        """Its own sums are cut off from what it gives the router, which leaves only the router's to the gradient."""

        def __init__(self, u: Tensor, weight: Tensor, zero_logit: bool = False, bf16: bool = False) -> None:
            self.u, self.zero_logit, self.bf16 = u, zero_logit, bf16
            self.inner = Votes(u, weight, zero_logit, bf16)
            for name in ("total", "uniform", "weighted", "dot", "agree", "agree_with_mass", "moments"):
                setattr(self, name, torch.no_grad()(getattr(self.inner, name)))

        weight = property(lambda self: give(self.inner.weight, weights_given))
        shared = property(lambda self: give(self.inner.shared, weights_given))

        def dense(self) -> Tensor:
            return give(self.inner.dense(), votes_given)

        def couple(self, logits: Tensor, detach: bool = False) -> Tensor:
            return give(self.inner.couple(logits).expand(*self.u.shape[:2], -1), couplings_given)

    out = router.route_with(Traced, u, *activation)
    loss = out.pose.sin().sum() + out.presence.sin().sum()
    if not ((votes_given or weights_given) and loss.requires_grad):
        return False
    loss.backward(inputs=[*votes_given, *weights_given, *couplings_given])
    zero = u.new_zeros(())
    by_votes = sum(((x * x.grad).sum(3) for x in votes_given if x.grad is not None), zero)
    by_couplings = sum((c * c.grad for c in couplings_given if c.grad is not None), zero)
    forms_own_votes = any(weight.grad is not None for weight in weights_given)
    return forms_own_votes or not (by_votes - by_couplings).norm() <= 1e-2 * by_votes.norm()
