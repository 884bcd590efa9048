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
    counts = torch.stack([(kind + 1).bincount(minlength=classes + 1)[1:] for kind in truth.wholes.T])  # [I, J]
    wholes, *oracle = (x if x is None else Split(x, x).sample(len(test.labels)).images for x in truth)
    assert wholes is not None
    if not (is_scored := (wholes >= 0) & ((counts > 0).sum(1) > 1)).any():
        return None
    scene, kind = is_scored.nonzero().T  # of the n children that are scored

    def share(couplings: Tensor) -> float:
        """Of [n, J], among the classes that own each child's kind. A tie shares its credit."""
        couplings = couplings.float().masked_fill(counts[kind] == 0, -torch.inf)
        is_largest = (couplings == couplings.amax(1, keepdim=True)).double()
        return (is_largest.gather(1, wholes[is_scored][:, None])[:, 0] / is_largest.sum(1)).mean().item()

    found = Assignment(
        among_owners=True,
        by_pass=list(map(share, _couplings(evaluator, test, is_scored))) or None,
        chance=share(counts[kind]),
        from_classes=share(F.one_hot(test.labels, classes).any(1)[scene]),
    )
    if oracle[0] is not None and oracle[1] is not None:
        found.oracle_accuracy = is_right(F.one_hot(oracle[0], classes).sum(1), test.labels).double().mean().item()
        found.oracle = share(F.one_hot(oracle[1][is_scored], classes))
    return found


def _couplings(evaluator: Evaluator, scenes: Split, is_scored: Tensor) -> list[Tensor]:
    """Of the last router, [n, J] at each pass. There are none if it hides them, or has other children."""
    batches = []
    with evaluator.evaluating():
        for layers, scored in zip(evaluator.batches(scenes), is_scored.split(evaluator.batch), strict=True):
            routes = watch_routes(evaluator.network, overlay(layers))
            if not routes or routes.couplings.shape[1:3] != scored.shape:
                return []
            batches.append(routes.couplings[:, scored])
    return [torch.cat(one_pass) for one_pass in zip(*batches, strict=False)]
