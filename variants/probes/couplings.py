"""What one routed layer's couplings do. `accuracy` is the network's with those couplings forced uniform."""

import math
from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor

from capsbench import Probe
from capsbench.data.scenes import overlay
from capsbench.errors import NotApplicable
from capsbench.model.read_out import as_read_out
from capsbench.probes.results import Measures
from capsbench.routing.couplings import UniformVotes, hides_couplings, router_inputs, watch_couplings
from capsbench.routing.router import routers_in, routing_with

DEAD, SATURATED = 0.01, 0.9  # a presence that is never above the one, or never below the other
STORED_VOTES = 2**23  # at a time


class Couplings(Probe):
    unit, limits, takes_capsules = "routed layer", (1, 8), True

    def default_strengths(self) -> range:
        return range(1, len(routers_in(self.network)) + 1)

    def measure(self, strength: float) -> Measures:
        if strength not in self.default_strengths():
            raise NotApplicable(f"it has no routed layer {strength:g}")
        router = routers_in(self.network)[int(strength) - 1]
        is_last = strength == self.default_strengths()[-1]
        children, parents, out_dim = router.shape.children, router.shape.parents, router.shape.out_dim
        windows = len(
            router_inputs(self.network, router, overlay(next(self.evaluator.batches(self.scenes.take(slice(1))))))[0]
        )
        few = replace(self.evaluator, batch=max(1, STORED_VOTES // (windows * children * parents * out_dim)))
        sums: dict[int, Tensor] = defaultdict(lambda: torch.zeros(3, children, parents, dtype=torch.float64))
        longest, presences = torch.zeros(children), []
        for layers in few.batches(self.scenes):
            inputs = router_inputs(self.network, router, overlay(layers))
            out, passes = watch_couplings(router, *inputs)
            longest = torch.maximum(longest, inputs[0].norm(dim=-1).amax(0).cpu())
            presences.append((as_read_out(self.network, out.presence) if is_last else out.presence).cpu())
            for number, couplings in enumerate(passes):
                c = couplings.cpu().double()
                share = c / c.sum(2, keepdim=True).clamp(min=1e-30)  # a zero logit takes part of the whole
                sums[number] += torch.stack([c.sum(0), c.square().sum(0), torch.special.entr(share).sum(0)])

        presence = torch.cat(presences)  # [images x windows, J]
        kinds = {
            "dead_children": longest < DEAD,
            "dead": presence.amax(0) < DEAD,
            "saturated": presence.amin(0) > SATURATED,
        }
        found: Measures = {name: is_so.double().mean().item() for name, is_so in kinds.items()}
        # Negative couplings have no entropy.
        if hides_couplings(router, *(x[:2] for x in inputs)) or not all(
            total.isfinite().all() for total in sums.values()
        ):
            return found | dict.fromkeys(("accuracy", "entropy", "variation"))
        means = [total / len(presence) for total in sums.values()]
        with routing_with(router, UniformVotes):
            found["accuracy"] = few.score(self.scenes).accuracy if means else None
        found["entropy"] = [entropy.sum(1).mean().item() / math.log(parents) for _, _, entropy in means]
        found["variation"] = [parents * (c2 - c.square()).clamp(min=0).sqrt().mean().item() for c, c2, _ in means]
        return found
