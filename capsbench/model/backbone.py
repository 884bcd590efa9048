"""The base class of every backbone, and the size of what one gives."""

import math
import warnings
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from capsbench.errors import UserError, describe
from capsbench.extensions.finding import Extension
from capsbench.extensions.loading import PicklesWithSource, load_class
from capsbench.settings.definition import Settings

LARGEST_SIDE, SMALL_FEATURES = 1024, 2**20


class Backbone(PicklesWithSource, nn.Module):
    """Turns images [B, colours, H, W] into features [B, C, h, w], from which the primary capsules are read.

    A subclass is built as `Mine(colours, channels)`, with a keyword for each setting in `takes`. That may also
    hold "sides", for the images' height and width.
    """

    takes: ClassVar[tuple[str, ...]] = ()
    primary_kernel = 3  # of the convolution that follows
    primary_stride = 2
    primary_padding = 1


class PrimaryGrid(NamedTuple):
    """The channels of a backbone's features, and the positions of the primary capsules on them."""

    channels: int
    height: int
    width: int


def build_backbone(settings: Settings, colours: int, *sides: int) -> Backbone:
    return _build(*_recipe(settings, sides), colours)


def stem_stride(settings: Settings, sides: Sequence[int]) -> int:
    """By size, it is the least that leaves no more features than images of 40 px have."""
    if not (settings.takes("stride") and sides):
        return 1
    return settings.stride or max(1, min(math.ceil((max(sides) - 8) / 32), (min(sides) - 9) // 8))


def primary_grid(settings: Settings, image: tuple[int, int, int]) -> PrimaryGrid:
    def fits(side: int) -> bool:
        with suppress(RuntimeError):
            return min(_grid(*recipe, (image[0], side, side))) > 0
        return False

    recipe = _recipe(settings, image[1:])
    try:
        if min(grid := _grid(*recipe, image)) > 0:
            return grid
    except Exception as error:
        if isinstance(error, UserError):
            raise
        if not isinstance(error, RuntimeError) or fits(min(image[1:])) or not fits(LARGEST_SIDE):
            raise UserError(f"The {recipe[0].title} fails on images of {list(image)}: {describe(error)}") from error
    raise UserError(
        f"Images of {image[1]}x{image[2]} pixels are too small: the least size is "
        f"{bisect_left(range(LARGEST_SIDE), True, lo=1, key=fits)}. Enlarge them with --image-size"
        f"{', or use --padding same' if 'padding' in dict(recipe[1]) else ''}"
        f"{', or a smaller --stride' if (settings.stride or 1) > 1 else ''}."
    )


def _recipe(settings: Settings, sides: Sequence[int]) -> tuple[Extension, tuple[tuple[str, Any], ...]]:
    extension = settings.extension("backbone")
    names = ("channels", *load_class(extension, Backbone).takes)
    values = dict(settings) | {"stride": stem_stride(settings, sides), "sides": tuple(sides) or (32, 32)}
    values |= {"padding": "same"} if 1 in sides else {}  # a signal has one row, which no kernel fits
    return extension, tuple((name, values[name]) for name in names)


def _build(extension: Extension, arguments: tuple[tuple[str, Any], ...], colours: int) -> Backbone:
    (_, channels), *taken = arguments
    return load_class(extension, Backbone)(colours, channels, **dict(taken))


@lru_cache(maxsize=64)
def _grid(extension: Extension, arguments: tuple[tuple[str, Any], ...], image: tuple[int, int, int]) -> PrimaryGrid:
    """A large one is run on tensors that have shapes and no memory, which take a second to import."""
    is_small = dict(arguments)["channels"] * math.prod(image[1:]) <= SMALL_FEATURES
    with torch.device("cpu" if is_small else "meta"), torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*meta parameter")  # pretrained weights, which are loaded in earnest later
        backbone = _build(extension, arguments, image[0]).eval().requires_grad_(False)
        _, channels, *sides = backbone(torch.zeros(1, *image)).shape
    reach = 2 * backbone.primary_padding - backbone.primary_kernel
    height, width = ((side + reach) // backbone.primary_stride + 1 for side in sides)
    return PrimaryGrid(channels, height, width)
