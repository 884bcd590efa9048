"""Where the last router sends its children: for any batch, and in brief for the explorer."""

import base64
import io
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from capsbench.data.images import as_rgb
from capsbench.model.networks import Network, RoutedNetwork
from capsbench.model.read_out import as_read_out
from capsbench.probes.results import LEVELS_A_DOUBLING, UNIFORM_LEVEL, RoutedExample
from capsbench.routing.couplings import hides_couplings, router_inputs, watch_couplings
from capsbench.training.evaluation import predicted

EXAMPLES = 8
MOST_CLASSES, MOST_PLACES = 12, 16  # of an example, and along a side of its map
LONGEST_SIDE = 64  # of its picture


class Routes(NamedTuple):
    couplings: Tensor  # [passes, B, I, J]
    activation: Tensor  # [B, I]
    presence: Tensor  # [B, J]
    grid: tuple[int, int]  # children that have none count as one row

    def maps(self) -> Tensor:
        """[passes, B, J, H, W], as multiples of the uniform coupling. Each child counts by its activation."""
        weights = self.activation[..., None].clamp(min=1e-12)
        by_place = (x.unflatten(-2, (*self.grid, -1)).sum(-2) for x in (self.couplings * weights, weights))
        return (next(by_place) / next(by_place)).movedim(-1, 2) * self.couplings.shape[-1]


@torch.no_grad()
def watch_routes(network: Network, images: Tensor) -> Routes | None:
    """On the CPU. None if there is no router, or if it hides its couplings."""
    if not isinstance(network, RoutedNetwork):
        return None
    u, *activation = children = router_inputs(network, router := network.router, images)
    capsules, passes = watch_couplings(router, *children)
    if not passes or hides_couplings(router, *(x[:2] for x in children)):
        return None
    found = torch.stack(passes), activation[0] if activation else u.norm(dim=2), as_read_out(network, capsules.presence)
    couplings, lengths, presence = (x.float().cpu() for x in found)
    return Routes(couplings, lengths, presence, router.shape.grid or (1, u.shape[1]))


def routed_examples(
    network: Network, images: Tensor, objects: int, labels: Tensor | None = None, wholes: Tensor | None = None
) -> list[RoutedExample]:
    """`images` are on the network's device. `labels` [B, objects] and `wholes` are the truth, if it is known."""
    if not (routes := watch_routes(network, images)):
        return []
    maps, guesses, examples = routes.maps(), predicted(routes.presence, objects), []
    if is_picture := images.dim() == 4:
        maps = F.adaptive_avg_pool3d(maps, (None, min(routes.grid[0], MOST_PLACES), min(routes.grid[1], MOST_PLACES)))
        wholes = None if wholes is None else patch_owners(wholes, maps.shape[3:])
    levels = (UNIFORM_LEVEL + LEVELS_A_DOUBLING * maps.nan_to_num(1).clamp(min=0).log2()).round().clamp(0, 255).byte()
    for number, image in enumerate(images.cpu()):
        true = [] if labels is None else labels[number].tolist()
        likeliest = routes.presence[number].argsort(descending=True).tolist()
        classes = sorted(list(dict.fromkeys(true + likeliest))[:MOST_CLASSES])
        example = RoutedExample(
            picture=_png(image) if is_picture else None,
            places=None if is_picture else F.pad(image, (1, 0))[:, -2:].double().round(decimals=3).tolist(),
            labels=true,
            wholes=None if wholes is None else wholes[number].tolist(),
            predicted=guesses[number].tolist(),
            classes=classes,
            shape=(len(levels), len(classes), *levels.shape[3:]),
            levels=base64.b64encode(levels[:, number, classes].numpy().tobytes()).decode(),
        )
        examples.append(example)
    return examples


def patch_owners(owners: Tensor, grid: Sequence[int]) -> Tensor:
    """From each pixel's class [N, H, W] to that of most of each patch, or -1, [N, h w]."""
    found = torch.full((len(owners), *grid), -1)
    for label in owners.unique().tolist():
        found[F.adaptive_avg_pool2d((owners == label).float(), (grid[0], grid[1])) > 0.5] = label
    return found.flatten(1)


def _png(image: Tensor) -> str:
    step = math.ceil(max(image.shape[1:]) / LONGEST_SIDE)
    picture = Image.fromarray(as_rgb(image.clamp(0, 1)).mul(255).round().byte().permute(1, 2, 0).numpy()).reduce(step)
    picture.convert("RGB" if len(image) == 3 else "L").save(content := io.BytesIO(), "PNG")
    return base64.b64encode(content.getvalue()).decode()
