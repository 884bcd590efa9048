"""Scoring a router's couplings against the true whole of each part."""

import torch
import torch.nn.functional as F
from torch import Tensor

from capsbench.data.dataset import Split, Truth
from capsbench.data.scenes import overlay
from capsbench.probes.results import Assignment
from capsbench.probes.routes import watch_routes
from capsbench.training.evaluation import Evaluator, is_right


def score_assignment(evaluator: Evaluator, test: Split, truth: Truth, classes: int) -> Assignment | None:
    """`test` is a sample of the scenes that `truth` is of. None if no kind of child has several wholes."""
    counts = F.one_hot(truth.wholes + 1, classes + 1)[..., 1:].sum(0)  # [I, J]
    wholes, *oracle = (x if x is None else Split(x, x).sample(len(test.labels)).images for x in truth)
    assert wholes is not None
    if not (is_scored := (wholes >= 0) & ((counts > 0).sum(1) > 1)).any():
        return None

    def share(couplings: Tensor) -> float:
        """Of [N, I, J]. A tie shares its credit."""
        is_largest = (couplings == couplings.amax(2, keepdim=True)).expand(*wholes.shape, -1).float()
        credit = is_largest.gather(2, wholes.clamp(min=0)[..., None])[..., 0] / is_largest.sum(2)
        return credit[is_scored].double().mean().item()

    passes, is_there = _couplings(evaluator, test), F.one_hot(test.labels, classes).any(1)
    found = Assignment(
        by_pass=list(map(share, passes)) if passes and passes[0].shape[:2] == wholes.shape else None,
        chance=share(counts[None]),
        from_classes=share((is_there[:, None] & (counts > 0)).float()),
    )
    if oracle[0] is not None and oracle[1] is not None:
        found.oracle_accuracy = is_right(F.one_hot(oracle[0], classes).sum(1), test.labels).double().mean().item()
        found.oracle = share(F.one_hot(oracle[1], classes))
    return found


def _couplings(evaluator: Evaluator, scenes: Split) -> list[Tensor]:
    """Of the last router, [N, I, J] at each pass."""
    with evaluator.evaluating():
        batches = [watch_routes(evaluator.network, overlay(layers)) for layers in evaluator.batches(scenes)]
    seen = [routes.couplings for routes in batches if routes]
    passes = zip(*seen, strict=False) if len(seen) == len(batches) else ()
    return [torch.cat(one_pass) for one_pass in passes]
