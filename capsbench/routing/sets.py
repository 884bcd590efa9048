"""Routing other children than a router was built for: fewer, more, or those that a mask leaves."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.utils.stateless import _reparametrize_module

if TYPE_CHECKING:
    from capsbench.routing.router import Router

# By a tensor's name: each axis, and how many children an entry of it stands for.
Axes = dict[str, list[tuple[int, int]]]


def child_axes(router: "Router") -> Axes:
    """The axes of its own tensors that run over the children or their positions. A larger twin shows which they are."""
    children, _, _, _, types, grid = router.shape
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        larger = router.shape._replace(children=children + types, grid=grid and (1, children // types + 1))
        twin = tensors_of(type(router)(larger, router.options))
    axes = {
        name: [
            (axis, each)
            for axis, sizes in enumerate(zip(tensor.shape, twin[name].shape, strict=False))
            for each in {1, types}
            if sizes == (children // each, (children + types) // each)
        ]
        for name, tensor in tensors_of(router).items()
        if name != "weight" and name in twin
    }
    return {name: own for name, own in axes.items() if own}


@contextmanager
def built_for(router: "Router", kept: Tensor, are_whole_positions: bool = True) -> Iterator[None]:
    """As if it had only the children whose numbers are `kept`. Numbers beyond its own start again from 0."""
    shape, weight = router.shape, router.weight
    changed = {name: tensor for name, tensor in tensors_of(router).items() if name in router.child_axes}
    for name, axes in router.child_axes.items():
        for axis, each in axes:
            changed[name] = changed[name].index_select(axis, kept[::each] % shape.children // each)
    if not are_whole_positions or weight.shape[0] > shape.types:
        changed["weight"] = weight[kept % weight.shape[0]]
    count = kept.shape[0]
    router.shape = shape._replace(children=count, types=shape.types if are_whole_positions else count, grid=None)
    try:
        with _reparametrize_module(router, changed):
            yield
    finally:
        router.shape = shape


def route_unpadded(
    router: "Router", route: Callable[..., tuple[Tensor, ...]], mask: Tensor, *children: Tensor
) -> list[Tensor]:
    """For a router that knows nothing of masks: the sets that have one mask go together, without their padding."""
    masks, groups = mask.unique(dim=0, return_inverse=True)
    types, parts = router.shape.types, []
    for number, own in enumerate(masks):
        rows = (groups == number).nonzero()[:, 0]
        kept = own.nonzero()[:, 0] if own.any() else torch.arange(types, device=mask.device)  # whose poses are zero
        by_position = own.view(-1, types)
        with (
            built_for(router, kept, bool((by_position == by_position[:, :1]).all())),
            router.weighing(len(rows) / len(mask)),
        ):
            parts.append(route(*(x[rows][:, kept] for x in children)))
    order = groups.argsort(stable=True).argsort()
    return [torch.cat(own)[order] for own in zip(*parts, strict=True)]


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))
