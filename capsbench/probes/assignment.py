"""Scoring a router's couplings against the true whole of each part."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from capsbench.data.dataset import Split, Truth
from capsbench.data.scenes import overlay
from capsbench.probes.results import Assignment
from capsbench.probes.routes import patch_owners, watch_routes
from capsbench.training.evaluation import Evaluator, is_right

PHOTOGRAPHS, PHOTOGRAPHS_AT_ONCE = 1000, 32  # scenes


def score_assignment(evaluator: Evaluator, test: Split, truth: Truth, classes: int) -> Assignment | None:
    """`test` is a sample of the scenes that `truth` is of. None if no kind of child has several wholes."""
    if not test.is_capsules:
        return _on_photographs(evaluator, test, truth, classes)
    counts = torch.stack([(kind + 1).bincount(minlength=classes + 1)[1:] for kind in truth.wholes.T])  # [I, J]
    wholes, *oracle = (x if x is None else Split(x, x).sample(len(test.labels)).images for x in truth)
    assert wholes is not None
    if not (is_scored := (wholes >= 0) & ((counts > 0).sum(1) > 1)).any():
        return None
    scene, kind = is_scored.nonzero().T  # of the n children that are scored

    def share(couplings: Tensor) -> float:
        """Of [n, J], among the classes that own each child's kind."""
        couplings = couplings.float().masked_fill(counts[kind] == 0, -torch.inf)
        return _share(couplings, wholes[is_scored])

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


def _on_photographs(evaluator: Evaluator, test: Split, truth: Truth, classes: int) -> Assignment | None:
    """Of the patches that mostly show one object. Any class may own a patch, whose types count by their activations."""
    scenes, maps = test.sample(PHOTOGRAPHS), []
    with evaluator.evaluating():
        for layers in replace(evaluator, batch=PHOTOGRAPHS_AT_ONCE).batches(scenes):
            if not (routes := watch_routes(evaluator.network, overlay(layers))):
                return None
            maps.append(routes.maps())
    owners = Split(truth.wholes, truth.wholes).sample(len(test.labels)).sample(PHOTOGRAPHS).images
    wholes = patch_owners(owners, maps[0].shape[3:])
    is_scored = wholes >= 0
    in_scene = F.one_hot(scenes.labels, classes).any(1)[is_scored.nonzero()[:, 0]]
    return Assignment(
        among_owners=True,
        by_pass=[_share(own.flatten(2).mT[is_scored], wholes[is_scored]) for own in torch.cat(maps, dim=1)],
        chance=wholes[is_scored].bincount().max().item() / int(is_scored.sum()),
        from_classes=_share(in_scene.float(), wholes[is_scored]),
    )


def _share(couplings: Tensor, wholes: Tensor) -> float:
    """Of children [n, J], those whose largest coupling is to their whole. A tie shares its credit."""
    is_largest = (couplings == couplings.amax(1, keepdim=True)).double()
    return (is_largest.gather(1, wholes[:, None])[:, 0] / is_largest.sum(1)).mean().item()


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
